import csv
import hashlib
import io
import json
import re
from pathlib import Path

import pytest

from tests.support.specs import tiny_spec


def saved(spec):
    Path("spec.json").write_text(json.dumps(spec))
    return "spec.json"


def test_a_sweep_is_followed_to_its_summary(normlab, client):
    spec = tiny_spec(40, seeds=[0, 1], sweep={"training.optimizer.lr": [0.05, 0]})

    printed = normlab("submit", saved(spec), "--wait").out

    (experiment,) = client.experiments(limit=1)
    assert f"{client.url}/experiments/{experiment.id}" in printed
    assert printed.count(") succeeded with") == 4
    assert client.summary(experiment.id).comparisons[0].choice.label == "lr=0.05"
    assert client.summary(experiment.id).verdict in printed
    assert printed.endswith(normlab("summary", experiment.id).out)
    rows = list(csv.DictReader(io.StringIO(normlab("summary", experiment.id, "--csv").out)))
    assert [(row["training.optimizer.lr"], row["rank"]) for row in rows] == [("0", "2"), ("0.05", "1")]
    best = normlab(
        "runs", "--experiment", experiment.id, "--order-by", "-val_accuracy", "--limit", 1, "--json"
    )
    assert [run["id"] for run in json.loads(best.out)] == [experiment.best_run_id]


def test_a_failed_run_fails_the_command_with_its_cause(normlab, client):
    printed = normlab("submit", saved(tiny_spec()), "--set", "training.optimizer.lr=1e30", "--wait", status=1)

    assert "failed, diverged: " in printed.out


def test_a_sick_run_is_diagnosed_and_cured(normlab, client):
    network = {"preset": {"type": "convnet", "channels": [8, 16]}, "norm": {"momentum": 0.001}}
    spec = saved(tiny_spec(100, network=network))
    sick = normlab("submit", spec, "--wait", "--json")
    run_id = json.loads(sick.out)["runs"][0]["id"]

    diagnosis = normlab("diagnose", run_id).out
    cured = json.loads(normlab("rerun", run_id, "--fix", "--wait", "--json").out)

    assert sick.err.startswith("Warning: network.norm.momentum: ")
    assert "stale_statistics" in diagnosis
    assert f"normlab rerun {run_id} --fix" in diagnosis
    assert (cured["origin_run_id"], cured["health"]) == (run_id, "healthy")
    assert "offers no fix" in normlab("rerun", cured["runs"][0]["id"], "--fix", status=1).err


def test_a_checkpoint_is_downloaded_whole_or_by_name(normlab, client, trained):
    normlab("download", trained)
    normlab("download", trained, "model.json", "--ref", 100, "-o", "a/b")

    best = next(each for each in client.checkpoints(trained) if each.ref == "best")
    found = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in Path(f"run-{trained}-best").iterdir()
    }
    assert found == {file.name: file.sha256 for file in best.files}
    assert [path.name for path in Path("a/b").iterdir()] == ["model.json"]
    assert "only model." in normlab("download", trained, "model.pkl", status=1).err
    assert "last (step 100)" in normlab("download", trained, "--ref", "first", status=1).err


def test_logs_and_workers(normlab, client, trained):
    assert normlab("logs", trained).out == client.logs(trained) != ""
    assert "cpu (cpu kernels)" in normlab("workers").out


def test_validate_shows_the_layers_and_queues_nothing(normlab, idle):
    before = len(idle.experiments())

    lines = normlab("validate", saved(tiny_spec(100))).out.splitlines()

    assert lines[3].split() == ["norm", "batch_norm", "16", "32"]
    assert lines[-2] == "Valid: 1 run with 1,242 parameters and 100 steps at batch size 64."
    assert re.fullmatch(r"A run needs up to about 5\d\d MB of memory\.", lines[-1])
    assert len(idle.experiments()) == before


def test_set_overrides_a_swept_path_of_a_spec_on_standard_input(normlab, idle, monkeypatch):
    spec = json.dumps(tiny_spec(sweep={"training.batch_size": [2, 4]}))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(spec.encode())))

    changes = ["--set", "training.batch_size=8", "--set", "network.norm={type: group_norm, groups: 2}"]
    answer = json.loads(normlab("validate", "-", *changes, "--json").out)

    assert answer["runs"] == 1
    assert answer["spec"]["training"]["batch_size"] == 8
    assert answer["spec"]["network"]["norm"]["groups"] == 2


@pytest.mark.parametrize("change", ["network.norm.eps=1e-3", "training.epochs=3"])
def test_a_change_that_the_sweep_would_undo_is_refused(normlab, idle, change):
    spec = saved(tiny_spec(sweep={"network.norm": ["batch_norm", "layer_norm"], "training.steps": [5, 9]}))

    assert "would undo it" in normlab("validate", spec, "--set", change, status=1).err


def test_a_listing_says_when_it_is_cut_short(normlab, idle):
    experiment = idle.submit(tiny_spec(seeds=[0, 1, 2]))

    cut, whole = (normlab("runs", "--experiment", experiment.id, "--limit", n, "--json") for n in (2, 3))

    assert (len(json.loads(cut.out)), "raise --limit" in cut.err, whole.err) == (2, True, "")


def test_each_fault_of_a_spec_has_a_line(normlab, idle):
    lines = normlab("submit", saved(tiny_spec(priority="high", seed=1)), status=1).err.splitlines()

    assert lines[1:] == [
        "  priority: must be a valid integer, not high",
        "  seed: unknown key 'seed'; did you mean 'seeds'?",
        "  seeds: must be a list, such as [1, 2], not 1",
    ]


def test_runs_are_paused_resumed_cancelled_and_deleted(normlab, idle, monkeypatch):
    experiment = idle.submit(tiny_spec(seeds=[0, 1, 2]))
    first, second, third = (run.id for run in experiment.runs)

    def statuses():
        return [run.status for run in idle.experiment(experiment.id).runs]

    normlab("pause", "--experiment", experiment.id)
    normlab("resume", first)
    assert statuses() == ["queued", "paused", "paused"]

    assert normlab("cancel", 10**9, second, status=1).out == f"Run {second} is cancelled.\n"
    normlab("resume", "--experiment", experiment.id)
    assert statuses() == ["queued", "cancelled", "queued"]

    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    normlab("delete", first, status=1)
    normlab("delete", third, "--yes")
    normlab("cancel", "--experiment", experiment.id)
    assert statuses() == ["cancelled", "cancelled"]

    normlab("delete", "--experiment", experiment.id, "--yes")
    assert idle.runs(experiment=experiment.id) == []
    normlab("cancel", status=2)


def test_users_text_is_neither_markup_nor_an_escape(normlab, idle):
    name = "[/bold] :smile: \x1b[2J\x9b\nend"

    printed = [normlab("submit", saved(tiny_spec(name=name))), normlab("experiments"), normlab("runs")]

    for each in printed:
        assert r"[/bold] :smile: \x1b[2J\x9b" in each.out
    assert "\x1b" not in normlab("submit", saved(tiny_spec(dataset="\x1b[2J")), status=1).err
    assert json.loads(normlab("experiments", "--json").out)[0]["name"] == name
