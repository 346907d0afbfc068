"""A run's path through a GPU, on the fake one."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from normlab_kernels.cuda import self_check
from normlab_workers import protocol
from normlab_workers.models import inputs
from normlab_workers.process import doctor
from normlab_workers.runtime.devices import check_device, find_devices
from normlab_workers.training import learner
from tests.kernels.cuda.emulator import Emulator
from tests.kernels.cuda.plans import emulated
from tests.support.fake_gpu import CPU, GPU, fake_gpu, on_gpu
from tests.training.runs import (
    CONVNET,
    assert_same_run,
    make_command,
    run_here,
    run_stacked,
    statistics_at,
    stop_when,
)

SHORT = {"training": {"steps": 6}}
EVERY_NORM = [
    *("batch_norm", "online_batch_norm", "l2_norm", "normalize_scale"),
    *({"type": "group_norm", "groups": 2}, "layer_norm", "rms_norm", "instance_norm"),
    *("dynamic_tanh", {"type": "batch_norm", "renorm": True}),
]


@pytest.fixture(autouse=True)
def _forget_checked_devices():
    yield
    check_device.cache_clear()


def run_on_gpu(command, on_event=None, publish=False):
    return run_here(command.model_copy(update={"gpus": [0]}), on_event, publish)


def assert_succeeded(run):
    assert isinstance(run.outcome, protocol.Succeeded), run.log
    assert run.of(protocol.Started)[0].device == "cuda:0"


def test_a_run_trains_as_on_the_cpu_and_exports_a_model_for_the_cpu(command):
    augmented = {"steps": 6, "random_crop": {"padding": 1}, "random_horizontal_flip": {"p": 0.5}}
    patch = {"training": augmented | {"clip_grad_norm": 1.0}}
    with fake_gpu():
        run = run_on_gpu(command(patch), publish=True)
    assert_succeeded(run)
    on_cpu = run_here(command(patch), publish=False)
    assert run.values("train/loss") == pytest.approx(on_cpu.values("train/loss"), rel=1e-4)
    model = torch.export.load(run.checkpoint("best").folder / "model.pt2").module()
    assert model(torch.zeros(3, 1, 8, 8)).shape == (3, 10)


def test_a_trial_is_pruned_on_the_card(command):
    trial = protocol.TrialOrders(completed_curves=[[1.0, 1.0, 1.0]] * 2)
    with fake_gpu():
        run = run_on_gpu(command({"training.steps": 4}).model_copy(update={"trial": trial}))
    assert run.outcome.result.outcome == "pruned"


def test_every_norm_trains_in_bfloat16_with_sgd(command):
    layers = [{"type": "conv", "channels": 4}, *EVERY_NORM, "global_avg_pool", "linear"]
    training = {"steps": 2, "precision": "bfloat16", "optimizer": {"type": "sgd", "momentum": 0.9}}
    with fake_gpu():
        assert_succeeded(run_on_gpu(command({"network.layers": layers, "training": training})))


def test_a_table_that_does_not_fit_on_the_card_is_streamed(table, tmp_path):
    with fake_gpu(free_bytes=0):
        assert_succeeded(run_on_gpu(make_command(table, tmp_path, SHORT | {"network.layers": CONVNET[5:]})))


@pytest.mark.slow
@pytest.mark.emulated
def test_the_cuda_kernels_are_given_tensors_on_the_card(command):
    class Checking(Emulator):
        def __call__(self, kernel, grid, *arguments):
            places.extend(on_gpu(each) for each in arguments if isinstance(each, torch.Tensor))
            super().__call__(kernel, grid, *arguments)

    places = []
    patch = {"network.layers": ["flatten", *CONVNET[5:]], "training": {"steps": 2, "batch_size": 256}}
    with fake_gpu(backend=emulated(emulator=Checking())):
        assert check_device(GPU).backend == "cuda"
        places.clear()
        run = run_on_gpu(command(patch))
    assert_succeeded(run)
    assert run.of(protocol.Started)[0].backend == "cuda"
    assert set(places) == {True}


def test_kernels_that_fault_in_their_check_never_run_in_the_jobs_process(command, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.syspath_prepend(tmp_path)
    kernels = Mock()
    with fake_gpu(backend=kernels), monkeypatch.context() as patch:
        patch.setattr("normlab_kernels.cuda.self_check", self_check)
        run = run_on_gpu(command(SHORT))
    assert_succeeded(run)
    assert (run.of(protocol.Started)[0].backend, kernels.mock_calls) == ("reference", [])
    assert "failed their check on cuda:0: the check's process ended with status -9" in run.log


def test_a_worker_can_be_told_to_run_no_kernel(command, monkeypatch, capsys):
    monkeypatch.setenv("NORMLAB_WORKER_BACKEND", "reference")
    check_device.cache_clear()
    kernels = Mock()
    with fake_gpu(backend=kernels):
        run = run_on_gpu(command(SHORT))
        assert doctor.main() == 0
    assert_succeeded(run)
    assert (run.of(protocol.Started)[0].backend, kernels.mock_calls) == ("reference", [])
    assert "WARNING" not in run.log
    assert capsys.readouterr().out.count("back end reference, kernel check turned off") == 2


def test_a_stopped_run_resumes_to_the_same_bits(command):
    patch = SHORT | {"network.layers": ["flatten", "dropout", *CONVNET[5:]]}
    with fake_gpu():
        whole = run_on_gpu(command(patch), publish=True)
        stopped = run_on_gpu(command(patch), stop_when(statistics_at(3)), publish=True)
        state = stopped.of(protocol.StateSaved)[-1]
        rest = run_on_gpu(command(patch, resume=state.folder), publish=True)
    assert_same_run(stopped.resumed(state, rest), whole)


def test_a_divergence_is_found_at_the_step_where_the_cpu_finds_it(command):
    patch = {"network": {"preset": "mlp", "norm": "none"}, "training.optimizer": {"type": "sgd", "lr": 1e6}}
    with fake_gpu():
        run = run_on_gpu(command(patch))
    assert run.outcome.code == "diverged"
    assert run.outcome.message == run_here(command(patch), publish=False).outcome.message


def test_a_step_does_not_wait_for_the_card(command, monkeypatch):
    """Reads come with reports, validations and recorded statistics, and not with every step."""
    reads_so_far, update = [], learner.Learner.update

    def count(*arguments):
        reads_so_far.append(len(gpu.reads))
        update(*arguments)

    def late_enough(event):
        return len(reads_so_far) > 50

    monkeypatch.setattr(learner.Learner, "update", count)
    monkeypatch.setattr("normlab_workers.training.trainer.REPORT_SECONDS", float("inf"))
    with fake_gpu() as gpu:
        patch = {"network.layers": ["flatten", *CONVNET[5:]], "training.steps": 5000}
        run_on_gpu(command(patch), stop_when(late_enough))
    steps_with_reads = len(set(reads_so_far))
    assert steps_with_reads < len(reads_so_far) / 3, gpu.reads[-10:]


def test_a_planted_mix_up_is_caught(command, monkeypatch):
    monkeypatch.setattr(inputs.ImageInput, "forward", lambda self, images: images / self.std.cpu())
    with pytest.raises(AssertionError, match=r"aten\.div\.Tensor got cuda:0 and cpu"), fake_gpu():
        run_on_gpu(command(SHORT))


def test_only_a_training_step_may_use_tf32(command, monkeypatch):
    seen, convolve = set(), nn.Conv2d.forward

    def record(self, x):
        is_step = self.training and torch.is_grad_enabled()
        seen.add((is_step, torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()))
        return convolve(self, x)

    monkeypatch.setattr(nn.Conv2d, "forward", record)
    torch.set_float32_matmul_precision("high")  # As in NVIDIA's containers.
    try:
        with fake_gpu():
            assert_succeeded(run_on_gpu(command(SHORT)))
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {(True, True, "highest"), (False, False, "highest")}


@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm", "batch_norm"])
def test_activations_stay_channels_last(command, monkeypatch, norm):
    layouts, convolve = set(), nn.Conv2d.forward

    def record(self, x):
        y = convolve(self, x)
        layouts.update(not each.is_contiguous() for each in (x, y) if each.shape[1] > 1)
        return y

    monkeypatch.setattr(nn.Conv2d, "forward", record)
    layers = [*CONVNET[:3], *CONVNET[:3], "global_avg_pool", "linear"]
    patch = {"network": {"layers": layers, "norm": norm}, "training.steps": 1}
    with fake_gpu():
        run_here(command(patch).model_copy(update={"gpus": [0]}), publish=False)
    assert layouts == {True}


def test_a_card_that_computes_is_found():
    with fake_gpu():
        assert find_devices("all") == [CPU, GPU]


def test_a_card_that_is_listed_but_cannot_compute_is_left_out_with_advice(monkeypatch, capsys):
    absent = torch.device("cuda", 99)
    monkeypatch.setattr("normlab_workers.runtime.devices.listed_gpus", lambda: [absent])
    monkeypatch.setattr(doctor, "listed_gpus", lambda: [absent])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert find_devices("all") == [CPU]
    warning = capsys.readouterr().err
    assert all(part in warning for part in ("cuda:99 IS LEFT OUT", "driver 580 or newer", "/whl/cu126"))
    assert doctor.main() == 1
    assert "cuda:99: left out" in capsys.readouterr().out


def test_a_stack_trains_as_its_runs_do_alone(command):
    patches = [{"training": {"steps": 60, "optimizer": {"lr": 1e-3}}, "seeds": [seed]} for seed in range(2)]
    with fake_gpu():
        runs = run_stacked([command(patch).model_copy(update={"gpus": [0]}) for patch in patches])
    for patch, run in zip(patches, runs, strict=True):
        assert_succeeded(run)
        assert "one by one" not in run.log
        alone = run_here(command(patch), publish=False)
        assert run.values("train/loss") == pytest.approx(alone.values("train/loss"), rel=1e-3)
