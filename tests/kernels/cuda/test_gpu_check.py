"""The commands for a machine with a GPU, as far as they run without one."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks import cuda_kernels, gpu_check
from normlab_kernels import use_backend
from tests.kernels.cuda.plans import emulated

CPU = torch.device("cpu")
SERVICE_DEPENDENCIES = ["normlab", "fastapi", "pydantic", "sqlalchemy", "celery", "safetensors", "sklearn"]


@pytest.mark.emulated
@pytest.mark.parametrize("case", cuda_kernels.CASES[2:5], ids=str)
def test_the_benchmark_times_every_contender(case, monkeypatch):
    monkeypatch.setattr(cuda_kernels, "CALLS_IN_A_ROUND", 1)
    monkeypatch.setattr(torch, "compile", lambda layer, **options: layer)
    with use_backend(emulated()):
        times = cuda_kernels.measure(cuda_kernels.tiny(case), CPU, "eager")
    assert list(times) == ["ours", "eager", "compiled", "copy"]
    assert min(times.values()) > 0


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
