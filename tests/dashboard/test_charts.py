"""What the charts draw from the numbers that they are given."""

import math

import pytest
from playwright.sync_api import expect

from normlab.web.pages.charts import Line, LineChart
from normlab.web.pages.styles import NEUTRAL
from tests.dashboard.browser import chart
from tests.support.specs import tiny_spec

SHOW = """(figure) => {
  const chart = document.createElement("line-chart");
  chart.setAttribute("figure", figure);
  chart.style = "display: block; width: 600px; height: 300px";
  document.querySelector("main").prepend(chart);
}"""


def draw(page, heights, **options):
    page.goto("/models")
    line = Line(name="loss", style=NEUTRAL, x=list(range(len(heights))), y=heights)
    page.evaluate(SHOW, LineChart(title="Drawn", lines=[line], **options).model_dump_json())
    return chart(page, "Drawn")


@pytest.mark.parametrize(
    ("heights", "options", "labels"),
    [
        ([0.1, 0.7], {}, ["0.1", "0.2", "0.3", "0.4", "0.5", "0.6", "0.7"]),
        ([0.95, 0.98], {"percent": True}, ["95%", "95.5%", "96%", "96.5%", "97%", "97.5%", "98%"]),
        ([1e-5, 1], {"log_y": True}, ["1e-5", "0.0001", "0.001", "0.01", "0.1", "1"]),
        ([0, 12_345_678], {}, [f"{millions * 10**6:,}" for millions in range(0, 13, 2)]),
    ],
)
def test_an_axis_has_round_labels_at_their_true_heights(page, heights, options, labels):
    drawn = draw(page, heights, **options)
    ticks = drawn.locator("text[text-anchor=end]")
    expect(ticks).to_have_text(labels)
    lowest_point = drawn.locator(".line").evaluate("line => line.getPointAtLength(0).y")
    assert float(ticks.first.get_attribute("y")) == pytest.approx(lowest_point, abs=0.1)


def test_a_line_breaks_at_what_it_cannot_draw_and_says_so(page):
    drawn = draw(page, [1, 2, math.inf, 4, 5, math.nan])
    expect(drawn.locator(".omissions")).to_contain_text("2 of 6 values")
    assert drawn.locator(".line").get_attribute("d").count("M") == 2
    drawn.hover(position={"x": 560, "y": 100})
    expect(drawn.locator(".tooltip")).to_have_text("step 4loss5")


def test_a_diverged_runs_dot_chart_counts_its_infinite_channels(page, service):
    run = service.train(tiny_spec())

    def spoil(route):
        statistics = route.fetch().json()
        for values in (statistics["series"]["running_var"][-1], statistics["diagnosed_var"]):
            values[:3] = ["Infinity", "Infinity", "NaN"]
        route.fulfill(json=statistics)

    page.route("**/statistics/*", spoil)
    page.goto(f"/runs/{run['id']}")
    expect(chart(page, "Variance, running against true")).to_contain_text("Not drawn: 3 of")
    expect(chart(page, "Running variance")).to_contain_text("infinite or NaN")


def test_a_run_that_stopped_early_says_why(page, service):
    stopping = {"optimizer": {"lr": 0}, "early_stopping": {"patience": 1, "min_delta": 1}}
    page.goto(f"/runs/{service.train(tiny_spec(2000, training=stopping))['id']}")
    expect(page.locator("#answer")).to_contain_text("stopped early, after 1 validation with no gain")
    expect(page.locator("#log")).to_contain_text("1 validation without")
