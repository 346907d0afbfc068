"""From uploading a model to continuing its run, in the browser."""

import re

from playwright.sync_api import expect

from tests.support.models import fine_tuning_spec, traced, weights_file


def test_upload_fine_tune_and_continue(page, service, tmp_path):
    (tmp_path / "tiny.safetensors").write_bytes(weights_file("test_resnet"))
    page.goto("/models")
    page.get_by_label("File").set_input_files(tmp_path / "tiny.safetensors")
    page.get_by_label("Architecture").fill("test_resnet")
    page.get_by_role("button", name="Upload").click()
    page.get_by_role("link", name="Fine-tune it").click()
    expect(page.locator("#spec")).to_have_value(re.compile("pretrained: tiny.*frozen: true", re.DOTALL))
    expect(page.locator("#preview")).to_contain_text("layer4.0.bn2")

    first = service.train(fine_tuning_spec("tiny", steps=2))["id"]
    page.goto(f"/runs/{first}")
    bars = page.locator("#layer-gaps a")
    expect(bars).to_have_count(len(traced("test_resnet").batch_norms))
    heights = bars.evaluate_all("bars => bars.map(bar => +bar.style.getPropertyValue('--level'))")
    expect(bars.nth(heights.index(max(heights)))).to_have_attribute("aria-current", "true")
    bars.last.click()
    expect(page.locator("#choose-layer select")).to_have_value(traced("test_resnet").batch_norms[-1].name)
    page.locator("#choose-layer select").select_option("bn1")
    expect(page.locator("#layers header p")).to_contain_text("Layer bn1 is")

    page.get_by_role("button", name="Continue").click()
    page.get_by_label("More steps").fill("2")
    page.get_by_role("button", name="Start training").click()
    expect(page.locator("#started-from")).to_contain_text(f"run {first}")
    second = int(page.url.rpartition("/")[2])
    assert service.wait_for(second)["step"] == 2
    page.locator("#started-from a").click()
    expect(page.locator("#continued-by")).to_contain_text(f"run {second}")

    page.goto("about:blank")  # An open page would go on asking for what is deleted.
    service.api.delete(f"/runs/{first}")
    page.goto(f"/runs/{second}")
    expect(page.locator("#started-from")).to_contain_text("the deleted run")
