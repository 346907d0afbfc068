"""A network with all five layers trains on the kernels as it does on the reference."""

import copy

import pytest
import torch
from torch import nn

from normlab_kernels import BatchNorm1d, BatchNorm2d, L2Norm, NormalizeScale, OnlineBatchNorm, use_backend
from tests.kernels.cuda.emulator import Emulator
from tests.kernels.cuda.markers import needs_gpu
from tests.kernels.cuda.plans import emulated


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1, bias=False), BatchNorm2d(8, activation="relu")
        )
        self.branch = nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.join = BatchNorm2d(8, activation="relu", ghost_batch_size=4)
        self.head = nn.Sequential(
            NormalizeScale(8),
            OnlineBatchNorm(8, activation="relu"),
            nn.Flatten(),
            nn.Linear(8 * 4 * 4, 16, bias=False),
            BatchNorm1d(16),
            L2Norm(),
            nn.Linear(16, 2),
        )

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.join(self.branch(x), x))


def train(network, backend, device="cpu"):
    """The losses, the output in eval mode, and every parameter and buffer."""
    images = torch.randn(8, 1, 4, 4, generator=torch.Generator().manual_seed(0)).to(device)
    labels = (images.mean((1, 2, 3)) > 0).long()
    network = copy.deepcopy(network).to(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    losses = []
    with use_backend(backend):
        for _ in range(8):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(network(images), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return {"losses": torch.stack(losses), "eval": network.eval()(images), **network.state_dict()}


@pytest.fixture(params=[torch.contiguous_format, torch.channels_last], ids=str)
def network(request):
    torch.manual_seed(0)
    return Network().to(memory_format=request.param)


@pytest.mark.emulated
def test_on_the_emulator(network):
    emulator = Emulator()
    trained = train(network, emulated("h100", emulator))
    torch.testing.assert_close(trained, train(network, "reference"), rtol=1e-4, atol=1e-5)
    assert trained["losses"][-1] < trained["losses"][0] / 2
    assert {kernel.file for kernel in emulator.launched} >= {"online.cu", "vector_norm.cu", "merge.cu"}


@pytest.mark.gpu
@needs_gpu
def test_on_a_gpu_without_waiting_for_it(network):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        trained, expected = train(network, "auto", "cuda"), train(network, "reference", "cuda")
    torch.testing.assert_close(trained, expected, rtol=1e-4, atol=1e-5)

    network, images = network.cuda(), torch.randn(8, 1, 4, 4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        network(images).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
