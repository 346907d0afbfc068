"""What a run's page must not hide or misname."""

from playwright.sync_api import expect

from tests.dashboard.browser import chart, lines
from tests.support.specs import tiny_spec
from tests.support.tracked import SUCCEEDED, Reporter, progress
from tests.support.waiting import eventually

COLOURS_IN_A_COLUMN = """canvas => new Set(new Uint32Array(
    canvas.getContext("2d").getImageData(canvas.width / 2, 0, 1, canvas.height).data.buffer)).size"""


def test_a_heat_map_shows_one_channel_among_thousands(page, service):
    variances = [28 if channel == 1234 else 1 for channel in range(2048)]
    layer = {"layer": "bn", "type": "batch_norm", "channels": 2048, "series": {"running_var": variances}}
    run = Reporter(service.api, "wide").send(progress({"loss": {1: 1.0}}))
    run.send({"kind": "statistics", "step": 1, "layers": [layer]}, SUCCEEDED)
    page.goto(f"/runs/{run.id}")

    heat_map = chart(page, "Running variance")
    assert heat_map.locator("canvas.cells").evaluate(COLOURS_IN_A_COLUMN) == 2
    place = heat_map.evaluate("({ frame }) => ({ x: frame.x.place(1), y: frame.y.place(1234) + 0.9 })")
    heat_map.hover(position=place)
    expect(heat_map.locator(".tooltip")).to_contain_text("channel 123428")


def test_label_smoothing_is_named_under_the_loss(page, service):
    run = service.train(tiny_spec(2, training={"label_smoothing": 0.1}))
    page.goto(f"/runs/{run['id']}")
    expect(page.locator("#curves")).to_contain_text("Label smoothing of 0.1 keeps the training loss high")


def test_a_diverged_run_offers_its_fix_and_is_not_continued(page, service):
    layers = ["flatten", {"type": "linear", "features": 16}, "linear"]
    spec = tiny_spec(60, layers=layers, training={"optimizer": {"type": "sgd", "lr": 1e4}})
    run = service.train(spec, "failed")
    page.goto(f"/runs/{run['id']}")

    expect(page.get_by_role("button", name="Run again with this fix").first).to_be_visible()
    expect(page.get_by_role("button", name="Continue")).to_have_count(0)
    refusal = service.api.post(f"/runs/{run['id']}/continue", json={"steps": 5})
    assert refusal.is_client_error
    assert "diverged, and its last weights" in refusal.json()["detail"]


def test_a_live_chart_takes_replaced_and_late_points(page, service):
    run = Reporter(service.api, "revised").send(progress({"dice": {1: 0.1, 3: 0.3}}))
    page.goto(f"/runs/{run.id}")

    def wait_for(values):
        eventually(lambda: lines(chart(page, "dice"))["dice"]["y"] == values, values)

    wait_for([0.1, 0.3])
    run.send(progress({"dice": {2: 0.2}}))
    wait_for([0.1, 0.2, 0.3])
    run.send(progress({"dice": {3: 0.9}}))
    wait_for([0.1, 0.2, 0.9])
    run.send(SUCCEEDED)


def test_a_healthy_forecast_that_loses_to_a_naive_one_says_so(page, service):
    rows = [f"{day},{100 * (day % 7 == 0) + day / 10}" for day in range(400)]
    options = {
        "name": "weekly",
        "task": "forecast",
        "label": "sales",
        "horizon": 7,
        "lookback": 14,
        "season": 7,
    }
    table = "\n".join(["day,sales", *rows]).encode()
    service.api.post("/datasets", data=options | {"time": "day"}, files={"file": table}).raise_for_status()
    network = {"preset": {"type": "mlp", "hidden_channels": []}, "input_norm": "last_value"}
    training = {"steps": 100, "optimizer": {"type": "adamw", "lr": 0.01}}
    page.goto(f"/runs/{service.train({'dataset': 'weekly', 'network': network, 'training': training})['id']}")

    expect(page.locator("#answer")).to_contain_text(
        "on validation and test it is no better than the baseline (last season)"
    )
    assert page.locator("#answer").inner_text().count("No fault shows") == 1
