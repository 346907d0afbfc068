"""The real launcher and the real cuda-core, over a stub of the driver that reports what reaches it."""

import contextlib
import json
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cuda.pathfinder import find_nvidia_header_directory

from normlab_kernels.cuda import catalog
from normlab_kernels.cuda.launch import Grid

GRID = Grid((2**31 - 1, 7), (8, 64), 200_000)
SIDE_STREAM = 0xABC000
LEGACY_STREAM = 1


def launch_a_few():
    """Runs in a process of its own, where the stub is the driver."""
    from normlab_kernels.cuda.driver import DriverLauncher

    # All that the launcher asks of torch, whose CPU build has neither.
    torch.cuda.device = lambda index: contextlib.nullcontext()
    torch._C._cuda_getCurrentRawStream = {0: 0, 1: SIDE_STREAM}.get

    tensor = torch.zeros(4)
    kernel = catalog.PER_CHANNEL["track_statistics"]
    arguments = (2**40, -1, 0, 0.5, tensor, tensor[1:], None, None, None, 1e-5, 0.1, 1)
    first, second = DriverLauncher(0), DriverLauncher(1)
    first(kernel, GRID, *arguments)
    with ThreadPoolExecutor() as thread_without_a_context:
        thread_without_a_context.submit(first, kernel, GRID, *arguments).result()
    second(kernel, GRID, *arguments)
    with pytest.raises(Exception, match="REFUSED"):
        first(kernel, Grid((1, 1), (64, 64)), *arguments)
    print(json.dumps({"cards": [first.card, second.card], "address": tensor.data_ptr()}), file=sys.stderr)


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    build = ["g++", "-shared", "-fPIC", f"-I{find_nvidia_header_directory('cudart')}"]
    subprocess.run(
        [*build, Path(__file__).with_name("driver_stub.cpp"), "-o", folder / "libcuda.so.1"], check=True
    )
    result = subprocess.run(
        [sys.executable, "-c", f"from {__name__} import launch_a_few; launch_a_few()"],
        env=os.environ | {"LD_LIBRARY_PATH": str(folder), "XDG_CACHE_HOME": str(folder)},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    calls = [json.loads(line) for line in result.stdout.splitlines()]
    return json.loads(result.stderr.splitlines()[-1]) | {
        "limits": [call for call in calls if "shared_limit" in call],
        "launches": [call for call in calls if "grid" in call],
    }


def test_it_reads_each_card(observed):
    assert observed["cards"] == [["Card 0", 132, 227 * 1024], ["Card 1", 108, 163 * 1024]]


def test_it_raises_the_shared_memory_limit_once_for_each_card(observed):
    assert [(call["device"], call["shared_limit"]) for call in observed["limits"]] == [
        (0, 227 * 1024),
        (1, 163 * 1024),
    ]


def test_it_launches_in_the_cards_context_on_torchs_stream(observed):
    places = [(launch["device"], launch["stream"]) for launch in observed["launches"]]
    assert places == [(0, LEGACY_STREAM), (0, LEGACY_STREAM), (1, SIDE_STREAM)]


def test_the_kernel_its_grid_and_its_arguments_arrive_unchanged(observed):
    half, eps, momentum = struct.unpack("3q", struct.pack("3d", 0.5, 1e-5, 0.1))
    address = observed["address"]
    launch = observed["launches"][0]
    assert "track_statistics" in launch["kernel"]
    assert launch["grid"] == [[2**31 - 1, 7], [8, 64], 200_000]
    assert launch["words"] == [2**40, -1, 0, half, address, address + 4, 0, 0, 0, eps, momentum, 1]
