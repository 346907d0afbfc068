import re

import pytest
import torch

from normlab_kernels.cuda import SelfCheck, self_check, verify
from normlab_kernels.cuda.verify import check_backend
from tests.kernels.cuda.emulator import Emulator
from tests.kernels.cuda.markers import needs_gpu
from tests.kernels.cuda.plans import emulated


def check_on(emulator):
    return check_backend(emulated("h100", emulator), torch.device("cpu"), emulator.card.name)


@pytest.mark.emulated
def test_sound_kernels_pass():
    emulator = Emulator()
    assert check_on(emulator) == SelfCheck(
        True, "emulated H100", "14 cases match the reference, forward and backward"
    )
    assert {"measure", "normalize_on_chip"} <= {kernel.name for kernel in emulator.launched}


@pytest.mark.emulated
@pytest.mark.parametrize(("value", "error"), [(100.0, r"\d+"), (float("nan"), "nan")])
def test_a_card_that_corrupts_one_value_fails(value, error):
    class Faulty(Emulator):
        def __call__(self, kernel, grid, *arguments):
            super().__call__(kernel, grid, *arguments)
            if kernel.name == "backward_on_chip":
                dx = arguments[13]
                dx[0, 0, 0, 0] = value

    result = check_on(Faulty())
    assert not result.passed
    expected = rf"batch norm on torch.float32 \(4, 8, 4, 4\): the gradient of x is off by {error}"
    assert re.match(expected, result.detail)


def test_a_launch_that_fails_is_reported():
    class Refusing(Emulator):
        def __call__(self, kernel, grid, *arguments):
            raise RuntimeError("no kernel image\nis available")

    result = check_on(Refusing())
    assert not result.passed
    assert result.detail.endswith("RuntimeError: no kernel image is available")


def test_a_device_that_is_not_there_is_reported():
    result = self_check("cuda:99")
    assert (result.passed, result.device) == (False, "cuda:99")
    assert result.detail.startswith("the kernels cannot be loaded: ")


@pytest.mark.parametrize(
    ("fault", "patience", "detail"),
    [
        ("os.write(2, b'illegal address'); os._exit(3)", 60, "ended with status 3. illegal address"),
        ("time.sleep(60)", 0.2, "did not end within 0.2 s"),
    ],
    ids=["crash", "hang"],
)
def test_a_check_that_crashes_or_hangs_is_reported(fault, patience, detail, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(f"import os, time; {fault}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(verify, "PATIENCE_SECONDS", patience)
    result = self_check("cuda:0")
    assert not result.passed
    assert result.detail.endswith(detail)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("index", range(torch.cuda.device_count()))
def test_every_gpu_passes(index):
    result = verify.check_in_this_process(f"cuda:{index}")  # Where a sanitizer sees it.
    assert result.passed, result.detail
