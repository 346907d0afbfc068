"""What the processes of test_ranks.py run: `python -m tests.kernels.worlds FOLDER`.

Each rank of each world runs every case, and saves what it saw in FOLDER.
"""

import datetime
import os
import sys
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from normlab_kernels import BatchNorm2d, convert, ranks, use_backend
from tests.kernels.contract.harness import randomized
from tests.kernels.contract.inputs import channels_last


class Case(NamedTuple):
    samples: tuple[int, ...]  # on each of four ranks; two ranks take the first two
    group_size: int = 0
    mean: float = 0
    image: tuple[int, int] = (3, 5)
    fused: bool = False  # channels-last, with a residual and a ReLU
    bessel: str = "running"
    backend: str = "auto"


WORLDS = (2, 4)
CASES = {
    "even": Case((4, 4, 4, 4)),
    "uneven and fused": Case((5, 2, 1, 40), fused=True, bessel="both"),
    "one value each": Case((1, 1, 1, 1), image=(1, 1)),
    "empty ranks": Case((0, 3, 2, 0), fused=True),
    "one value in all": Case((0, 1, 0, 0), image=(1, 1)),
    "all empty": Case((0, 0, 0, 0)),
    "mean 10,000": Case((3, 4, 5, 6), mean=1e4),
    "pairs": Case((3, 1, 0, 4), group_size=2),
    "local": Case((3, 2, 4, 2), group_size=1),
    "reference": Case((3, 0, 4, 2), fused=True, backend="reference"),
}


def step(case, members, dtype=torch.float32):
    """A training step on the samples of those ranks."""
    torch.manual_seed(0)
    activation = "relu" if case.fused else None
    layer = BatchNorm2d(
        19, momentum=None, activation=activation, bessel=case.bessel, statistics_group_size=case.group_size
    )
    layer = randomized(layer).to(dtype)
    data = [torch.randn(3, count, 19, *case.image) for count in case.samples]
    x, residual, grad = torch.cat([data[rank] for rank in members], dim=1)
    inputs = [channels_last(x + case.mean), residual] if case.fused else [x + case.mean]
    inputs = [tensor.to(dtype).requires_grad_() for tensor in inputs]
    with use_backend(case.backend):
        y = layer(*inputs)
    y.backward(grad.to(dtype))
    return {
        "samples": torch.stack([y.detach(), *(tensor.grad for tensor in inputs)]),
        "parameters": torch.stack([layer.weight.grad, layer.bias.grad]),
        "state": layer.state_dict(),
    }


def train(rank=None, world=None):
    """A few steps of a network: on a share of each batch under DistributedDataParallel, or on all of it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(54, 3))
    runner, share = model, slice(rank, None, world)
    if world:
        runner = nn.parallel.DistributedDataParallel(convert(model, statistics_group_size=0, fuse=True))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for x, labels in zip(torch.randn(4, 8, 2, 5, 5), torch.randint(3, (4, 8)), strict=True):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(runner(x[share]), labels[share]))
        losses[-1].backward()
        optimizer.step()
    return {"losses": torch.stack(losses).detach(), "state": model.state_dict()}


def collectives_of_one_step():
    layer, x = BatchNorm2d(3, statistics_group_size=0), torch.randn(2, 3, 2, 2)
    counts = []
    with ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(owner, name, wraps=getattr(owner, name)))
            for owner, name in ((ranks, "_all_gather"), (dist, "all_reduce"))
        ]
        y = layer(x)
        counts.append([spy.call_count for spy in spies])
        y.sum().backward()
        counts.append([spy.call_count for spy in spies])
        layer.eval()(x).sum().backward()
        counts.append([spy.call_count for spy in spies])
    return counts


def run_rank(rank, world, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{folder}/store-{world}", timeout, world, rank)
    results = {name: step(case, [rank]) for name, case in CASES.items()}
    results |= {"training": train(rank, world), "collectives": collectives_of_one_step()}
    with pytest.raises(ValueError, match=f"3 does not divide the {world} ranks"):
        BatchNorm2d(3, statistics_group_size=3)(torch.randn(2, 3, 2, 2))
    x = torch.randn(2, 3, 2, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="need statistics_group_size=1"):
        torch.autograd.grad(BatchNorm2d(3, statistics_group_size=0)(x).sum(), x, create_graph=True)
    checkpointed = BatchNorm2d(3, statistics_group_size=0)
    checkpoint(checkpointed, x, use_reentrant=True).sum().backward()
    assert checkpointed.num_batches_tracked == 1
    torch.save(results, f"{folder}/{world}-{rank}.pt")
    dist.destroy_process_group()


def main(folder):
    # Imports and kernels load once, here. One thread, because OpenMP's do not survive a fork.
    torch.set_num_threads(1)
    step(CASES["even"], [0])
    train()
    for world in WORLDS:
        torch.multiprocessing.start_processes(run_rank, (world, folder), world, start_method="fork")


if __name__ == "__main__":
    main(sys.argv[1])
