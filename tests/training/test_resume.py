import pytest

from normlab_workers import protocol
from normlab_workers.models.files import write_tensors
from normlab_workers.training.setup import Setup
from normlab_workers.training.state import STATE_FILE
from tests.training.runs import CONVNET, assert_same_run, run_here, statistics_at, stop_when

# All that has a state or draws random numbers. The accuracy is summed over three steps at a time.
EVERYTHING = {
    "network.layers": [
        *CONVNET[:5],
        {"type": "dropout", "p": 0.2},
        CONVNET[5],
        "online_batch_norm",
        "relu",
        "linear",
    ],
    "training": {
        "epochs": 20,
        "batch_size": 60,
        "drop_last": False,
        "optimizer": {"type": "adamw", "lr": 0.01, "norm_weight_decay": 0},
        "warmup_steps": 5,
        "random_crop": {"padding": 1},
        "random_horizontal_flip": {"p": 0.1},
        "early_stopping": {"patience": 2, "min_delta": 0.5},
    },
}


@pytest.fixture(scope="module")
def undisturbed(command):
    run = run_here(command(EVERYTHING))
    assert "Stopping early" in run.log
    return run


def resume(command, patch, run, state=None, on_event=None):
    state = state or run.of(protocol.StateSaved)[-1]
    return run.resumed(state, run_here(command(patch, resume=state.folder), on_event))


def test_a_run_paused_again_and_again_ends_with_the_same_bits(command, undisturbed):
    run = run_here(command(EVERYTHING), stop_when(statistics_at(0)))
    for step in (15, 30, 50):
        assert run.outcome == protocol.Stopped()
        run = resume(command, EVERYTHING, run, on_event=stop_when(statistics_at(step)))
    assert run.of(protocol.StateSaved)[-1].step == run.of(protocol.StatisticsRecorded)[-1].step
    assert_same_run(resume(command, EVERYTHING, run), undisturbed)


def test_a_crashed_run_goes_on_from_a_periodic_save(command):
    patch = {"training.steps": 24, "checkpoints.every_seconds": 1e-9}
    whole = run_here(command(patch))
    states = whole.of(protocol.StateSaved)
    assert [state.step for state in states] == list(range(1, 24))
    assert_same_run(resume(command, patch, whole, states[20]), whole)
    assert_same_run(whole, run_here(command({"training.steps": 24})))


def test_a_stop_cuts_a_validation_short_and_the_resumed_run_repeats_it(command, undisturbed, monkeypatch):
    channels, evaluate = [], Setup.evaluate

    def evaluate_and_stop(*arguments):
        channels[0].stop = protocol.Stop(resumable=True)
        return evaluate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Setup, "evaluate", evaluate_and_stop)
        run = run_here(command(EVERYTHING), lambda event, channel: channels.append(channel))
    assert run.of(protocol.StateSaved)[-1].step == undisturbed.steps("val/loss")[0]
    assert not run.points("val/loss")
    assert_same_run(resume(command, EVERYTHING, run), undisturbed)


@pytest.mark.parametrize("moment", ["Stopping early", "The best checkpoint"])
def test_a_run_stopped_after_its_last_step_only_concludes(command, undisturbed, moment):
    run = run_here(command(EVERYTHING), stop_when(lambda event: moment in getattr(event, "message", "")))
    assert run.outcome == protocol.Stopped()
    assert_same_run(resume(command, EVERYTHING, run), undisturbed)


def test_a_cancelled_run_keeps_its_weights_and_saves_no_state(command):
    run = run_here(command(), stop_when(statistics_at(25), resumable=False))
    assert run.outcome == protocol.Stopped()
    assert not run.of(protocol.StateSaved)
    assert run.checkpoint("last").step == run.steps("train/loss")[-1] == 25
    assert run.checkpoint("best").step == run.steps("val/loss")[-1] < 25
    for ref in ("best", "last"):
        assert {file.name for file in run.checkpoint(ref).folder.iterdir()} == {
            "model.json",
            "model.safetensors",
        }


def test_a_run_that_is_cancelled_before_its_first_validation_has_a_best_checkpoint(command):
    has_trained = stop_when(lambda event: isinstance(event, protocol.Progress), resumable=False)
    run = run_here(command({"training.epochs": 100_000}), has_trained)

    assert not run.steps("val/loss")
    assert run.checkpoint("best") == run.checkpoint("last")


def test_a_state_from_a_newer_version_is_refused(command, tmp_path):
    write_tensors(tmp_path / STATE_FILE, {}, {}, version=99)
    outcome = run_here(command(resume=tmp_path)).outcome
    assert outcome.code == "internal"
    assert "format version 99" in outcome.message
    assert "Upgrade normlab" in outcome.message
