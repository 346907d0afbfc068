"""What a trial leaves out, and how it is pruned."""

import pytest

from normlab_workers import protocol
from tests.training.runs import run_here, stop_when

AHEAD = [[0.0, 1.0, 1.0]] * 2
"""Earlier trials that this one trails from the second check on."""


@pytest.fixture
def trial(command):
    def make(patch=None, completed=(), **options):
        orders = protocol.TrialOrders(completed_curves=completed)
        return command({"training.epochs": 4} | (patch or {}), **options).model_copy(update={"trial": orders})

    return make


def test_a_trial_trains_as_the_run_would_and_leaves_nothing_else(command, trial):
    full, tried = run_here(command({"training.epochs": 4})), run_here(trial())

    assert (tried.outcome.result.outcome, tried.outcome.result.score) == (
        "completed",
        full.outcome.results.val_accuracy,
    )
    assert tried.points("train/loss") == full.points("train/loss")
    assert not tried.of(protocol.CheckpointWritten | protocol.StatisticsRecorded)
    jackknife = full.outcome.jackknife
    assert sum(jackknife.scores) / len(jackknife.scores) == pytest.approx(
        tried.outcome.result.score, abs=1e-3
    )


def test_a_pruned_trial_ends_alike_after_a_pause_and_on_two_ranks(trial):
    whole = run_here(trial(completed=AHEAD))
    paused = run_here(
        trial(completed=AHEAD), stop_when(lambda event: "val/loss" in getattr(event, "series", ()))
    )
    resumed = run_here(trial(completed=AHEAD, resume=paused.of(protocol.StateSaved)[-1].folder))
    shared = run_here(trial({"resources.ranks": 2}, completed=AHEAD))

    assert [run.outcome.result.outcome for run in (whole, shared)] == ["pruned"] * 2
    assert whole.steps("train/loss")[-1] == shared.steps("train/loss")[-1] == 38
    assert resumed.outcome == whole.outcome


def test_divergence_is_a_result(trial):
    run = run_here(trial({"network.norm": "none", "training.optimizer.lr": 1e20}))

    assert run.outcome.result.model_dump(exclude_defaults=True) == {"outcome": "diverged"}
