"""Packs the wheels that `gpu_check` needs on an offline Linux machine that has only PyTorch and NumPy.

python -m benchmarks.gpu_wheels --python 3.12
python -m benchmarks.gpu_wheels --python 3.12 --without numba llvmlite scipy
"""

import argparse
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDER = ROOT / "build" / "gpu-wheels"

# The tests run on the first two, and the third has the digits that the check trains on.
REQUIREMENTS = [*PYPROJECT["project"]["dependencies"], "pytest", "hypothesis", "scikit-learn"]
# PyTorch's own wheels need glibc 2.28. pip takes only the platforms that it is given.
PLATFORMS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]


def name_of(text: str) -> str:
    """The package that a requirement names, spelled as in the name of its wheel."""
    return re.sub(r"[-.]", "_", re.split(r"[^\w.-]", text)[0]).lower()


def unmet_requirements() -> list[str]:
    """Those that are not installed or, once all are, those that are too old."""
    installed = {name_of(each.name) for each in metadata.distributions()}
    if absent := [each for each in REQUIREMENTS if name_of(each) not in installed]:
        return absent
    from packaging.requirements import Requirement  # It comes with pytest.

    return [
        str(each)
        for each in map(Requirement, REQUIREMENTS)
        if not each.specifier.contains(metadata.version(each.name), prereleases=True)
    ]


def pack(python: str, cuda: int, machine: str, without: list[str]) -> None:
    for wheel in FOLDER.glob("*.whl"):
        wheel.unlink()
    options = [
        f"--dest={FOLDER}",
        f"--constraint={ROOT / 'constraints.txt'}",
        "--only-binary=:all:",
        "--quiet",
    ]
    target = [f"--python-version={python}", *(f"--platform={each}_{machine}" for each in PLATFORMS)]
    wanted = [each for each in REQUIREMENTS if name_of(each) != "torch"] + [f"cuda-bindings=={cuda}.*"]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *target, *wanted], check=True)
    for wheel in FOLDER.glob("*.whl"):
        if name_of(wheel.name.partition("-")[0]) in map(name_of, ["numpy", *without]):
            wheel.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", required=True, help="that machine's version, such as 3.12")
    parser.add_argument(
        "--cuda", type=int, default=13, help="the major version that its PyTorch is built for"
    )
    parser.add_argument("--machine", default="x86_64", help="its processor, as `uname -m` prints it")
    parser.add_argument("--without", nargs="*", default=[], help="more packages that it has already")
    pack(**vars(parser.parse_args()))

    sizes = {wheel.name.partition("-")[0]: wheel.stat().st_size / 1e6 for wheel in FOLDER.glob("*.whl")}
    largest = ", ".join(
        f"{name} {sizes[name]:.0f}" for name in sorted(sizes, key=sizes.get, reverse=True)[:8]
    )
    print(f"{len(sizes)} wheels, {sum(sizes.values()):.0f} MB, in {FOLDER}. The largest, in MB: {largest}.")


if __name__ == "__main__":
    main()
