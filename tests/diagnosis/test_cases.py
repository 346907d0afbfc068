"""A real run for each code: the cause is named first and alone, and its patch brings the accuracy back."""

import pytest

from normlab.diagnosis import diagnose
from normlab.spec import apply_patch
from tests.diagnosis.specs import CONV, HIDDEN, MLP, document

SLOW = {"type": "batch_norm", "momentum": 0.001}
NESTED = [
    *(CONV, "norm", "relu"),
    {"type": "residual", "layers": [{"type": "residual", "layers": [CONV | {"stride": 2}, SLOW]}]},
    *("relu", "flatten", HIDDEN, SLOW, "relu", "linear"),
]
DROPOUT = ["flatten", HIDDEN, {"type": "dropout", "p": 0.8}, "norm", "relu", "linear"]
ONLINE = {"type": "online_batch_norm"}
SMALL = {"training.optimizer.lr": 0.01, "training.steps": 300}

# The planted spec, its code, and the paths that the patch must set.
SICK = {
    "slow momentum in the slot": (
        document({"network.norm": SLOW}),
        "stale_statistics",
        ["network.norm.momentum"],
    ),
    "slow decay in a preset": (
        document(
            {"network.preset": {"type": "mlp", "hidden_channels": [32, 32]}, "network.norm.decay": 0.999}
        ),
        "stale_statistics",
        ["network.norm.momentum"],
    ),
    "slow momentum deep in residuals": (
        document(layers=NESTED),
        "stale_statistics",
        ["network.layers.3.layers.0.layers.1.momentum", "network.layers.7.momentum"],
    ),
    "dropout before the norm": (document(layers=DROPOUT), "stale_statistics", ["network.layers.2.p"]),
    "a decay typed as a momentum": (
        document(SMALL | {"network.norm.momentum": 0.99, "training.batch_size": 8}),
        "noisy_statistics",
        ["network.norm.momentum"],
    ),
    "batches of two": (
        document(SMALL | {"training.batch_size": 2}),
        "batch_too_small",
        ["training.batch_size"],
    ),
    "ghost batches of two": (
        document({"network.norm.ghost_batch_size": 2}),
        "batch_too_small",
        ["network.norm.ghost_batch_size"],
    ),
    "a file sorted by class": (
        document({"dataset": "digits-sorted", "training.shuffle": False}),
        "batches_not_shuffled",
        ["training.shuffle"],
    ),
    "a variance that ignores the data": (
        document({"network.norm": ONLINE | {"track_variance": False}}),
        "variance_collapse",
        ["network.norm.track_variance"],
    ),
    "a variance stuck at zero": (
        document({"network.norm.initial_variance": 0, "network.norm.momentum": 0}),
        "variance_collapse",
        ["network.norm.initial_variance", "network.norm.momentum"],
    ),
    "heavy weight decay": (
        document({"training.optimizer.weight_decay": 1}),
        "dead_channels",
        ["training.optimizer.weight_decay"],
    ),
    "no learning rate": (document({"training.optimizer.lr": 0}), "did_not_learn", ["training.optimizer.lr"]),
    "a huge learning rate": (document({"training.optimizer.lr": 1e6}), "diverged", ["training.optimizer.lr"]),
}

HEALTHY = {
    "the defaults": document(),
    "a constant learning rate": document({"training.schedule": "constant"}),
    "an unshuffled file in random order": document({"training.shuffle": False}),
    "a sorted file, shuffled": document({"dataset": "digits-sorted"}),
    "online batch norm at batch size 2": document(SMALL | {"network.norm": ONLINE, "training.batch_size": 2}),
    "a frozen norm": document({"network.norm.frozen": True}),
    "a norm on constant pixels": document(layers=["flatten", "norm", HIDDEN, "relu", "linear"]),
    "no running statistics": document({"network.norm": "layer_norm"}),
    "a table": document({"dataset": "table-plain"}, MLP[1:]),
}


def diagnosed(lab, planted):
    spec = lab.spec(planted)
    return diagnose(spec, lab.measurements(spec))


def alarms(diagnosis):
    return [finding.code for finding in diagnosis.findings if finding.severity != "info"]


@pytest.mark.parametrize(("planted", "code", "paths"), SICK.values(), ids=SICK)
def test_a_fault_is_named_and_its_patch_cures_it(lab, planted, code, paths):
    sick = diagnosed(lab, planted)
    finding = sick.findings[0]
    assert finding.code == code
    assert alarms(sick) in ([code], [code, "diverged"])
    assert f"ayer {finding.layer}" in finding.message or code == "did_not_learn"
    assert all(sorted(each.fix) == paths for each in sick.findings if each.severity != "info")

    cured = diagnosed(lab, apply_patch(lab.spec(planted).model_dump(mode="json"), finding.fix))
    assert cured.health == "healthy"
    assert cured.scores.running > max(0.93, (sick.scores.running or 0) + 0.02)


def test_shifted_validation_data_is_named_and_has_no_patch(lab):
    diagnosis = diagnosed(lab, document({"dataset": "digits-washed"}))
    assert alarms(diagnosis) == ["validation_shift"]
    assert (diagnosis.findings[0].layer, diagnosis.findings[0].fix) == ("2", None)
    assert diagnosis.scores.batch > diagnosis.scores.precise + 0.2


def test_a_norm_without_running_statistics_depends_on_its_batch(lab):
    planted = document({"network.norm.track_running_stats": False})
    (finding,) = diagnosed(lab, planted).findings
    assert (finding.code, finding.severity, finding.layer) == ("batch_dependent", "error", "2")
    assert finding.evidence["cost"] > 0.7
    assert diagnosed(lab, apply_patch(planted, finding.fix)).health == "healthy"


def test_the_patch_removes_every_dropout_before_a_norm(lab):
    mild = {"type": "dropout", "p": 0.05}
    (finding,) = diagnosed(lab, document(layers=[*DROPOUT[:-1], HIDDEN, mild, "norm", "linear"])).findings
    assert finding.fix == {"network.layers.2.p": 0, "network.layers.6.p": 0}


def test_the_diagnosis_follows_the_runs_metric(lab):
    by_loss = diagnosed(lab, document({"network.norm": SLOW, "training.metric": "loss"}))
    assert alarms(by_loss) == ["stale_statistics"]
    assert by_loss.findings[0].evidence["cost"] == by_loss.scores.running - by_loss.scores.precise > 0


def test_two_faults_are_both_named(lab):
    diagnosis = diagnosed(lab, document({"dataset": "digits-washed", "network.norm": SLOW}))
    assert {"validation_shift", "stale_statistics"} == {finding.code for finding in diagnosis.findings}


@pytest.mark.parametrize("healthy", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_run_gets_no_warning(lab, healthy):
    diagnosis = diagnosed(lab, healthy)
    assert (diagnosis.health, alarms(diagnosis)) == ("healthy", [])
    assert diagnosis.scores.running > 0.85
