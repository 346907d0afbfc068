"""The pages of tracked runs, and everyone's names, tags and notes."""

import re

from playwright.sync_api import expect

from tests.dashboard.browser import chart, lines
from tests.dashboard.conftest import MARKUP
from tests.support.stores import queue_runs
from tests.support.tracked import FINDING, LAYER, SUCCEEDED, Reporter, progress


def test_every_page_shows_tracked_runs_at_any_stage_and_their_text_as_text(api, visit):
    queue_runs(api.service)
    labels = {"name": MARKUP, "run_name": MARKUP, "tags": [MARKUP], "notes": MARKUP}
    Reporter(api, **labels, parameters={MARKUP: MARKUP, "lr": 1, "same": 0})
    Reporter(api, **labels, parameters={"lr": 2, "same": 0}).send(
        progress({MARKUP: {0: -1}, "train/loss": {0: "NaN"}, "val/accuracy": {1: 0.5}}),
        {"kind": "statistics", "step": 1, "layers": [LAYER | {"layer": MARKUP}]},
        {"kind": "finding", "finding": FINDING | {"message": MARKUP}},
        SUCCEEDED,
    )
    Reporter(api, name="no score").send(SUCCEEDED)

    with_markup = ["/", "/runs", "/runs/2", "/runs/3", "/experiments/2", "/compare?run=1&run=2&run=3"]
    for address in [
        *with_markup,
        "/runs/4",
        "/experiments/3",
        "/experiments/2?metric=train/loss",
        "/workers",
    ]:
        text = visit(address).text
        assert "<b>x</b>" not in text, address
        assert "&lt;b&gt;x" in text or address not in with_markup, address
    for address in ("/runs/2", "/experiments/2"):
        assert not re.search("/pause|/cancel|/rerun|Clone", visit(address).text)
    assert re.findall(r'id="run-(\d)"', visit("/runs?tag=" + MARKUP.replace("&", "%26")).text) == ["3", "2"]


def test_series_share_a_chart_with_their_other_splits_and_can_be_searched(api, visit):
    many = {f"gradient/{index}": {1: 1} for index in range(20)}
    Reporter(api).send(progress({"train/loss": {1: 1}, "val_loss": {1: 1}} | many))

    assert visit("/runs/1").text.count("<run-curve") == 12
    assert "any of 9 more" in visit("/runs/1").text
    assert visit("/runs/1?series=LOSS").text.count("<run-curve") == 1


def test_a_tracked_run_is_live_and_an_edit_survives_its_refreshes(page, service):
    run = Reporter(service.api, name="live").send(progress({"dice": {1: 0.25}}))
    page.goto(f"/runs/{run.id}")
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Name").fill("first try")
    page.get_by_label("Tags").fill(f"paper, {MARKUP},")
    page.get_by_label("Notes").fill("two\nlines")

    run.send(progress({"dice": {2: 0.5}}), SUCCEEDED)
    expect(page.locator("#state")).to_contain_text("Succeeded at step 2")
    page.get_by_role("button", name="Save").click()

    expect(page.locator("h1")).to_contain_text("first try")
    assert (run.run()["tags"], run.run()["notes"]) == ([MARKUP, "paper"], "two\nlines")
    page.wait_for_function("() => document.querySelector('run-curve')?.drawing?.lines[0].y.length == 2")
    assert lines(chart(page, "dice"))["dice"]["y"] == [0.25, 0.5]
    page.get_by_role("link", name="paper").click()
    expect(page.locator("tbody tr")).to_have_count(1)
