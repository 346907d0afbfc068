"""What holds on every page, and the pages that stand alone."""

import operator

from playwright.sync_api import expect

from tests.dashboard.browser import chart, colours
from tests.dashboard.conftest import table_of_two_classes
from tests.support.specs import tiny_spec
from tests.support.waiting import eventually

UNLABELLED = """[...document.querySelectorAll("input, select, textarea, button, a, progress")]
  .filter((each) => each.checkVisibility() && !each.ariaLabel && !each.labels?.length)
  .filter((each) => !(each.matches("a, button") && each.textContent.trim()))
  .map((each) => each.outerHTML)"""


def test_every_page_fits_a_phone_and_labels_its_controls(page, sweep):
    first, second = (run["id"] for run in sweep["runs"][:2])
    page.set_viewport_size({"width": 360, "height": 800})
    for address in [
        "/",
        "/runs",
        f"/runs/{first}",
        f"/experiments/{sweep['id']}",
        "/experiments/new",
        f"/compare?run={first}&run={second}",
        "/datasets",
        "/datasets/digits",
        "/models",
        "/workers",
    ]:
        page.goto(address)
        expect(page.locator("[figure]:not(:has(.baseline))")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, address
        assert page.evaluate(UNLABELLED) == [], address
        expect(page.get_by_role("link", name="API", exact=True)).to_be_in_viewport(ratio=1)


def test_the_theme_reaches_the_charts_and_the_next_page(page, sweep):
    page.goto(f"/runs/{sweep['runs'][0]['id']}")

    def looks():
        heat_map = chart(page, "Running mean").locator(".cells").evaluate("canvas => canvas.toDataURL()")
        return heat_map, colours(chart(page, "Learning rate"))

    eventually(lambda: looks()[1], "a chart")
    light = looks()
    page.get_by_role("button", name="Switch between light and dark").click()
    eventually(lambda: all(map(operator.ne, looks(), light)), "dark charts")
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


def test_the_api_docs_upload_a_table_with_only_its_name_and_label_filled_in(page, service):
    page.goto("/docs")
    operation = page.locator(".opblock-post").filter(has=page.locator("[data-path='/api/v1/datasets']"))
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    operation.locator("[type=file]").set_input_files(table_of_two_classes())
    for field, value in {"name": "from the docs", "label": "kind"}.items():
        operation.locator(f"[data-property-name={field}] input[type=text]").fill(value)
    operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table tbody .response-col_status")).not_to_be_empty()
    form = {"file": table_of_two_classes(), "name": "from a program", "label": "kind"}
    plain = page.request.post("/api/v1/datasets", multipart=form).json()
    assert service.get("/datasets/from the docs")["content_hash"] == plain["content_hash"]


def test_the_scores_of_a_ranking_with_three_long_paths_stay_in_view(page, service):
    sweep = {
        "network.norm": [{"type": "group_norm", "groups": 2, "eps": 0.001, "affine": False}, "layer_norm"],
        "training.optimizer": [
            {"type": "sgd", "lr": 0.01, "nesterov": True, "weight_decay": 0.0001},
            "adamw",
        ],
        "training.batch_size": [4, 8],
    }
    experiment = service.post("/experiments", tiny_spec(1, sweep=sweep))
    service.wait_for(experiment["runs"][-1]["id"])
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(f"/experiments/{experiment['id']}")
    assert page.locator("#ranking .card").evaluate("card => card.scrollWidth - card.clientWidth") == 0
