"""The commands for a machine with a GPU, as far as they run without one."""

import re
import sys
import zipfile

import pytest
import torch

from benchmarks import cuda_kernels, gpu_check, gpu_wheels
from normlab_kernels import use_backend
from tests.kernels.cuda.emulator import Emulator
from tests.kernels.cuda.plans import emulated

CPU = torch.device("cpu")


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
@pytest.mark.parametrize("case", cuda_kernels.CASES[2:10], ids=str)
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


def outcomes(monkeypatch, capture, *arguments):
    """The check's exit status, its word for each step, and all that it printed."""
    monkeypatch.setattr(sys, "argv", ["gpu_check", *map(str, arguments)])
    with pytest.raises(SystemExit) as ending:
        gpu_check.main()
    printed = "".join(capture.readouterr())
    return (
        ending.value.code,
        {step: re.search(f"\n{step}: (.*)", printed)[1] for step in gpu_check.STEPS},
        printed,
    )


@pytest.mark.parametrize("failing", gpu_check.STEPS)
def test_any_failed_step_fails_the_check_by_name(monkeypatch, capsys, failing):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu_check, "arguments_of", lambda step, *_: ["-Sc", f"assert {step != failing}"])
    status, steps, _ = outcomes(monkeypatch, capsys)
    assert (status, steps) == (1, dict.fromkeys(gpu_check.STEPS, "passed") | {failing: "FAILED"})


def test_a_step_that_overruns_has_not_passed(tmp_path):
    assert not gpu_check.run_python(["-c", "import time; time.sleep(60)"], 0.1, tmp_path)


def test_a_step_that_is_left_out_has_not_passed_and_wheels_serve_the_others(monkeypatch, capsys, tmp_path):
    with zipfile.ZipFile(tmp_path / "packed-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("packed.py", "")
        wheel.writestr("packed-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: packed\nVersion: 1\n")
        wheel.writestr("packed-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("packed-1.dist-info/RECORD", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu_check, "arguments_of", lambda *_: ["-c", "import packed"])
    status, steps, _ = outcomes(monkeypatch, capsys, "--only", "tests", "--wheels", tmp_path)
    assert (status, steps) == (0, dict.fromkeys(gpu_check.STEPS, "not run") | {"tests": "passed"})


@pytest.mark.parametrize("requirement", ["no-such.package>=1", "pytest>=9999"])
def test_a_package_that_is_missing_or_too_old_is_named(monkeypatch, requirement):
    assert "python_calamine" in map(gpu_wheels.name_of, gpu_wheels.REQUIREMENTS)
    monkeypatch.setattr(gpu_wheels, "REQUIREMENTS", ["PyYAML>=6", requirement])
    assert gpu_wheels.unmet_requirements() == [requirement]


def test_a_run_counts_only_if_it_learns_on_the_cuda_kernels():
    training = pytest.importorskip("benchmarks.gpu_training")
    assert training.shortfall(training.ON_GPU, "cuda", 0.98) is None
    assert "reference back end" in training.shortfall(training.ON_GPU, "reference", 0.98)
    assert "scored 10.0%" in training.shortfall(training.ON_GPU, "cuda", 0.1)


def test_the_benchmark_refuses_to_time_a_wrong_answer():
    wrong = cuda_kernels.L2_NORM._replace(ours=lambda channels: torch.nn.Identity())
    with pytest.raises(RuntimeError, match="differs from PyTorch's"):
        cuda_kernels.measure(cuda_kernels.Case(wrong, (2, 3, 4, 4)), CPU, "eager")


def test_the_benchmark_fails_and_names_the_cases_that_it_had_no_time_for(capsys):
    with pytest.raises(SystemExit, match="no time for"):
        cuda_kernels.report(cuda_kernels.CASES, CPU, seconds=-1)
    assert capsys.readouterr().out.count("out of time") == len(cuda_kernels.CASES)


@pytest.mark.slow
def test_a_rehearsal_goes_through_every_step(monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(gpu_check, "TOTAL_SECONDS", 3000)
    monkeypatch.setattr(gpu_check, "STEPS", dict.fromkeys(gpu_check.STEPS, 600))
    status, steps, printed = outcomes(monkeypatch, capfd, "--rehearse")
    assert (status, set(steps.values())) == (0, {"rehearsed"}), printed
    assert all(f"| {cuda_kernels.tiny(case)} | " in printed for case in cuda_kernels.CASES)
    assert re.search(r"\| cpu \| cpu \| [\d.]+% \| [\d,]+ \| [\d,]+ \| [\d.]+ \|", printed)
