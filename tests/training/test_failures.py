import errno
import math
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError

from normlab_workers import protocol
from normlab_workers.models import files
from normlab_workers.runtime import devices
from normlab_workers.runtime.failures import describe_failure
from normlab_workers.training import learner, publisher, trainer
from tests.training.runs import assert_same_run, run_here, statistics_at, stop_when

DIVERGING = {
    "network": {"preset": "mlp", "norm": "none"},
    "training": {"steps": 400, "optimizer": {"lr": 30, "weight_decay": 1}, "schedule": "constant"},
}


def test_a_diverged_run_keeps_its_curve_up_to_the_first_bad_loss_and_the_weights_before_it(command):
    run = run_here(command(DIVERGING))
    (*_, (step, last)), losses = run.points("train/loss"), run.values("train/loss")
    assert run.outcome.code == "diverged"
    assert not math.isfinite(last)
    assert all(map(math.isfinite, losses[:-1]))
    divergence = run.outcome.measurements.divergence
    assert divergence.step == step == len(losses)
    assert f"at step {step}, first in layer {divergence.layer}" in run.outcome.message
    assert run.checkpoint("last").step == step - 1


@pytest.fixture
def late_losses(monkeypatch):
    """The way of a GPU, where the losses are read only now and then."""

    def switch_on():
        for module in (learner, trainer):
            monkeypatch.setattr(module, "reads_each_loss", lambda device: False)
        monkeypatch.setattr(trainer, "REPORT_SECONDS", math.inf)

    return switch_on


@pytest.mark.parametrize("optimizer", [{"lr": 30, "weight_decay": 1}, {"type": "adamw", "lr": 1e12}])
def test_a_divergence_that_is_noticed_late_is_reported_the_same(command, late_losses, optimizer):
    patch = {**DIVERGING, "training.optimizer": optimizer}
    prompt = run_here(command(patch))
    late_losses()
    late = run_here(command(patch))
    assert late.outcome.model_dump_json() == prompt.outcome.model_dump_json()
    assert str(late.points("train/loss")) == str(prompt.points("train/loss"))
    assert late.checkpoint("last").step == prompt.checkpoint("last").step
    torch.testing.assert_close(late.weights("last"), prompt.weights("last"), rtol=0, atol=0, equal_nan=True)


def test_reading_losses_late_changes_nothing_in_a_healthy_run(command, late_losses):
    prompt = run_here(command())
    late_losses()
    assert_same_run(run_here(command()), prompt)


def test_a_last_step_that_breaks_the_weights_is_a_divergence(command):
    optimizer = {"lr": 3e38, "weight_decay": 1e30}
    run = run_here(command({"training": {"steps": 1, "optimizer": optimizer}}))
    assert run.outcome.code == "diverged"
    assert "weights were no longer finite" in run.outcome.message


def test_a_failed_allocation_is_out_of_memory():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert describe_failure(failure.value).code == "out_of_memory"


def test_an_internal_error_keeps_the_metrics_the_weights_and_the_traceback(command, monkeypatch):
    def learning_rate(training, step, total_steps):
        return 0.05 if step < 30 else 1 / 0

    monkeypatch.setattr(trainer, "learning_rate", learning_rate)
    run = run_here(command())
    assert run.outcome.code == "internal"
    assert "ZeroDivisionError" in run.outcome.message
    assert "in learning_rate" in run.log
    assert run.steps("train/loss")[:29] == list(range(1, 30))
    assert run.checkpoint("best").step < run.checkpoint("last").step == 29


def test_a_missing_onnx_extra_fails_the_run_before_it_trains(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    (outcome,) = run_here(command({"checkpoints.onnx": True})).events
    assert "normlab[onnx]" in outcome.message


class Disk:
    """Leaves half a file behind while it is full, and fails as safetensors does."""

    def __init__(self, monkeypatch):
        self.full, self._save_file = True, files.save_file
        monkeypatch.setattr(files, "save_file", self._save)
        monkeypatch.setattr(publisher, "DISK_RETRY_SECONDS", 0.01)

    def _save(self, tensors, path, metadata):
        if self.full:
            Path(path).write_bytes(b"half")
            raise SafetensorError(f"I/O error: {os.strerror(errno.ENOSPC)} (os error {errno.ENOSPC})")
        self._save_file(tensors, path, metadata)


def test_a_run_outlasts_a_full_disk(command, monkeypatch):
    patch = {"training.steps": 5, "checkpoints.every_seconds": 1e-9}
    expected, disk, train = run_here(command(patch)), Disk(monkeypatch), command(patch)

    def make_room(event, channel):
        disk.full &= "writes its model once there is room" not in getattr(event, "message", "")

    run = run_here(train, make_room)
    assert_same_run(run, expected)
    assert run.log.count("disk is full") == 2
    assert not run.of(protocol.StateSaved)
    assert set(train.work_folder.iterdir()) == {event.folder for event in run.of(protocol.CheckpointWritten)}


@pytest.mark.parametrize(
    "moment", [statistics_at(3), lambda event: "is room" in getattr(event, "message", "")]
)
def test_a_run_can_be_stopped_on_a_full_disk(command, monkeypatch, moment):
    Disk(monkeypatch)
    run = run_here(command({"training.steps": 5}), stop_when(moment))
    assert run.outcome == protocol.Stopped()
    assert "disk is full" in run.log


def test_kernels_that_fail_their_check_are_reported_and_not_used(command, monkeypatch, request):
    from normlab_kernels import backend_name, dispatch

    def broken(*arguments):
        raise RuntimeError("wrong instruction")

    monkeypatch.setattr(dispatch.backend_for(torch.ones(1)), "batch_norm_forward", broken)
    devices.check_device.cache_clear()
    request.addfinalizer(devices.check_device.cache_clear)
    report = devices.check_device(devices.CPU)
    assert (report.backend, report.problem) == ("reference", "RuntimeError: wrong instruction")

    run = run_here(command({"training.steps": 2}), publish=False)
    assert run.of(protocol.Started)[0].backend == "reference"
    assert isinstance(run.outcome, protocol.Succeeded)
    assert "wrong instruction" in run.log
    assert backend_name() == "cpu"
