"""The form of a new experiment, and the dialog that edits one."""

import io
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import forgive
from tests.dashboard.conftest import table_of_two_classes
from tests.dashboard.test_pages import editor_text, submit
from tests.support.models import weights_file
from tests.support.specs import tiny_spec


def test_the_form_writes_what_was_meant(page, service):
    table = table_of_two_classes()
    fields = {"name": "for-the-form", "label": "kind"}
    service.api.post("/datasets", data=fields, files={"file": table["buffer"]}).raise_for_status()
    page.goto("/experiments/new")

    page.get_by_label("Dataset").select_option("for-the-form")
    page.get_by_label("Batch sizes").fill("8, 16,128")
    page.get_by_label("Seeds").fill("2")
    page.get_by_label("Seeds").press("Enter")

    written = re.compile(r"type: mlp.*seeds: \[0, 1\].*batch_size: \[8, 16, 128\]", re.DOTALL)
    expect(page.locator("#spec")).to_have_value(written)
    expect(page.get_by_text("The form has replaced your spec")).to_be_hidden()
    service.api.delete("/datasets/for-the-form").raise_for_status()


def test_what_will_run_counts_the_trials(page):
    sweep = {"network.norm": ["batch_norm", "none"]}
    tune = {"training.optimizer.lr": {"low": 0.01, "high": 1}}
    page.goto("/experiments/new")
    page.locator("#spec").fill(str(tiny_spec(80, sweep=sweep, tune=tune, trials=4, seeds=[0, 1])))
    expect(page.locator("#trial-count")).to_have_text("8")
    expect(page.locator("#step-count")).to_contain_text("960")


def test_edit_opens_without_its_last_error(page, sweep):
    page.goto(f"/experiments/{sweep['id']}")
    page.get_by_role("button", name="Edit").click()
    page.get_by_role("dialog").get_by_label("Tags").fill("x" * 1000)
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#labels output")).not_to_be_empty()
    forgive(page, "422")

    page.get_by_role("dialog").get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Edit").click()
    expect(page.locator("#labels output")).to_be_empty()


@pytest.mark.parametrize("name", ["old", None])
def test_a_clone_has_the_present_name(api, visit, name):
    submit(api, name=name)
    api.patch("/experiments/1", json={"name": "new"}).raise_for_status()
    for original in ("run=1", "experiment=1"):
        assert editor_text(visit(f"/experiments/new?{original}")).startswith("name: new\n")


def test_fine_tuning_opens_on_the_users_images_with_two_runs(api, visit):
    model = {"name": "tiny", "architecture": "test_resnet"}
    api.post("/models", data=model, files={"file": weights_file("test_resnet")}).raise_for_status()
    assert "Upload your images" in visit("/experiments/new?model=tiny").text

    pixels = np.random.default_rng(0).integers(0, 256, (40, 3, 16, 16), np.uint8)
    np.savez(archive := io.BytesIO(), x=pixels, y=np.arange(40) % 2)
    api.post("/datasets", data={"name": "photos"}, files={"file": archive.getvalue()}).raise_for_status()
    shown = visit("/experiments/new?model=tiny")
    checked = api.post("/experiments/validate", content=editor_text(shown)).json()
    assert (checked["spec"]["dataset"], checked["runs"]) == ("photos", 2)
    assert "Upload your images" not in shown.text
