"""The kernels go through the same NVRTC path that a GPU would use."""

import io
import pickle
import re
import shutil
from pathlib import Path

import cuda.core
import pytest
import torch
from cuda.core.utils import FileStreamProgramCache
from cuda.pathfinder import find_nvidia_header_directory

from normlab_kernels.cuda import catalog, compiler
from normlab_kernels.cuda.compiler import cached_kernel, compile_kernel
from normlab_kernels.cuda.launch import SOURCE_FOLDER
from tests.kernels.cuda.emulator.build import CACHE

ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_100"]
MEASURE = catalog.instantiation("measure", torch.float32, 4, interleaved=False)
ELF = b"\x7fELF"


def compiled_with_report(kernel, architecture):
    """NVRTC is slow, so its answer is kept until the source, the compiler or its options change."""
    inputs = (
        compiler._toolchain_and_source(),
        Path(compiler.__file__).read_text(),
        find_nvidia_header_directory("cudart"),
        cuda.core.__version__,
    )
    key = repr((*inputs, kernel, architecture))
    with FileStreamProgramCache(CACHE / "nvrtc") as cache:
        if (entry := cache.get(key)) is None:
            report = io.StringIO()
            binary = compile_kernel(kernel, architecture, report)
            entry = cache[key] = pickle.dumps((*binary, report.getvalue()))
    return pickle.loads(entry)


def assert_compiles(kernel, architecture):
    symbol, cubin, report = compiled_with_report(kernel, architecture)
    assert cubin.startswith(ELF)
    assert symbol in cubin
    assert "warning" not in report
    if architecture == "sm_90":
        local_memory = re.findall(r"(\d+) bytes (?:stack frame|spill)", report)
        assert set(local_memory) == {"0"}, f"{kernel.expression} spills: {report}"


def test_the_catalog_lists_every_kernel_in_the_source():
    defined = {
        (path.name, name)
        for path in SOURCE_FOLDER.iterdir()
        for name in re.findall(r"^KERNEL (\w+)", path.read_text(), re.MULTILINE)
    }
    assert defined == {(kernel.file, kernel.name) for kernel in catalog.all_kernels()}


@pytest.mark.parametrize(
    "name", [*catalog.TILED, *catalog.NORMED, "merge_sums", "track_statistics", "import_sums"]
)
def test_the_instantiation_that_needs_most_registers_does_not_spill(name):
    norm = "EuclideanNorm" if name in catalog.NORMED else None
    interleaved = catalog.ONLY_LAYOUT.get(name, True)
    kernel = catalog.PER_CHANNEL.get(name) or catalog.instantiation(
        name, torch.bfloat16, 8, interleaved, norm
    )
    assert_compiles(kernel, "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", sorted({kernel.name for kernel in catalog.all_kernels()}))
def test_every_instantiation_compiles(name, architecture):
    """The source never asks for the architecture, so elsewhere than on sm_90 one of each dtype is enough."""
    kernels = [kernel for kernel in catalog.all_kernels() if kernel.name == name]
    if architecture != "sm_90":
        kernels = {kernel.expression.partition(",")[0]: kernel for kernel in reversed(kernels)}.values()
    for kernel in kernels:
        assert_compiles(kernel, architecture)


class TestDiskCache:
    @pytest.fixture(autouse=True)
    def compiled(self, monkeypatch, tmp_path):
        """The architectures that NVRTC was run for, with an empty cache and a copy of the source."""
        architectures = []

        def counting(kernel, architecture):
            architectures.append(architecture)
            return compile_kernel(kernel, architecture)

        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(compiler, "SOURCE_FOLDER", shutil.copytree(SOURCE_FOLDER, tmp_path / "source"))
        monkeypatch.setattr(compiler, "compile_kernel", counting)
        yield architectures
        compiler._toolchain_and_source.cache_clear()

    def test_each_architecture_is_compiled_once(self, compiled):
        binaries = [cached_kernel(MEASURE, architecture) for architecture in ("sm_75", "sm_100", "sm_75")]
        assert compiled == ["sm_75", "sm_100"]
        assert binaries[0] == binaries[2] != binaries[1]
        assert binaries[2].cubin.startswith(ELF)
        assert b"measure" in binaries[2].symbol

    def test_an_edited_header_is_compiled_anew(self, compiled):
        before = cached_kernel(MEASURE, "sm_80")
        header = compiler.SOURCE_FOLDER / "moments.cuh"
        header.write_text(header.read_text().replace("++count", "count += 2"))
        compiler._toolchain_and_source.cache_clear()
        assert cached_kernel(MEASURE, "sm_80").cubin != before.cubin

    def test_a_cache_that_cannot_be_written_costs_only_time(self, tmp_path, caplog):
        (tmp_path / "cache").write_text("a file where the folder should be")
        assert cached_kernel(MEASURE, "sm_80").cubin.startswith(ELF)
        assert "without the disk cache" in caplog.text
