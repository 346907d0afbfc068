"""Float32 stays float32, whichever of PyTorch's settings a program has used."""

import itertools

import pytest
import torch
from torch import backends
from torch.backends import cuda, cudnn, mkldnn

from normlab_workers.runtime.precision import training_precision, true_float32

OPERATORS = [cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.matmul]
SETTINGS = [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "cudnn.fp32_precision = 'ieee'",
    "cudnn.conv.fp32_precision = 'ieee'",
    "cuda.matmul.fp32_precision = 'tf32'",
    "cudnn.allow_tf32 = False",
    "cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
]


def reset():
    torch.set_float32_matmul_precision("highest")
    for each in (backends, cudnn, *OPERATORS):
        each.fp32_precision = "none"
    cudnn.allow_tf32 = True


@pytest.fixture(autouse=True)
def _as_pytorch_starts():
    yield
    reset()


def state():
    def read(flag):
        try:
            return flag()
        except RuntimeError:
            return "unreadable"

    flags = [lambda: cudnn.allow_tf32, lambda: cuda.matmul.allow_tf32, torch.get_float32_matmul_precision]
    return [*(each.fp32_precision for each in OPERATORS), *map(read, flags), cudnn.benchmark]


def test_it_holds_after_any_two_settings_and_puts_them_back():
    for settings in itertools.product(SETTINGS, repeat=2):
        reset()
        exec("\n".join(settings))
        before = state()
        with true_float32():
            with training_precision(torch.device("cuda")):
                assert state() == ["tf32", "tf32", "ieee", "ieee", True, False, "highest", True], settings
            assert state() == ["ieee", "ieee", "ieee", "ieee", False, False, "highest", True], settings
        assert state() == before, settings


def test_an_operator_goes_on_following_the_programs_wider_setting():
    reset()
    backends.fp32_precision = "tf32"
    with true_float32():
        pass
    backends.fp32_precision = "ieee"

    assert cuda.matmul.fp32_precision == "ieee"
