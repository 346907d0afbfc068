"""All that needs a GPU, within ten minutes: the self-check, the tests marked `gpu`, a run, and the benchmark.

    python -m benchmarks.gpu_check
    python -m benchmarks.gpu_check --rehearse    # the same steps without a GPU

It runs from a bare checkout, with no network. It needs torch, numpy, numba, cuda-core, pytest and hypothesis.
The run goes through a real `normlab serve`, and is left out without normlab's dependencies and psutil.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
KERNELS = ROOT / "kernels"
TESTS = ROOT / "tests" / "kernels"

TOTAL_SECONDS = 570
TEST_SECONDS = 4 * 60
SERVICE_SECONDS = 2 * 60
# The benchmark starts no case this close to the end: torch.compile may need as long for one.
LAST_CASE_SECONDS = 60


def prepare(rehearse: bool) -> bool:
    """Run the self-check, and fill the disk cache on all cores so that no test waits for NVRTC."""
    sys.path.insert(0, str(KERNELS))
    from normlab_kernels.cuda import catalog, self_check

    check = self_check("cuda")
    print(
        f"Self-check on {check.device} {'passed' if check.passed else 'FAILED'}: {check.detail}", flush=True
    )

    from normlab_kernels.cuda.compiler import cached_kernel

    major, minor = (9, 0) if rehearse else torch.cuda.get_device_capability()
    kernels = itertools.islice(catalog.all_kernels(), 2 if rehearse else None)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        binaries = list(pool.map(cached_kernel, kernels, itertools.repeat(f"sm_{major}{minor}")))
    print(f"Compiled {len(binaries)} kernels for sm_{major}{minor}", flush=True)
    return check.passed or rehearse


def run_module(*arguments: str, seconds: float, folders: Sequence[Path] = (KERNELS,)) -> bool:
    """In a process of its own, since a kernel's fault spoils its process's CUDA context for good."""
    try:
        result = subprocess.run(
            [sys.executable, "-m", *arguments], cwd=ROOT, env=_environment(folders), timeout=seconds
        )
    except subprocess.TimeoutExpired:
        print(f"\n{arguments[0]} was stopped after {seconds:.0f} s", flush=True)
        return False
    return result.returncode == 0


def _environment(folders: Sequence[Path]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}


def train_through_service(rehearse: bool) -> bool | None:
    """None where the service cannot be imported. It runs from the checkout, installed or not."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    with tempfile.TemporaryDirectory() as scratch:
        # A run records normlab's version, which it reads from the metadata of an installation.
        metadata = Path(scratch, "normlab.dist-info", "METADATA")
        metadata.parent.mkdir()
        metadata.write_text(f"Name: normlab\nVersion: {project['project']['version']}\n")
        folders = [Path(scratch), *((ROOT / package).parent for package in packages)]
        imports = [
            sys.executable,
            "-c",
            "import normlab.web.serve, normlab_workers.supervisor, psutil, sklearn",
        ]
        imported = subprocess.run(imports, env=_environment(folders), capture_output=True, text=True)
        if imported.returncode:
            print(f"\nNo run through the service: {imported.stderr.splitlines()[-1]}\n", flush=True)
            return None
        arguments = ("benchmarks.gpu_training", f"--seconds={SERVICE_SECONDS}", *["--rehearse"] * rehearse)
        return run_module(*arguments, seconds=SERVICE_SECONDS + LAST_CASE_SECONDS, folders=folders)


def main() -> None:
    deadline = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true", help="run without a GPU")
    rehearse = parser.parse_args().rehearse
    if not (rehearse or torch.cuda.is_available()):
        parser.error("torch sees no CUDA device; --rehearse runs without one")

    passed: dict[str, bool | None] = {"self-check": prepare(rehearse)}
    # The cut keeps out the service's fixtures, and with them its dependencies.
    tests = (
        "pytest",
        str(TESTS / "cuda"),
        f"--confcutdir={TESTS}",
        "-m",
        "gpu",
        "-q",
        "--tb=short",
        "--maxfail=20",
    )
    passed["tests"] = run_module(*tests, seconds=min(TEST_SECONDS, deadline - time.monotonic()))
    passed["training"] = train_through_service(rehearse)
    left = deadline - time.monotonic()
    benchmark = (
        "benchmarks.cuda_kernels",
        f"--seconds={left - LAST_CASE_SECONDS}",
        *["--rehearse"] * rehearse,
    )
    passed["benchmark"] = run_module(*benchmark, seconds=left)

    if failed := [name for name, ok in passed.items() if ok is False]:
        sys.exit(f"\nFailed: {', '.join(failed)}")
    ran = ", ".join(name for name, ok in passed.items() if ok)
    print("\nThe rehearsal is complete. Nothing ran on a GPU." if rehearse else f"\nPassed: {ran}")


if __name__ == "__main__":
    main()
