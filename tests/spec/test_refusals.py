"""Each refusal has its place, and says what to do."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normlab.errors import Invalid
from normlab.limits import Limits
from normlab.spec import apply_patch, plan_experiment
from tests.spec.planning import faults, find_dataset, layers, mlp, plan

CONV = {"type": "conv", "channels": 6}


def nested(depth):
    layer = "relu"
    for _ in range(depth):
        layer = {"type": "residual", "layers": [layer]}
    return layers(layer)


def only_fault(**fields):
    (fault,) = faults(**fields)
    return fault


@pytest.mark.parametrize(
    ("network", "place", "words"),
    [
        ({"layers": ["linear"]}, "layers.0", "put flatten or global_avg_pool before it"),
        (layers("flatten", CONV), "layers.1", "needs an image"),
        (layers({"type": "max_pool", "kernel": 9}), "layers.0", "does not fit an image of 8×8"),
        (layers({"type": "max_pool", "padding": 2}), "layers.0", "at most half the kernel"),
        ({"layers": [CONV]}, "layers.0", "end with flatten and {type: linear}"),
        ({"layers": ["flatten", {"type": "linear", "features": 7}]}, "layers.1", "has 10 classes"),
        (layers(CONV, "group_norm"), "layers.1", "such as groups: 2"),
        (layers("flatten", {"type": "group_norm", "groups": 64}), "layers.1", "use fewer groups"),
        (layers({"type": "avg_pool", "kernel": 8}, "instance_norm"), "layers.1", "pool less"),
        (layers(CONV, {"type": "normalize_scale", "size": [6]}), "layers.1", "use [6, 1, 1]"),
        (layers(CONV, {"type": "normalize_scale", "p": 0.001}), "layers.1", "use a larger p"),
        (layers({"type": "residual", "layers": ["flatten"]}), "layers.0", "flatten outside it"),
        (layers({"type": "residual", "layers": [CONV | {"padding": 0}]}), "layers.0", "default padding"),
        (layers({"type": "residual", "layers": ["relu", "linear"]}), "layers.0.layers.1", "put flatten"),
        (layers(CONV | {"channels": 2**30}), "layers.0", "would grow"),
        (layers(CONV | {"name": "a"}, CONV | {"name": "a"}), "layers.1", "network.layers.0 is named 'a' too"),
        (layers(CONV | {"name": "forward"}), "layers.0.name", "choose another"),
        (layers(CONV | {"name": "a.b"}), "layers.0.name", "only letters, digits and underscores"),
        (layers(CONV | {"kernel_size": 3}), "layers.0.kernel_size", "did you mean 'kernel'?"),
        (layers({"type": "conv", "chanels": 3}), "layers.0.chanels", "did you mean 'channels'?"),
        (layers(CONV | {"kernel": 0}), "layers.0.kernel", "greater than or equal to 1, not 0"),
        (layers("conv"), "layers.0.channels", "is required"),
        (layers("BatchNorm"), "layers.0", "did you mean 'batch_norm'?"),
        (layers({"channels": 3}), "layers.0", "needs a type"),
        ({"layers": []}, "layers", "must not be empty"),
        (mlp(momentum=0.1, decay=0.9), "norm", "not both"),
        (mlp(frozen=True, track_running_stats=False), "norm", "set track_running_stats to true"),
        (mlp(ghost_batch_size=4, statistics_group_size=0), "norm", "a ghost batch is local"),
        (mlp(ghost_batch_size=5), "norm.ghost_batch_size", "a multiple of 5"),
        (mlp(ghost_batch_size=1), "norm", "a larger ghost_batch_size"),
        (mlp(statistics_group_size=2), "norm.statistics_group_size", "or 0 for all"),
        (mlp(type="batch_norm", renorm=True, ghost_batch_size=2), "norm", "remove ghost_batch_size"),
        (mlp(type="normalize_scale", across_spatial=True), "norm", "needs a scale"),
        (mlp(type="normalize_scale", p=float("nan")), "norm.p", "greater than 0"),
        (mlp(type="group_norm", groups=3), "norm", "at layer 2, 3 groups"),
        ({"preset": {"type": "resnet", "depth": 18}}, "preset.depth", "such as 20"),
    ],
)
def test_a_faulty_network(network, place, words):
    fault = only_fault(network=network)

    assert fault.place == f"network.{place}"
    assert words in fault.message


@pytest.mark.parametrize(
    ("fields", "place", "words"),
    [
        ({"trainig": {}}, "trainig", "did you mean 'training'?"),
        ({"batch_size": 8}, "batch_size", "did you mean training.batch_size?"),
        ({"training": {"learning_rate": 1}}, "training.learning_rate", "training.optimizer.lr"),
        ({"dataset": "digts"}, "dataset", "There is no dataset digts."),
        ({"network": {}}, "network", "either layers or a preset"),
        ({"dataset": "table", "network": {"preset": "resnet"}}, "network.preset", "use mlp"),
        ({"dataset": "table", "training": {"random_crop": {}}}, "training.random_crop", "needs images"),
        ({"training": {"random_crop": {"padding": 8}}}, "training.random_crop.padding", "less than 8"),
        ({"training": {"epochs": 1, "steps": 5}}, "training", "either epochs or steps"),
        ({"training": {"epochs": True}}, "training.epochs", "must be a number, not true"),
        ({"training": {"epochs": 2**31 - 1}}, "training.epochs", "a run may have"),
        ({"training": {"steps": 5, "warmup_steps": 5}}, "training.warmup_steps", "shorten it"),
        ({"training": {"batch_size": 1258}}, "training.batch_size", "use at most 1257"),
        ({"training": {"batch_size": 1}}, "network.norm", "use online_batch_norm or group_norm"),
        ({"training": {"batch_size": 2}, "resources": {"ranks": 4}}, "resources.ranks", "use fewer ranks"),
        ({"training": {"batch_size": 3}, "resources": {"ranks": 2}}, "network.norm", "group_size: 0"),
        (
            {"network": mlp(ghost_batch_size=4), "training": {"drop_last": False}},
            "network.norm.ghost_batch_size",
            "set training.drop_last to true",
        ),
        ({"training": {"optimizer": {"lr": float("inf")}}}, "training.optimizer.lr", "finite"),
        ({"training": {"optimizer": {"lr": 1e39}}}, "training.optimizer.lr", "at most 3.4e+38"),
        ({"training": {"optimizer": {"lr": "0,1"}}}, "training.optimizer.lr", "number, not 0,1"),
        ({"training": {"optimizer": {"nesterov": True, "momentum": 0}}}, "training.optimizer", "above 0"),
        ({"seeds": [1, 2, 1]}, "seeds", "seed 1 is repeated"),
        ({"seeds": 3}, "seeds", "must be a list"),
        ({"seeds": [2**31]}, "seeds.0", "at most 2147483647"),
        ({"priority": 10**400}, "priority", "64-bit"),
        ({"name": "a\0b"}, "name", "NUL"),
        ({"name": "\ud800"}, "name", "surrogate"),
        ({"name": "x" * 201}, "name", "at most 200 characters"),
        ({"sweep": {"name": ["\0"]}}, "sweep.name.0", "NUL"),
    ],
)
def test_a_faulty_spec(fields, place, words):
    fault = only_fault(**fields)

    assert fault.place == place
    assert words in fault.message


@pytest.mark.parametrize(
    "fields",
    [
        {"network": mlp(type="online_batch_norm"), "training": {"batch_size": 1}},
        {"network": mlp(frozen=True), "training": {"batch_size": 1}},
        {"network": layers(CONV, "norm"), "training": {"batch_size": 1}},
        {"network": mlp(statistics_group_size=0), "training": {"batch_size": 2}, "resources": {"ranks": 2}},
        {"network": mlp(ghost_batch_size=2), "training": {"batch_size": 8}, "resources": {"ranks": 2}},
        {"network": nested(16)},
        {"network": layers(*["relu"] * 998)},
    ],
)
def test_what_is_just_inside_a_rule_is_accepted(fields):
    assert len(plan(**fields).runs) == 1


@pytest.mark.parametrize(
    ("fields", "setting"),
    [
        ({"network": layers(*["relu"] * 999)}, "MAX_LAYERS"),
        ({"network": {"preset": {"type": "convnet", "convs_per_stage": 2**31 - 1}}}, "MAX_LAYERS"),
        ({"network": nested(17)}, "MAX_NESTING"),
        ({"network": nested(5000)}, "MAX_NESTING"),
        ({"network": {"preset": {"type": "mlp", "hidden_channels": [10**5] * 2}}}, "MAX_PARAMETERS"),
        ({"seeds": list(range(1001))}, "MAX_RUNS_PER_EXPERIMENT"),
        ({"sweep": {f"path{index}": [0, 1] for index in range(500)}}, "MAX_RUNS_PER_EXPERIMENT"),
    ],
)
def test_a_limit_names_its_setting(fields, setting):
    assert f"NORMLAB_{setting}" in only_fault(**fields).message


def test_all_faults_are_listed_up_to_a_screenful():
    assert [fault.place for fault in faults(priority="high", seeds=[-1])] == ["priority", "seeds.0"]
    assert len(faults(**{f"key{index}": 0 for index in range(1000)})) == 20


def _paths(node, prefix=""):
    children = enumerate(node) if isinstance(node, list) else node.items() if isinstance(node, dict) else ()
    for key, child in children:
        yield f"{prefix}{key}"
        yield from _paths(child, f"{prefix}{key}.")


FULL = plan(network=layers(CONV, "normalize_scale", {"type": "residual", "layers": ["norm"]}, "max_pool"))
DOCUMENT = FULL.spec.model_dump(mode="json")
PATHS = st.sampled_from(list(_paths(DOCUMENT)))
WORDS = st.sampled_from(["type", "layers", "relu", "norm", "adamw", "resnet", "0", "inf", "1e-3", "\udc00"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(PATHS | st.tuples(PATHS, WORDS).map(".".join), VALUES, max_size=2), st.booleans())
def test_any_value_anywhere_is_refused_cleanly_or_can_be_submitted_again(patch, as_sweep):
    try:
        sweep = {path: [value] for path, value in patch.items()}
        document = DOCUMENT | {"sweep": sweep} if as_sweep else apply_patch(DOCUMENT, patch)
        run = plan_experiment(document, find_dataset, Limits()).runs[0]
    except Invalid as refusal:
        stored = [fault.model_dump_json() for fault in refusal.faults]
        assert stored
    else:
        assert plan(**run.spec.model_dump(mode="json")).runs[0].spec == run.spec
