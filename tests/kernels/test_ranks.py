"""Statistics across two and four real processes, against one process that holds the same samples."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.kernels.contract.harness import assert_identical
from tests.kernels.worlds import CASES, WORLDS, step, train

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, "-m", "tests.kernels.worlds", folder], cwd=ROOT, check=True, timeout=900)
    return folder


@pytest.fixture(scope="module", params=WORLDS)
def seen(request, folder):
    world = request.param
    return [torch.load(folder / f"{world}-{rank}.pt", weights_only=True) for rank in range(world)]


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
    example = ROOT / "examples" / "torchrun_batch_norm.py"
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
