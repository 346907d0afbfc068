"""What the charts and tables are given to show."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normlab.comparison import summarize
from normlab.limits import Limits
from normlab.records import ConfusionMatrix
from normlab.scores.metrics import RMSE
from normlab.service.store.metrics import POINT
from normlab.spec import Spec, read_document
from normlab.spec.writing import to_yaml, without_defaults
from normlab.web.pages.comparisons import Entry, learning_rate_chart
from normlab.web.pages.differences import differences
from normlab.web.pages.evaluation import MOST_CLASSES, most_confused
from normlab.web.pages.formats import abridged
from normlab.web.pages.mean_curves import mean_line, window_means
from normlab.web.pages.styles import NEUTRAL, NORMS, norm_style, run_style, run_styles
from normlab.web.pages.sweep import MOST_LINES, Sweep
from tests.support.outcomes import scored_run
from tests.support.specs import tiny_spec

BATCH, NORM, RATE = "training.batch_size", "network.norm", "training.optimizer.lr"


def sweep_of(paths, accuracy=lambda point: 0.5, offsets=(0.0,)):
    """With a seed for each offset from the point's accuracy."""
    points = [dict(zip(paths, values, strict=True)) for values in itertools.product(*paths.values())]
    runs = [
        scored_run(index, point, accuracy(point) + offset, 0.0, seed=index % len(offsets))
        for index, (point, offset) in enumerate(itertools.product(points, offsets))
    ]
    return Sweep(summarize(runs), "batch_norm")


def test_every_norm_has_a_look_of_its_own():
    assert len({norm_style(norm) for norm in NORMS}) == len(NORMS)


def test_accuracy_is_drawn_against_numbers_in_their_order_with_a_line_for_each_norm():
    paths = {BATCH: [128, 2, 16], NORM: [{"type": "layer_norm"}, "batch_norm"]}
    sweep = sweep_of(paths, lambda point: point[BATCH] / 200, offsets=(-0.005, 0.0, 0.005))
    assert sweep.axes == [BATCH]
    chart = sweep.score_chart(BATCH)
    assert chart.log_x
    assert [(line.name, line.style) for line in chart.lines] == [
        (norm, norm_style(norm)) for norm in ("layer_norm", "batch_norm")
    ]
    line = chart.lines[0]
    assert line.x == [2, 16, 128]
    assert line.y == pytest.approx([0.01, 0.08, 0.64])
    assert line.high == pytest.approx([0.015, 0.085, 0.645])


def test_variants_of_one_norm_share_its_colour_and_differ_in_their_dashes():
    variants = [{"type": "group_norm", "groups": groups} for groups in (2, 4)]
    first, second = sweep_of({NORM: variants, BATCH: [2, 4]}).score_chart(BATCH).lines
    assert first.style.colour == second.style.colour == norm_style("group_norm").colour
    assert first.style.dash != second.style.dash


@pytest.mark.parametrize(
    ("paths", "axes"),
    [
        ({}, []),
        ({NORM: ["none", "l2_norm"]}, []),
        ({RATE: [0.0, 0.1]}, [RATE]),
        ({BATCH: [2, 4], RATE: [0.1, 0.2, 0.3]}, [RATE]),
        (
            {"training.shuffle": [True, False], NORM: ["none", "l2_norm"], BATCH: [2]},
            [BATCH, "training.shuffle"],
        ),
    ],
)
def test_any_sweep_has_the_axes_that_make_sense(paths, axes):
    sweep = sweep_of(paths)
    assert sweep.axes == axes
    for axis in axes:
        chart = sweep.score_chart(axis)
        assert sum(len(line.x) for line in chart.lines) == len(sweep.summary.items)
        assert not chart.log_x


def test_a_crowded_chart_keeps_its_best_lines():
    sweep = sweep_of({RATE: list(range(20)), BATCH: list(range(1, 30))}, lambda point: point[RATE] / 20)
    assert [line.name for line in sweep.score_chart(BATCH).lines] == [
        f"lr={rate}" for rate in range(20 - MOST_LINES, 20)
    ]


def test_the_rankings_bars_share_one_scale():
    standings = sweep_of({BATCH: [5, 9, 6]}, lambda point: point[BATCH] / 10).standings()
    assert [standing.interval[1] for standing in standings] == pytest.approx([1.0, 0.25, 0.0])


def test_a_mean_curve_averages_the_seeds_that_reached_each_step():
    seeds = [np.array([(1, 2.0), (2, 5.0), (3, math.inf)], POINT), np.array([(1, 4.0)], POINT)]
    line = mean_line("mean", NEUTRAL, seeds, "val/loss")
    assert (line.x, line.y) == ([1, 2, 3], [3.0, 5.0, math.inf])
    assert line.high[:2] == pytest.approx([3 + math.sqrt(2), 5.0])
    assert '"Infinity"' in line.model_dump_json()


def test_training_curves_are_averaged_in_windows_that_end_with_the_run():
    points = np.array([(step, float(step)) for step in range(1, 99)], POINT)
    means = window_means(points, total_steps=98).tolist()
    assert (means[:2], means[-1]) == ([(4, 2.5), (8, 6.5)], (98, 97.5))


def test_a_large_confusion_matrix_keeps_the_classes_that_are_confused():
    counts = np.eye(100, dtype=int) * 10
    counts[97, 60] = 3
    cells = [(true, predicted, counts[true, predicted]) for true, predicted in np.argwhere(counts)]
    shown = most_confused(ConfusionMatrix(classes=list(map(str, range(100))), cells=cells))
    assert (len(shown.classes), shown.classes[-2:]) == (MOST_CLASSES, ["60", "97"])
    assert (shown.counts[-1][-2:], shown.totals[-1]) == ([3, 10], 13)


def test_only_the_fields_that_differ_are_listed():
    def spec(features, norm):
        layers = [{"type": "linear", "features": features}, "norm"]
        return Spec.model_validate({"dataset": "digits", "network": {"layers": layers, "norm": norm}})

    assert dict(differences([spec(8, "batch_norm"), spec(16, {"type": "group_norm", "groups": 2})])) == {
        "network.norm": ["batch_norm", "group_norm(groups=2)"],
        "network.layers.0.features": ["8", "16"],
    }


def test_a_layer_that_only_some_networks_have_is_shown_by_itself():
    def spec(*last):
        layers = [*[{"type": "linear", "features": 8}, "relu"] * 20, *last, "linear"]
        return Spec.model_validate({"dataset": "digits", "network": {"layers": layers}})

    specs = [spec(), spec({"type": "dropout", "p": 0.1}), spec({"type": "dropout", "p": 0.3})]
    assert list(differences(specs)) == [("network.layers.40", ["–", "dropout(p=0.1)", "dropout(p=0.3)"])]


def test_a_field_that_differs_is_shown_although_each_has_its_default():
    specs = [Spec.model_validate(tiny_spec(training={"optimizer": name})) for name in ("sgd", "adamw")]
    ((_, cells),) = differences(specs)
    for cell, spec in zip(cells, specs, strict=True):
        assert f"lr={spec.training.optimizer.lr}" in cell


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 100), min_size=1, max_size=8, unique=True))
def test_up_to_eight_compared_runs_have_a_colour_each(run_ids):
    styles = run_styles(run_ids)
    assert len({style.colour for style in styles}) == len(run_ids)
    assert styles[0] == run_style(run_ids[0])


@settings(derandomize=True, deadline=None)
@given(st.sets(st.lists(st.sampled_from(["a", "b", "a" * 30]), max_size=6).map("".join)), st.integers(4, 24))
def test_abridged_texts_stay_distinct_and_grow_no_longer(texts, width):
    short = abridged(texts, width)
    assert len(set(short.values())) == len(texts)
    assert all(len(short[text]) <= len(text) for text in texts)


NAMES = st.sampled_from(["1e-3", "010", "no", "null", "a: b # c"]) | st.text(
    st.characters(exclude_categories=["Cc", "Cs", "Z"]), min_size=1, max_size=20
)
NORM_SETTINGS = st.sampled_from(
    [*NORMS, {"momentum": None}, {"decay": 0.99}, {"type": "normalize_scale", "p": "Infinity", "size": [1]}]
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(NAMES, NORM_SETTINGS, st.sampled_from(["sgd", "adamw"]), st.floats(0, 10))
def test_a_spec_written_without_its_defaults_reads_back_the_same(name, norm, optimizer, rate):
    document = tiny_spec(name=name, training={"optimizer": {"type": optimizer, "lr": rate}})
    document["network"]["norm"] = norm
    spec = Spec.model_validate(document)
    text = to_yaml(without_defaults(spec))
    assert Spec.model_validate(read_document(text.encode(), Limits())) == spec


@pytest.mark.parametrize(("worst", "is_logarithmic"), [(9.0, False), (500.0, True)])
def test_a_rate_that_nearly_diverged_does_not_flatten_the_others(worst, is_logarithmic):
    errors = {0.001: 4.0, 0.01: 4.5, 1.0: worst}
    runs = [
        scored_run(index, {NORM: norm, RATE: rate}, error, error, metric=RMSE)
        for index, (norm, (rate, error)) in enumerate(itertools.product(["none", "rms_norm"], errors.items()))
    ]
    sweep = Sweep(summarize(runs), "batch_norm")
    (comparison,) = sweep.summary.comparisons
    entries = [Entry(each, sweep.summary.items[each.item], NEUTRAL) for each in comparison.contenders]

    assert learning_rate_chart(sweep, comparison, entries).log_y == is_logarithmic
