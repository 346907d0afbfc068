"""All that needs a GPU, within ten minutes: the self-check, the tests marked `gpu`, a run, and the benchmark.

    python -m benchmarks.gpu_check
    python -m benchmarks.gpu_check --wheels build/gpu-wheels    # offline, after `make gpu-wheels`
    python -m benchmarks.gpu_check --rehearse                   # the same steps without a GPU

It runs from a bare checkout, and changes nothing that is installed. Each step has a process of its own, since
a kernel that faults leaves CUDA unusable in its process. A step passes only if all of it ran.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_wheels import PYPROJECT, ROOT, unmet_requirements

TOTAL_SECONDS = 570
# The most that each step may take. The benchmark gets what is left.
STEPS = {"packages": 60, "self-check": 240, "tests": 240, "training": 180, "benchmark": TOTAL_SECONDS}
# A step winds up this long before its limit: torch.compile may need as long for one case.
LAST_CASE_SECONDS = 60


def check_packages() -> None:
    if unmet := unmet_requirements():
        sys.exit(f"Missing or too old: {', '.join(unmet)}\n`make gpu-wheels` packs them for --wheels.")
    print("All are installed.")


def check_kernels(rehearse: bool) -> None:
    """Fill the disk cache on all cores, so that no later step waits for NVRTC, and run the self-check."""
    import torch

    from normlab_kernels.cuda import catalog, self_check
    from normlab_kernels.cuda.compiler import cached_kernel

    major, minor = (9, 0) if rehearse else torch.cuda.get_device_capability()
    kernels = itertools.islice(catalog.all_kernels(), 2 if rehearse else None)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        binaries = list(pool.map(cached_kernel, kernels, itertools.repeat(f"sm_{major}{minor}")))
    print(f"Compiled {len(binaries)} kernels for sm_{major}{minor}")

    check = self_check("cuda")
    print(f"Self-check on {check.device} {'passed' if check.passed else 'FAILED'}: {check.detail}")
    sys.exit(not (check.passed or rehearse))


def arguments_of(step: str, seconds: float, rehearse: bool) -> list[str]:
    """Python's, for one step."""
    timed = [f"--seconds={seconds - LAST_CASE_SECONDS}", *["--rehearse"] * rehearse]
    # The cut keeps out the service's fixtures, so that a fault in the service cannot stop the kernels' tests.
    tests = [
        "tests/kernels/cuda",
        "--confcutdir=tests/kernels",
        "-m",
        "gpu",
        "-q",
        "--tb=short",
        "--maxfail=20",
    ]
    return {
        "packages": ["-c", "from benchmarks.gpu_check import *; check_packages()"],
        "self-check": ["-c", f"from benchmarks.gpu_check import *; check_kernels({rehearse})"],
        "tests": ["-m", "pytest", *tests],
        "training": ["-m", "benchmarks.gpu_training", *timed],
        "benchmark": ["-m", "benchmarks.cuda_kernels", *timed],
    }[step]


def run_python(arguments: Sequence[str], seconds: float, site: Path) -> bool:
    """With the checkout's packages and those in `site` ahead of the installed ones."""
    packages = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    folders = [site, *((ROOT / package).parent for package in packages), os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(map(str, filter(None, folders)))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    try:
        return not subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, timeout=seconds
        ).returncode
    except subprocess.TimeoutExpired:
        print(f"\nIt was stopped after {seconds:.0f} s.", flush=True)
        return False


def install(wheels: Sequence[Path], site: Path) -> None:
    if wheels:
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", f"--target={site}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels], check=True)


def main() -> None:
    deadline = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to install for this check alone")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS, help="run only these steps")
    parser.add_argument("--rehearse", action="store_true", help="run without a GPU")
    options = parser.parse_args()
    wheels = sorted(options.wheels.glob("*.whl")) if options.wheels else []
    if options.wheels and not wheels:
        parser.error(f"there is no wheel in {options.wheels}; `make gpu-wheels` packs them")
    import torch

    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no CUDA device; --rehearse runs without one")

    outcomes = dict.fromkeys(STEPS, "not run")
    with tempfile.TemporaryDirectory() as scratch:
        install(wheels, Path(scratch))
        for step in (step for step in STEPS if step in options.only):
            print(f"\n== {step}", flush=True)
            seconds = max(0, min(STEPS[step], deadline - time.monotonic()))
            ran = run_python(arguments_of(step, seconds, options.rehearse), seconds, Path(scratch))
            outcomes[step] = "FAILED" if not ran else "rehearsed" if options.rehearse else "passed"

    print("", *(f"{step}: {outcome}" for step, outcome in outcomes.items()), sep="\n")
    if options.rehearse:
        print("Nothing ran on a GPU.")
    sys.exit("FAILED" in outcomes.values())


if __name__ == "__main__":
    main()
