"""Statistics across real processes, against one process that holds the same samples.

Each world is started once. Its ranks run every case and save what they saw.
"""

import datetime
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from normlab_kernels import BatchNorm2d, convert, ranks, use_backend
from tests.kernels.contract.harness import assert_identical, randomized
from tests.kernels.contract.inputs import channels_last


class Case(NamedTuple):
    samples: tuple[int, ...]  # on each of four ranks; two ranks take the first two
    group_size: int = 0
    mean: float = 0
    image: tuple[int, int] = (3, 5)
    fused: bool = False  # channels-last, with a residual and a ReLU
    bessel: str = "running"
    backend: str = "auto"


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
        runner = nn.parallel.DistributedDataParallel(convert(model, statistics_group_size=0))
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
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world, rank)
    results = {name: step(case, [rank]) for name, case in CASES.items()}
    results |= {"training": train(rank, world), "collectives": collectives_of_one_step()}
    with pytest.raises(ValueError, match=f"3 does not divide the {world} ranks"):
        BatchNorm2d(3, statistics_group_size=3)(torch.randn(2, 3, 2, 2))
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module", params=[2, 4])
def seen(request, tmp_path_factory):
    world, folder = request.param, tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (world, folder), nprocs=world)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(world)]


@pytest.mark.parametrize("name", CASES)
def test_each_group_matches_one_process_in_float64(seen, name):
    size = CASES[name].group_size or len(seen)
    close = {"atol": 1e-5, "rtol": 1e-5, "check_dtype": False}
    for first in range(0, len(seen), size):
        members = range(first, first + size)
        expected, results = step(CASES[name], members, torch.float64), [seen[rank][name] for rank in members]
        assert_close(torch.cat([each["samples"] for each in results], dim=1), expected["samples"], **close)
        assert_close(sum(each["parameters"] for each in results), expected["parameters"], **close)
        assert_close(results[0]["state"], expected["state"], **close)
        for each in results:
            assert_identical(each["state"], results[0]["state"])


def test_data_parallel_training_matches_pytorch_on_the_whole_batch(seen):
    expected = train()
    assert_close(sum(each["training"]["losses"] for each in seen) / len(seen), expected["losses"])
    assert_close(seen[-1]["training"]["state"], expected["state"])


def test_one_collective_each_way_and_none_in_eval(seen):
    assert seen[0]["collectives"] == [[1, 0], [1, 1], [1, 1]]


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "torchrun_batch_norm.py"
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, *launcher, *loopback, example],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) > 0.9
