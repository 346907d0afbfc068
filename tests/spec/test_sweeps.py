import copy

import pytest

from normlab.errors import Invalid
from normlab.limits import Limits
from normlab.spec import apply_patch, label_point, plan_experiment
from tests.spec.planning import faults, find_dataset, layers, mlp, plan

NORMS = [{"type": "batch_norm"}, {"type": "group_norm", "groups": 4}]


def test_a_point_that_removes_layers_reports_the_values_of_those_after_them():
    network = {"layers": ["flatten", "norm", {"type": "linear", "features": 8}, "dropout", "relu", "linear"]}
    sweep = {
        "network.layers.1": [None],
        "network.layers.2": [None],
        "network.layers.3.p": ["1e-1"],
        "network.layers.4": ["gelu"],
    }

    (run,) = plan(network=network, sweep=sweep).runs

    assert list(run.parameters.values()) == [None, None, 0.1, "gelu"]


def test_every_combination_runs_with_every_seed():
    runs = plan(seeds=[3, 4], sweep={"network.norm": NORMS, "training.batch_size": [8, 32]}).runs

    seen = [(run.spec.network.norm.type, run.spec.training.batch_size, run.seed) for run in runs]
    assert seen == [(norm["type"], size, seed) for norm in NORMS for size in (8, 32) for seed in (3, 4)]
    assert runs[-1].parameters == {"network.norm": NORMS[1], "training.batch_size": 32}
    assert [run.total_steps for run in runs[:4]] == [1570, 1570, 390, 390]
    assert runs[-1].network.layers[2].layer.type == "group_norm"


def test_a_runs_spec_is_canonical_and_can_be_submitted_again():
    run = plan(network=mlp(decay=0.99), seeds=[7, 8], sweep={"training.steps": [500]}).runs[1]

    document = run.spec.model_dump(mode="json")

    assert (document["seeds"], document["sweep"]) == ([8], {})
    assert document["network"]["norm"]["momentum"] == 0.01
    assert "decay" not in document["network"]["norm"]
    assert document["training"]["optimizer"]["lr"] == 0.05
    assert plan(**document).runs[0].spec == run.spec


@pytest.mark.parametrize(("drop_last", "steps"), [(True, 38), (False, 40)])
def test_a_short_last_batch_is_a_step_unless_dropped(drop_last, steps):
    assert plan(training={"epochs": 2, "drop_last": drop_last}).runs[0].total_steps == steps


def test_a_swept_number_is_a_number_however_it_was_spelled():
    runs = plan(sweep={"training.optimizer.lr": ["1e-3", 0.1], "name": ["7"]}).runs

    assert [list(run.parameters.values()) for run in runs] == [[0.001, "7"], [0.1, "7"]]


def test_only_the_points_must_fit_and_each_dataset_is_looked_up_once():
    asked = []
    document = {
        "dataset": "table",
        "network": {"preset": "mlp"},
        "training": {"batch_size": 5000},
        "sweep": {"dataset": ["table", "digits"], "training.batch_size": list(range(2, 52))},
        "seeds": list(range(10)),
    }

    runs = plan_experiment(document, lambda name: asked.append(name) or find_dataset(name), Limits()).runs

    assert (len(runs), asked) == (1000, ["table", "digits"])
    assert [run.network.layers[-1].output_shape for run in (runs[0], runs[-1])] == [(3,), (10,)]


def test_a_fault_names_its_first_sweep_point_and_counts_the_rest():
    (fault,) = faults(sweep={"training.batch_size": [8, 1], "priority": list(range(500))})

    assert fault.message.endswith("(at the sweep point batch_size=1, priority=0 and 499 more)")


def test_faults_at_one_place_are_not_told_for_every_value():
    assert len(faults(sweep={"training.batch_size": list(range(2000, 3000))})) == 3


@pytest.mark.parametrize(
    ("sweep", "place", "words"),
    [
        ({"training.batchsize": [2, 4]}, "training.batchsize", "did you mean 'batch_size'?"),
        ({"batch_size": [2, 4]}, "batch_size", "did you mean training.batch_size?"),
        ({"training.batch_size": 8}, "sweep.training.batch_size", "must be a list"),
        ({"training": {"batch_size": [8]}}, "sweep.training", "dotted paths"),
        ({"training.batch_size": []}, "sweep.training.batch_size", "must not be empty"),
        ({"training.batch_size": [8, 8]}, "sweep.training.batch_size", "8 is listed twice"),
        ({"seed": [1, 2]}, "sweep.seed", "top-level key seeds"),
        ({"network.layers.0.p": [0.1]}, "network.layers.0.p", "no list here"),
        ({"training..steps": [1]}, "training..steps", "not a dotted path"),
    ],
)
def test_a_faulty_sweep(sweep, place, words):
    (fault,) = faults(sweep=sweep)

    assert fault.place == place
    assert words in fault.message


@pytest.mark.parametrize(
    ("document", "patch", "patched"),
    [
        ({}, {"a.b.c": 1}, {"a": {"b": {"c": 1}}}),
        ({"a": {"b": 1, "c": 2}}, {"a": {"b": 3}}, {"a": {"b": 3}}),
        ({"a": {"b": 1, "c": 2}}, {"a.b": None}, {"a": {"c": 2}}),
        ({}, {"a.b": None}, {}),
        ({"a": [{"p": 1}, {"p": 2}]}, {"a.1.p": 3}, {"a": [{"p": 1}, {"p": 3}]}),
        ({"a": [1, 2, 3]}, {"a.1": None}, {"a": [1, 3]}),
        ({"a": [0, 1, 2, 3]}, {"a.0": None, "a.2": None, "a.3": 9}, {"a": [1, 9]}),
        ({"epochs": 5}, {"steps": 9}, {"steps": 9}),
        ({"steps": 9, "epochs": None}, {"steps": None}, {}),
        ({"n": {"momentum": 0.1}}, {"n.decay": 0.99}, {"n": {"decay": 0.99}}),
        ({"n": {"decay": 0.9}}, {"N.Momentum": 0.5}, {"n": {"momentum": 0.5}}),
        ({"layers": []}, {"preset": "mlp"}, {"preset": "mlp"}),
        ({"o": "adamw"}, {"o.lr": 1}, {"o": {"type": "adamw", "lr": 1}}),
        ({}, {"a.b": 1, "a": {"c": 2}}, {"a": {"c": 2, "b": 1}}),
    ],
)
def test_a_patch_is_plain_assignment(document, patch, patched):
    before = copy.deepcopy(document)

    assert apply_patch(document, patch) == patched
    assert document == before


@pytest.mark.parametrize(
    ("path", "words"), [("a.2", "from 0 to 1"), ("a.x", "from 0 to 1"), ("a.0.b", "no keys")]
)
def test_a_path_that_leads_nowhere_is_refused(path, words):
    with pytest.raises(Invalid, match=words):
        apply_patch({"a": [1, 2]}, {path: 0})


def test_a_points_label_is_as_short_as_is_clear():
    point = {
        "network.norm": NORMS[1],
        "a.momentum": 0.1,
        "b.momentum": None,
        "a.type": "sgd",
        "a.sizes": [1, 2],
    }

    assert label_point(point) == (
        "norm=group_norm(groups=4), a.momentum=0.1, b.momentum=null, a.type=sgd, sizes=[1, 2]"
    )


@pytest.mark.parametrize(
    ("fields", "place", "words"),
    [
        (
            {"network": mlp(momentum=0.99)},
            "network.norm.momentum",
            "write decay: 0.99, which is momentum: 0.01",
        ),
        ({"network": mlp(momentum=0.001)}, "network.norm.momentum", "after 300 steps at momentum 0.001"),
        ({"network": layers({"type": "batch_norm", "decay": 0.999})}, "network.layers.0.momentum", "74%"),
        (
            {"network": mlp(type="online_batch_norm"), "training": {"steps": 50, "batch_size": 1}},
            "network.norm.momentum",
            "after 50 samples",
        ),
        (
            {"training": {"batch_size": 251, "drop_last": False, "epochs": 9}},
            "training.drop_last",
            "2 of 251",
        ),
        (
            {"training": {"epochs": 5}, "sweep": {"training.batch_size": [2, 32]}},
            "training.epochs",
            "set training.steps",
        ),
        ({"network": layers(), "sweep": {"network.norm": NORMS}}, "network.norm", "no layer is a slot"),
    ],
)
def test_a_doubtful_spec_gets_one_warning(fields, place, words):
    (warning,) = plan(**fields).warnings

    assert warning.place == place
    assert words in warning.message


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"network": layers()},
        {"network": mlp(momentum=None)},
        {"network": mlp(type="online_batch_norm"), "training": {"steps": 10}},
        {"network": mlp(type="layer_norm"), "training": {"batch_size": 251, "drop_last": False}},
        {"training": {"drop_last": False}},
        {"training": {"steps": 100}, "sweep": {"training.batch_size": [2, 32]}},
        {"sweep": {"training.epochs": [5, 50]}},
        {
            "training": {"epochs": 5, "optimizer": {"base_batch_size": 32}},
            "sweep": {"training.batch_size": [2, 32]},
        },
    ],
)
def test_a_sound_spec_gets_none(fields):
    assert plan(**fields).warnings == []
