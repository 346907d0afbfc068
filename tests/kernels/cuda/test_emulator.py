"""The emulator can fail: each test plants one bug in the real kernels or their arguments."""

import shutil

import pytest
import torch

from normlab_kernels.cuda import catalog
from normlab_kernels.cuda.launch import SOURCE_FOLDER, Grid
from tests.kernels.cuda.emulator import Emulator, KernelFault
from tests.kernels.cuda.operations import Inputs, assert_matches_reference, batch_norm
from tests.kernels.cuda.plans import emulated

REDUCTION_BARRIER = "    __syncthreads();\n\n    ROLLED"
SHARING_BARRIER = "    __syncthreads();\n    return"


def mutated(folder, file, right, wrong):
    shutil.copytree(SOURCE_FOLDER, folder, dirs_exist_ok=True)
    source = (folder / file).read_text()
    assert source.count(right) == 1
    (folder / file).write_text(source.replace(right, wrong))
    return emulated("h100", Emulator(source_folder=folder))


def check(backend):
    assert_matches_reference(batch_norm, backend, Inputs.random((6, 3, 14, 14)))


def test_the_source_passes_without_a_bug():
    check(emulated())


@pytest.mark.parametrize(
    ("file", "right", "wrong", "complaint"),
    [
        pytest.param("tile.cuh", REDUCTION_BARRIER, "ROLLED", "race", id="no barrier before merging warps"),
        pytest.param("tile.cuh", SHARING_BARRIER, "return", "race", id="no barrier before sharing"),
        pytest.param(
            "tile.cuh",
            SHARING_BARRIER,
            "    if (thread_in_block() < 32) __syncthreads();\n" + SHARING_BARRIER,
            "divergent barrier",
            id="a barrier for one warp",
        ),
        pytest.param(
            "tile.cuh",
            "    const int nearest =",
            "    if (member() % 2) return;\n    const int nearest =",
            "divergent warp",
            id="threads leave before a shuffle",
        ),
        pytest.param(
            "tile.cuh",
            "first_slice() + i < slices_",
            "first_slice() + i <= slices_",
            "out of bounds|race",
            id="one slice too many",
        ),
        pytest.param(
            "tile.cuh",
            "(packs - 1 - first_pack_)",
            "(packs - first_pack_)",
            "out of bounds|race",
            id="one pack too many",
        ),
        pytest.param(
            "tile.cuh",
            "(packs - 1 - first_pack_)",
            "(packs - 2 - first_pack_)",
            "never written",
            id="one pack too few",
        ),
        pytest.param(
            "tile.cuh", "+ thread_in_block(),", "+ threadIdx.x / 2,", "race", id="threads share a slot"
        ),
        pytest.param(
            "pack.cuh",
            "load(values + offset)",
            "load(values + offset / 2)",
            "misaligned",
            id="a misaligned load",
        ),
        pytest.param(
            "channel.cuh", "if (channel == 0) ++", "++", "race", id="every channel counts the batch"
        ),
    ],
)
def test_a_bug_in_the_source_is_caught(tmp_path, file, right, wrong, complaint):
    with pytest.raises(KernelFault, match=complaint):
        check(mutated(tmp_path, file, right, wrong))


def test_wrong_arithmetic_is_caught(tmp_path):
    with pytest.raises(AssertionError, match="batch_norm, y"):
        check(mutated(tmp_path, "channel.cuh", "(count - correction) + eps", "(count - 1) + eps"))


def measure(x=None, channels=2, partials=None, grid=None):
    x = torch.ones(2, 64) if x is None else x
    partials = torch.empty(2, 4) if partials is None else partials
    kernel = catalog.instantiation("measure", torch.float32, 4, interleaved=False)
    Emulator()(kernel, grid or Grid((2, 1), (32, 1), 48), 1, 1, channels, 64, x, partials, None)
    return partials


def test_right_arguments_pass():
    assert measure().tolist() == [[64, 1, 0, 0]] * 2


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        ({"channels": 2.0}, "argument 2 is float, not long long"),
        ({"channels": True}, "argument 2 is bool, not long long"),
        ({"x": torch.ones(2, 64, dtype=torch.float16)}, r"argument 4 is torch.float16, not const float\*"),
        ({"x": 1024}, r"argument 4 is int, not const float\*"),
        ({"x": torch.ones(2, 128)[:, ::2]}, "gaps"),
        ({"x": torch.ones(127)}, "out of bounds: a read of 16 bytes"),
        ({"x": torch.ones(129)[1:]}, "misaligned"),
        ({"partials": torch.empty(1, 4)}, "out of bounds: a write"),
        ({"partials": torch.empty(3, 4)}, "byte 32 of argument 5 was never written"),
        ({"grid": Grid((2, 1), (32, 1), 0)}, "out of bounds"),
        ({"grid": Grid((2, 1), (32, 1), 256 * 1024)}, "cannot launch"),
        ({"grid": Grid((2, 65536), (32, 1), 48)}, "cannot launch"),
        ({"grid": Grid((2, 1), (2048, 1), 48)}, "cannot launch"),
    ],
)
def test_a_wrong_argument_is_caught(mistake, complaint):
    with pytest.raises(KernelFault, match=complaint):
        measure(**mistake)
