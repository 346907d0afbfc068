"""Runs side by side, and the ticks that choose them."""

import numpy as np
from playwright.sync_api import expect

from normlab.spec import Spec
from normlab.web.pages.differences import differences, parameter_differences
from tests.dashboard.browser import chart
from tests.support.specs import tiny_spec
from tests.support.tracked import SUCCEEDED, Reporter, progress


def tracked(service, points, **fields):
    return Reporter(service.api, "compared", **fields).send(progress(points), SUCCEEDED).id


def compare(page, *run_ids):
    page.goto("/compare?run=" + "&run=".join(map(str, run_ids)))


def test_a_tracked_run_hides_no_difference_between_specs(page, service, sweep):
    first, second = (run["id"] for run in sweep["runs"][:2])
    script = tracked(service, {"loss": {1: 1.0}})
    compare(page, first, script, second)
    expect(page.locator("#differences code")).to_have_text(["training.batch_size"])
    expect(page.locator("#differences td")).to_have_text(["4", "", "32"])

    compare(page, first, script)
    expect(page.locator("#differences")).to_have_text("A tracked run has no spec to compare with the other's")


def test_parameters_differ_only_where_their_values_do():
    first = {"lr": 0.001, "clip": 1, "options": {}, "resume": None, "amp": True, "size": "8"}
    second = {"lr": float(np.float32(0.001)), "clip": 1.0, "amp": 1, "size": 8}
    assert dict(parameter_differences([first, second])) == {
        "options": ["{}", "–"],
        "resume": ["null", "–"],
        "amp": ["true", "1"],
        "size": ['"8"', "8"],
    }


def test_specs_show_null_as_null_and_no_field_that_is_equal():
    def spec(**training):
        return Spec.model_validate(tiny_spec(training=training))

    default_rate = spec(optimizer="sgd").training.optimizer.lr
    rows = dict(differences([spec(optimizer="sgd"), spec(optimizer={"type": "adamw", "lr": default_rate})]))
    assert [label.partition("(")[0] for label in rows["training.optimizer"]] == ["sgd", "adamw"]
    assert "lr=" not in "".join(rows["training.optimizer"])
    assert dict(differences([spec(), spec(early_stopping={})])) == {
        "training.early_stopping": ["null", "the defaults"]
    }


def test_the_loss_and_test_scores_show_among_many_series_and_equal_curves_keep_their_colours(page, service):
    points = {f"val/class_{index:02}": {1: 0.5} for index in range(14)}
    points |= {"loss": {1: 2.0, 2: 1.0}, "val/loss": {2: 1.5}}
    compare(page, *(tracked(service, points | {"test/loss": {2: loss}}) for loss in (0.125, 0.375)))

    expect(page.get_by_role("row", name="Last test/loss").locator("td")).to_have_text(["0.1250", "0.3750"])
    stripes = chart(page, "loss").locator(".line")
    expect(stripes.first).to_have_css("stroke-dasharray", "10px, 10px")
    expect(stripes.last).to_have_css("stroke-dashoffset", "-10px")
    expect(page.locator("#curves header")).to_contain_text("search for any of 5 more")
    page.get_by_label("Search the series").fill("class_13")
    expect(chart(page, "val/class_13").locator(".line")).to_have_count(2)


def test_a_deleted_run_is_no_longer_ticked(page, service):
    kept, deleted = (tracked(service, {"loss": {1: 1.0}}, seed=seed) for seed in (1, 2))
    page.goto("/runs")
    for run_id in (kept, deleted):
        page.get_by_label(f"Select run {run_id}", exact=True).check()
    service.api.delete(f"/runs/{deleted}")
    expect(page.locator("#selection output")).to_have_text("1 selected")
