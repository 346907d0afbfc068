"""The commands for a machine with a GPU, as far as they run without one."""

import os
import re
import subprocess
import sys

import pytest
import torch

from benchmarks import cuda_kernels, gpu_check
from normlab_kernels import use_backend
from tests.kernels.cuda.emulator import Emulator
from tests.kernels.cuda.plans import emulated

CPU = torch.device("cpu")
SERVICE_DEPENDENCIES = ["normlab", "fastapi", "pydantic", "sqlalchemy", "celery", "safetensors", "sklearn"]


class Ticking(torch.nn.Module):
    """Its forward pass takes `cost` seconds on the test's own clock, and its backward pass twice that."""

    def __init__(self, clock, cost):
        super().__init__()
        self.clock, self.cost = clock, cost

    def forward(self, x):
        self.clock.tick(self.cost)
        y = x * 1
        if y.requires_grad:
            y.register_hook(lambda _: self.clock.tick(2 * self.cost))
        return y


class Clock:
    now = 0.0

    def tick(self, seconds):
        self.now += seconds

    def perf_counter(self):
        return self.now


def test_each_contender_is_charged_its_own_forward_and_backward_pass(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(cuda_kernels, "time", clock)
    monkeypatch.setattr(torch, "compile", lambda layer, **options: Ticking(clock, 5))
    layer = cuda_kernels.Layer("ticking", lambda _: Ticking(clock, 1), lambda _: Ticking(clock, 7))
    times = cuda_kernels.measure(cuda_kernels.Case(layer, (2, 3, 4, 4)), CPU, "eager")
    assert times == {"ours": 3, "eager": 21, "compiled": 15, "copy": 0}


def test_a_row_has_the_time_the_ratios_and_the_passes(monkeypatch, capsys):
    times = {"ours": 200e-6, "eager": 500e-6, "compiled": 300e-6, "copy": 80e-6}
    monkeypatch.setattr(cuda_kernels, "measure", lambda *_: times)
    cuda_kernels.report(cuda_kernels.CASES[:1], CPU)
    assert capsys.readouterr().out.endswith(" | 200 | 2.50 | 1.50 | 5.0 |\n")


@pytest.mark.emulated
@pytest.mark.parametrize("case", cuda_kernels.CASES[2:5], ids=str)
def test_ours_is_the_cuda_kernels_forward_and_backward(case, monkeypatch):
    class Counting(Emulator):
        def __call__(self, kernel, *arguments):
            launched.append(kernel.name)
            super().__call__(kernel, *arguments)

    def launches(step, device):
        launched.clear()
        step()
        return len(launched)

    launched = []
    monkeypatch.setattr(cuda_kernels, "ROUNDS", 1)
    monkeypatch.setattr(cuda_kernels, "_seconds", launches)
    monkeypatch.setattr(torch, "compile", lambda layer, **options: layer)
    with use_backend(emulated(emulator=Counting())):
        counts = cuda_kernels.measure(cuda_kernels.tiny(case), CPU, "eager")
    assert counts.pop("ours") >= 2
    assert counts == {"eager": 0, "compiled": 0, "copy": 0}


@pytest.mark.parametrize("failing", ["self-check", "tests", "training", "benchmark"])
def test_any_failed_step_fails_the_check_by_name(monkeypatch, failing):
    steps = {"pytest": "tests", "benchmarks.cuda_kernels": "benchmark"}
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--rehearse"])
    monkeypatch.setattr(gpu_check, "prepare", lambda rehearse: failing != "self-check")
    monkeypatch.setattr(gpu_check, "train_through_service", lambda rehearse: failing != "training")
    monkeypatch.setattr(gpu_check, "run_module", lambda module, *_, **__: failing != steps[module])
    with pytest.raises(SystemExit, match=f"^\nFailed: {failing}$"):
        gpu_check.main()


def test_a_step_that_fails_or_overruns_has_not_passed():
    assert gpu_check.run_module("timeit", "-n1", "pass", seconds=60)
    assert not gpu_check.run_module("timeit", "-n1", "1 / 0", seconds=60)
    assert not gpu_check.run_module("timeit", "-n1", "import time; time.sleep(60)", seconds=0.1)


def test_a_run_counts_only_if_it_learns_on_the_cuda_kernels():
    training = pytest.importorskip("benchmarks.gpu_training")
    assert training.shortfall(training.ON_GPU, "cuda", 0.98) is None
    assert "reference back end" in training.shortfall(training.ON_GPU, "reference", 0.98)
    assert "scored 10.0%" in training.shortfall(training.ON_GPU, "cuda", 0.1)


def test_the_benchmark_refuses_to_time_a_wrong_answer():
    wrong = cuda_kernels.L2_NORM._replace(ours=lambda channels: torch.nn.Identity())
    with pytest.raises(RuntimeError, match="differs from PyTorch's"):
        cuda_kernels.measure(cuda_kernels.Case(wrong, (2, 3, 4, 4)), CPU, "eager")


def test_the_benchmark_names_the_cases_that_it_had_no_time_for(capsys):
    cuda_kernels.report(cuda_kernels.CASES, CPU, seconds=-1)
    assert capsys.readouterr().out.count("out of time") == len(cuda_kernels.CASES)


@pytest.mark.slow
def test_a_rehearsal_needs_none_of_the_services_dependencies(tmp_path):
    for name in SERVICE_DEPENDENCIES:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse"],
        cwd=gpu_check.ROOT,
        env=os.environ
        | {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert " skipped" in result.stdout
    assert all(f"| {cuda_kernels.tiny(case)} | " in result.stdout for case in cuda_kernels.CASES)
    assert "out of time" not in result.stdout
    assert "No run through the service: ModuleNotFoundError" in result.stdout


@pytest.mark.slow
def test_a_rehearsal_trains_through_the_service(capfd, monkeypatch):
    monkeypatch.setattr(gpu_check, "SERVICE_SECONDS", 600)
    assert gpu_check.train_through_service(rehearse=True)
    assert re.search(r"\| cpu \| cpu \| [\d.]+% \| [\d,]+ \| [\d,]+ \| [\d.]+ \|", capfd.readouterr().out)
