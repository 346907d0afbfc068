"""Pages follow the service by themselves, and leave alone what the reader is doing."""

import re
from datetime import datetime

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import chart, confirm, forgive, lines, watched_page
from tests.support.live import LiveService
from tests.support.specs import ENDLESS, tiny_spec
from tests.support.waiting import eventually


@pytest.fixture
def endless_run(service):
    (run_id,) = service.submit(tiny_spec(ENDLESS))
    yield run_id
    if service.api.post(f"/runs/{run_id}/cancel").is_success:
        service.wait_for(run_id, "cancelled")


def test_new_points_keep_a_zoom_the_focus_and_selected_text(page, endless_run):
    page.goto(f"/runs/{endless_run}")
    loss = chart(page, "Loss")

    def last_step():
        return loss.evaluate("chart => chart.drawing.lines[0].x.at(-1) ?? 0")

    def zoom():
        return loss.evaluate("chart => [chart.frame.x.ends, chart.frame.y.ends]")

    eventually(lambda: last_step() > 100, "a curve to zoom into")
    loss.drag_to(loss, source_position={"x": 90, "y": 30}, target_position={"x": 200, "y": 120})
    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
    page.get_by_role("button", name="Pause").focus()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('h1'))")
    zoomed, step, shown = zoom(), last_step(), page.locator("#answer").inner_text()

    eventually(lambda: last_step() > step and page.locator("#answer").inner_text() != shown, "an update")
    assert zoom() == zoomed
    assert page.evaluate("document.activeElement.textContent") == "Pause"
    assert page.evaluate("getSelection().toString()") == f"digits Run {endless_run}"

    page.get_by_role("button", name="Reset zoom").click()
    eventually(lambda: zoom()[0][0] <= 0 < zoomed[0][0], "the whole axis")


FOLLOW_A_LONG_RUN = """async () => {
  const { addPoints, pointsOf } = await import("/static/js/charts/run-metrics.js");
  const send = (first) => {
    const steps = Array.from({ length: 1000 }, (_, index) => first + index);
    addPoints({ loss: { steps, values: steps.map((step) => (step === 4321 ? 99 : Math.sin(step))) } });
  };
  for (let first = 1; first < 100_000; first += 1000) send(first);
  send(90_001);
  return pointsOf("loss");
}"""


def test_a_long_live_curve_stays_small_keeps_its_spike_and_rewinds_at_a_resume(page):
    page.goto("/datasets")
    held = page.evaluate(FOLLOW_A_LONG_RUN)
    assert len(held["steps"]) <= 4000
    assert held["steps"] == sorted(set(held["steps"]))
    assert held["steps"][-1] == 91_000
    assert held["values"][held["steps"].index(4321)] == 99


def test_a_run_is_paused_resumed_cancelled_and_deleted(page, service, endless_run):
    service.wait_until(endless_run, lambda run: run["step"] > 0)
    page.goto(f"/runs/{endless_run}")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#answer h2")).to_contain_text("Paused at step")
    step = f"{service.get(f'/runs/{endless_run}')['step']:,}"

    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#interruptions tbody tr")).to_have_text(re.compile(rf"Paused\s+{step}\s+{step}\s"))
    confirm(page, "Cancel run")
    expect(page.locator("#log")).to_contain_text("Cancelled at step")
    steps = lines(chart(page, "Loss"))["train/loss"]["x"]
    assert steps == sorted(set(steps))

    run = service.get(f"/runs/{endless_run}")
    began, paused, ended = map(
        datetime.fromisoformat, (run["started_at"], run["interruptions"][0]["at"], run["finished_at"])
    )
    assert (paused - began).total_seconds() <= run["duration_seconds"] < (ended - began).total_seconds()
    expect(page.locator("#log")).to_contain_text(f"Paused at step {step}.")

    confirm(page, "Delete")
    page.wait_for_url("/")
    assert service.api.get(f"/runs/{endless_run}").status_code == 404


def test_a_list_survives_a_restart_of_the_server_behind_a_login(browser, tmp_path, settings):
    token = "a token for this test"
    with (
        LiveService(tmp_path, workers=0, token=token, data_dir=settings.data_dir) as service,
        watched_page(browser, service.url) as page,
    ):
        service.submit(tiny_spec(name="before"))
        page.goto("/runs?status=queued")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        page.wait_for_url("/runs?status=queued")
        page.get_by_label("Select run 1").check()

        service.kill()
        expect(page.locator("#offline")).to_be_visible()
        service.start()
        service.submit(tiny_spec(name="after"))

        expect(page.locator("tbody tr")).to_contain_text(["after", "before"])
        expect(page.locator("#offline")).to_be_hidden()
        assert page.evaluate("[document.activeElement.dataset.run, document.activeElement.checked]") == [
            "1",
            True,
        ]
        forgive(page, "net::ERR_")

        page.get_by_role("button", name="Log out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert page.context.cookies() == []


def test_search_and_sorting_go_into_the_address(page, service, sweep):
    page.goto("/")
    search = page.get_by_label("Search by name")
    search.press_sequentially("no such name")
    expect(page.get_by_text("No experiment matches")).to_be_visible()
    expect(search).to_be_focused()

    search.fill("%{Y}")
    expect(page.locator("tbody th")).to_have_text([f"{sweep['name']} #{sweep['id']}"])
    page.get_by_role("link", name="Best validation").click()
    expect(page.locator("th[aria-sort]")).to_have_text("Best validation, best first")
    page.reload()
    expect(search).to_have_value("%{Y}")
    assert page.url == f"{service.url}/?search=%25%7BY%7D&order_by=val_rank"
