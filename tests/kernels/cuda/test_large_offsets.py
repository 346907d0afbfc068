"""Offsets beyond 32 bits. The tensors are untouched virtual memory, and only the last block runs."""

import mmap

import pytest
import torch

from normlab_kernels.backend import BatchNormOptions, Running, VectorNormOptions
from tests.kernels.cuda.emulator import Emulator
from tests.kernels.cuda.plans import emulated

pytestmark = pytest.mark.emulated


class LastBlock(Emulator):
    def block_order(self, count):
        return [count - 1]


@pytest.fixture
def huge(monkeypatch):
    def lazy_zeros(*shape):
        # MAP_NORESERVE, which the mmap module names only from Python 3.13.
        memory = mmap.mmap(-1, 4 * torch.Size(shape).numel(), mmap.MAP_PRIVATE | 0x4000)
        return torch.frombuffer(memory, dtype=torch.float32).view(shape)

    monkeypatch.setattr(torch, "empty_like", lambda x: lazy_zeros(*x.shape))
    return lazy_zeros


def test_the_last_row_of_a_vector_norm(huge):
    x = huge(2**20 + 4, 4096)
    x[-1, -2:] = torch.tensor([3.0, 4.0])
    y = emulated("h100", LastBlock()).vector_norm_forward(x, None, VectorNormOptions(2.0, 0.0, True))
    assert y[-1, -3:].tolist() == pytest.approx([0, 0.6, 0.8])


@pytest.mark.parametrize(
    "shape", [(2**10, 2**12 + 1, 2**10), (2**15, 2**17 + 32)], ids=["planar", "interleaved"]
)
def test_the_last_value_of_a_batch_norm(huge, shape):
    x = huge(*shape)
    x.view(-1)[-1] = 7
    running = Running(torch.ones(shape[1]), torch.full((shape[1],), 4.0), torch.tensor(0))
    options = BatchNormOptions(0.0, 0.1, relu=False, batch_statistics=False)
    y, _ = emulated("h100", LastBlock()).batch_norm_forward(x, None, None, None, running, options)
    assert y.view(-1)[-2:].tolist() == [-0.5, 3]
