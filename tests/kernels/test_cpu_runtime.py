"""Numba's threads and cache, each in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import normlab_kernels

PRELUDE = """
import os, threading, torch, normlab_kernels
x = torch.randn(64, 4096)
expected = torch.nn.functional.normalize(x)
def check():
    assert torch.allclose(normlab_kernels.L2Norm()(x), expected)
"""

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + script],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@on_linux
def test_the_kernels_share_pytorchs_threads_and_survive_a_fork():
    script = """
import numba
torch.set_num_threads(2)
x.square().sum()
normlab_kernels.L2Norm()(x[:1])
idle = len(os.listdir("/proc/self/task"))
check()
print(normlab_kernels.threading_layer(), torch.get_num_threads(), numba.get_num_threads())
print(len(os.listdir("/proc/self/task")) - idle, flush=True)
if os.fork() == 0:
    torch.set_num_threads(1)  # as a DataLoader's worker does
    check()
    os._exit(0)
print(os.wait()[1])
"""
    assert run(script, NUMBA_NUM_THREADS=5) == ["omp", "2", "2", "0", "0"]


def test_the_workqueue_layer_takes_calls_from_several_threads():
    script = """
from concurrent.futures import ThreadPoolExecutor
torch.set_num_threads(2)
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda _: check(), range(40)))
print(normlab_kernels.threading_layer())
"""
    assert run(script, NUMBA_THREADING_LAYER="workqueue") == ["workqueue"]


@pytest.mark.slow
def test_the_cache_is_reused_until_any_source_changes(tmp_path):
    shutil.copytree(Path(normlab_kernels.__file__).parent, tmp_path / "normlab_kernels")
    script = """
from unittest.mock import patch
from normlab_kernels.cpu import variants
with patch.object(variants, "compiled", wraps=variants.compiled) as asked:
    check()
print(*{variants.compiled(*call.args).cache_hits for call in asked.call_args_list})
"""
    environment = {"PYTHONPATH": tmp_path, "NUMBA_CACHE_DIR": tmp_path / "cache"}
    assert [run(script, **environment) for _ in range(2)] == [["0"], ["1"]]
    with (tmp_path / "normlab_kernels/cpu/memory.py").open("a") as source:
        source.write("# An edit to a file that only holds pieces of the pass.\n")
    assert run(script, **environment) == ["0"]
    assert not list((tmp_path / "normlab_kernels").rglob("*.nbi"))


@pytest.mark.slow
def test_it_runs_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert run("check(); print('right')", NUMBA_CACHE_DIR=tmp_path / "file" / "cache") == ["right"]


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+fma,+f16c"), ("x86-64", "+sse2")])
def test_the_vectors_split_into_narrower_registers(name, features, tmp_path):
    script = """
for dtype in (torch.float32, torch.bfloat16, torch.float16):
    rows = x[:, :37].to(dtype)
    layer = normlab_kernels.L2Norm()
    torch.testing.assert_close(layer(rows), layer(rows.double()).to(dtype))
every_half = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).view(1, 1, -1)
layer = normlab_kernels.BatchNorm1d(1, eps=0).eval()
layer.weight.data.fill_(1.5)
expected = (every_half.float() * 1.5).half()
torch.testing.assert_close(layer(every_half), expected, rtol=0, atol=0, equal_nan=True)
print("right")
"""
    assert run(script, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features, NUMBA_CACHE_DIR=tmp_path) == [
        "right"
    ]
