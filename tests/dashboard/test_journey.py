"""The whole job, done in the browser against the real service."""

import re

from playwright.sync_api import expect

from tests.dashboard.browser import chart, colours, forgive, lines
from tests.dashboard.conftest import MARKUP, table_of_two_classes
from tests.support.specs import tiny_spec
from tests.support.waiting import eventually


def id_in(page):
    return int(page.url.rpartition("/")[2])


def test_from_an_upload_to_a_ranking_and_a_download(page, service):
    page.goto("/datasets")
    page.get_by_label("File").set_input_files(table_of_two_classes())
    page.get_by_label("Label column").fill("knid")
    page.get_by_role("button", name="Upload", exact=True).click()
    expect(page.locator("#upload").get_by_role("alert")).to_contain_text("knid")
    forgive(page, "422")

    page.get_by_label("Label column").fill("kind")
    page.get_by_role("button", name="Upload", exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text("two-kinds")
    expect(page.locator("#classes tbody tr")).to_have_text(
        [re.compile(r"<i>a</i>\s+60"), re.compile(r"b\s+60")]
    )

    page.get_by_role("link", name="Write a spec").click()
    page.get_by_label("group_norm").uncheck()
    page.get_by_label("Batch sizes").fill("8")
    page.get_by_label("Seeds").fill("0 1")
    page.get_by_label("Steps").fill("30")
    expect(page.locator("#run-count")).to_have_text("4")
    page.get_by_role("button", name="Start training").click()

    expect(page.locator(".heading")).to_contain_text("Succeeded")
    summary = service.get(f"/experiments/{id_in(page)}/summary")
    (comparison,) = summary["comparisons"]
    expect(page.locator("#verdict")).to_contain_text(comparison["explanation"])
    ranked = [summary["items"][index] for index in summary["ranking"]]
    expect(page.locator(".comparison tbody tr")).to_contain_text(
        [item["labels"]["network.norm"] for item in ranked]
    )
    assert lines(chart(page, "Training accuracy")).keys() >= {"batch_norm", "layer_norm"}

    page.get_by_role("link", name="Open its best run").click()
    expect(page.locator("#confusion").get_by_role("rowheader")).to_have_text(["<i>a</i>", "b"])
    assert id_in(page) in summary["items"][comparison["recommended"]]["run_ids"]
    with page.expect_download() as download:
        page.get_by_role("link", name="Download model").click()
    assert download.value.path().read_bytes() == service.download(id_in(page), "model.pt2")
    expect(page.locator("#checkpoints pre")).to_contain_text(f'load("{download.value.suggested_filename}")')


def test_from_a_diagnosis_to_a_healthy_rerun(page, service):
    spec = tiny_spec(150)
    spec["network"]["norm"] = {"type": "batch_norm", "momentum": 0.001}
    (sick,) = service.submit(spec)
    page.goto(f"/runs/{sick}")

    expect(page.locator("#answer h2").first).to_have_text("Stale statistics")
    expect(page.locator("#answer")).to_contain_text(
        service.get(f"/runs/{sick}/diagnosis")["findings"][0]["message"]
    )
    statistics = service.get(f"/runs/{sick}/statistics/norm")
    _, dots = chart(page, "Variance, running against true").evaluate("chart => chart.drawing.lines")
    assert (dots["x"], dots["y"]) == (statistics["true_var"], statistics["series"]["running_var"][-1])
    heat_map = chart(page, "Running mean")
    eventually(
        lambda: heat_map.evaluate("chart => chart.drawing.columns") == statistics["series"]["running_mean"],
        "the last snapshot",
    )

    page.get_by_role("button", name="Run again with this fix").first.click()
    expect(page.locator("#answer")).to_contain_text("Healthy")
    cured = id_in(page)

    page.get_by_role("link", name="Compare with the original").click()
    expect(page.locator("#differences code")).to_have_text(["network.norm.momentum"])
    assert list(lines(chart(page, "Training loss"))) == [f"Run {sick}", f"Run {cured}"]

    page.goto(f"/runs/{sick}")
    expect(page.locator("#reruns a")).to_have_text([f"run {cured}"])
    expect(page.locator(".finding").first.get_by_role("button")).to_have_count(0)
    page.get_by_role("link", name="which has this fix").first.click()
    page.wait_for_url(f"/runs/{cured}")


def test_markup_in_a_name_stays_text_in_pages_and_charts(page, sweep):
    page.goto(f"/experiments/{sweep['id']}")
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    drawn = chart(page, "Validation accuracy against batch size")

    def hover_label():
        drawn.hover()
        return drawn.locator(".tooltip").text_content()

    assert f"name={MARKUP}" in eventually(hover_label, "a hover label")
    assert drawn.locator("a").count() == 0


def test_ticked_runs_are_compared_and_each_keeps_its_colour(page, sweep):
    first, second = (run["id"] for run in sweep["runs"][:2])
    page.goto(f"/runs/{first}")
    _, colour = eventually(lambda: colours(chart(page, "Accuracy")), "a chart")

    page.goto(f"/experiments/{sweep['id']}")
    for run_id in (first, second):
        page.get_by_label(f"Select run {run_id}", exact=True).check()
    page.get_by_role("button", name="Compare selected").click()
    expect(page.locator("#differences code")).to_have_text(["training.batch_size"])
    of_first, of_second = eventually(lambda: colours(chart(page, "Validation accuracy")), "a chart")
    assert of_first == colour != of_second
