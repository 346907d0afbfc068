"""What holds on every page, and the pages that stand alone."""

from playwright.sync_api import expect

from tests.dashboard.browser import chart, traces
from tests.support.waiting import eventually

UNLABELLED = """[...document.querySelectorAll("input, select, textarea, button, a, progress")]
  .filter((each) => each.checkVisibility() && !each.ariaLabel && !each.labels?.length)
  .filter((each) => !(each.matches("a, button") && each.textContent.trim()))
  .map((each) => each.outerHTML)"""


def test_every_page_fits_a_phone_and_labels_its_controls(page, sweep):
    first, second = (run["id"] for run in sweep["runs"][:2])
    page.set_viewport_size({"width": 400, "height": 800})
    for address in [
        "/",
        "/runs",
        f"/runs/{first}",
        f"/experiments/{sweep['id']}",
        "/experiments/new",
        f"/compare?run={first}&run={second}",
        "/datasets",
        "/datasets/digits",
        "/workers",
    ]:
        page.goto(address)
        expect(page.locator("[figure]:not(:has(.main-svg))")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 400, address
        assert page.evaluate(UNLABELLED) == [], address
        has_charts = page.locator("[figure]").count() > 0
        assert page.evaluate("'Plotly' in window") == has_charts, address


def test_the_theme_reaches_the_charts_and_the_next_page(page, sweep):
    page.goto(f"/runs/{sweep['runs'][0]['id']}")

    def line_colour():
        return traces(chart(page, "Learning rate"))["lr"]["line"]["color"]

    light = line_colour()
    page.get_by_role("button", name="Switch between light and dark").click()
    eventually(lambda: line_colour() != light, "a dark chart")
    page.goto("/workers")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_the_editor_marks_a_fault_at_its_line_and_queues_nothing(page, service):
    before = service.get("/experiments")["items"]
    page.goto("/experiments/new")
    editor = page.get_by_label("Spec", exact=True)
    typed = "dataset: digits\nnetwork:\n  layers:\n    - flatten\n    - {type: linear, featurs: 10}\n"
    editor.fill(typed)

    expect(page.locator("#gutter .error")).to_have_text("5")
    expect(page.locator("#preview")).to_contain_text("features")
    expect(page.get_by_label("Batch sizes")).to_be_disabled()
    page.get_by_role("button", name="Start training").click()
    expect(page.locator("#preview [data-line]")).to_be_focused()
    page.keyboard.press("Enter")
    assert editor.evaluate("editor => editor.selectionStart") == typed.index("    - {type")
    assert len(service.get("/experiments")["items"]) == len(before)

    page.get_by_role("link", name="Workers").click()
    page.go_back()
    expect(editor).to_have_value(typed)
    expect(page.locator("#gutter .error")).to_have_text("5")

    editor.fill(typed.replace("featurs", "features"))
    expect(page.locator("#preview tbody tr").last).to_contain_text("650")
    expect(page.locator("#gutter .error")).to_have_count(0)


def test_the_api_docs_work_offline_under_the_policy(page):
    answer = page.goto("/docs")
    assert "script-src 'self';" in answer.headers["content-security-policy"]
    page.get_by_text("/api/v1/workers", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("queued_runs")
