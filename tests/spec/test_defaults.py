"""What a spec leaves out follows from the data."""

import json
from dataclasses import replace

import pytest

from normlab.errors import Invalid
from normlab.limits import Limits
from normlab.spec import Spec, plan_experiment
from normlab.spec.tasks.classification import tunes_thresholds
from normlab.spec.writing import as_given, without_defaults
from tests.spec.planning import DATASETS

PLAIN = {"type": "mlp", "hidden_channels": [128, 128]}


def plan_on(facts, preset=PLAIN, **training):
    document = {"dataset": "table", "network": {"preset": preset}, "training": training}
    return plan_experiment(document, lambda _: facts, Limits())


def table(**facts):
    return replace(DATASETS["table"], **facts)


@pytest.mark.parametrize(
    ("rows", "given", "batch_size", "steps"),
    [
        (3, {}, 2, 300),
        (28, {}, 16, 300),
        (1257, {}, 64, 300),
        (6400, {}, 64, 1000),
        (6400, {"batch_size": 8}, 8, 8000),
        (640_000, {}, 64, 20_000),
        (6_400_000, {}, 64, 100_000),
        (28, {"epochs": 7}, 16, 7),
        (28, {"steps": 9, "batch_size": None}, 16, 9),
    ],
)
def test_the_batch_size_and_the_length_suit_the_rows_and_are_stored(rows, given, batch_size, steps):
    planned = plan_on(table(train_rows=rows), **given)
    (run,) = planned.runs

    assert (run.spec.training.batch_size, run.total_steps) == (batch_size, steps)
    assert planned.spec.training == run.spec.training
    on_other_data = plan_on(table(train_rows=50_000), **without_defaults(run.spec.training)).runs[0]
    assert on_other_data.spec.training == run.spec.training


@pytest.mark.parametrize(
    ("counts", "given", "metric", "tunes"),
    [
        ((500, 400), {}, "accuracy", False),
        ((500, 400), {"tune_thresholds": True}, "accuracy", True),
        ((950, 50), {}, "average_precision", True),
        ((950, 5), {}, "balanced_accuracy", True),
        ((900, 50, 50), {}, "balanced_accuracy", True),
        ((950, 50), {"metric": "f1"}, "f1", True),
        ((950, 50), {"metric": "accuracy"}, "accuracy", False),
        ((950, 50), {"tune_thresholds": False}, "average_precision", False),
        ((50, *[5] * 1000), {}, "balanced_accuracy", False),
    ],
)
def test_the_metric_and_the_thresholds_suit_the_classes(counts, given, metric, tunes):
    facts = table(classes=len(counts), class_counts=counts, class_names=tuple(map(str, range(len(counts)))))
    (run,) = plan_on(facts, **given).runs

    assert (run.metric.name, tunes_thresholds(run.spec.training, facts)) == (metric, tunes)


@pytest.mark.parametrize(
    ("facts", "words"),
    [({"split_by": "time"}, "split by time"), ({"train_rows": 8}, "8 rows"), ({"groups": 9}, "9 groups")],
)
def test_folds_are_refused_where_they_would_mislead_or_be_empty(facts, words):
    with pytest.raises(Invalid, match=words):
        plan_on(table(**facts), folds=10)


@pytest.mark.parametrize(("given", "batch_size"), [({}, 16), ({"batch_size": 8}, 8)])
def test_a_spec_object_leaves_open_what_it_was_not_given(given, batch_size):
    spec = Spec(dataset="table", network={"preset": "mlp"}, training=given)
    planned = plan_experiment(json.loads(as_given(spec)), lambda _: table(train_rows=28), Limits())

    assert planned.runs[0].spec.training.batch_size == batch_size
    assert planned.runs[0].spec.network.preset.embedding


def test_a_table_gets_its_own_mlp_unless_the_spec_names_its_layers_or_optimizer():
    facts = table(train_rows=10_000, number_features=(0, 1))
    own, plain = (plan_on(facts, preset) for preset in ({"type": "mlp", "dropout": 0.1}, PLAIN))

    types = [layer.type for layer in own.runs[0].network.describe()]
    assert {"number_embedding", "to_members", "dropout"} < set(types)
    assert (own.runs[0].network.input_norm, own.spec.training.optimizer.type) == ("quantile", "adamw")
    assert (plain.runs[0].network.input_norm, plain.spec.training.optimizer.type) == ("standard", "sgd")
    assert len(plain.runs[0].network.layers) == 7
    assert plan_on(facts, "mlp", optimizer="sgd").spec.network == plain.spec.network
    assert own.spec.network == own.runs[0].spec.network


@pytest.mark.parametrize(
    ("preset", "training"),
    [
        ("mlp", {}),
        ("mlp", {"batch_size": 64, "warmup_steps": 0}),
        ({**PLAIN, "members": 2}, {"optimizer": "sgd"}),
        (PLAIN, {}),
    ],
)
def test_a_spec_without_its_defaults_means_the_same(preset, training):
    facts = table(train_rows=10_000)
    (run,) = plan_on(facts, preset, **training).runs
    (again,) = plan_experiment(without_defaults(run.spec), lambda _: facts, Limits()).runs

    assert again.spec == run.spec


@pytest.mark.parametrize(("least", "std", "has_link"), [(0, 150, True), (0, 30, False), (-1, 150, False)])
def test_only_a_skewed_quantity_that_is_never_negative_gets_a_log_link(least, std, has_link):
    facts = replace(DATASETS["prices"], target_min=least, target_mean=100, target_std=std)
    assert plan_on(facts, "mlp").spec.network.preset.log_link == has_link


def test_every_member_gets_a_row_of_every_batch():
    assert plan_on(table(), "mlp", batch_size=4).spec.network.preset.members == 4
    with pytest.raises(Invalid, match="members: each needs a row"):
        plan_on(table(), {"type": "mlp", "members": 8}, batch_size=4)
