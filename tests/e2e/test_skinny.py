"""The light install, in an environment that has its dependencies and nothing else."""

import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.waiting import PATIENCE_SECONDS

ROOT = Path(__file__).parents[2]

SCRIPT = """
import importlib.util, sys, torch, normlab, normlab_kernels

assert not any(map(importlib.util.find_spec, ["celery", "fastapi", "sqlalchemy", "duckdb"]))
torch.manual_seed(0)
x = torch.randn(256, 4) * 5 + 20
batches = list(zip(x.split(32), (x[:, 0] > 20).long().split(32)))
model = torch.nn.Sequential(torch.nn.BatchNorm1d(4, momentum=0.001), torch.nn.Linear(4, 2))
model = normlab_kernels.convert(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
with normlab.track(model, name="light", url=sys.argv[1]) as run:
    for step, (inputs, labels) in enumerate(batches * 4, 1):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(inputs), labels)).backward()
        optimizer.step()
        run.log({"train/loss": loss}, step=step)
    print(run.diagnose(batches, batches).findings[0].code)
    run.save()
print(normlab.Client(sys.argv[1]).run(run.id).status)
"""


def dependencies_of(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"]


def installed_for(requirements):
    """The distributions that pip would install for them."""
    waiting, seen = [(Requirement(each), "") for each in requirements], {}
    while waiting:
        requirement, parent_extra = waiting.pop()
        if requirement.marker is None or requirement.marker.evaluate({"extra": parent_extra}):
            distribution = metadata.distribution(requirement.name)
            for extra in {"", *requirement.extras}:
                if (distribution.name, extra) not in seen:
                    seen[distribution.name, extra] = distribution
                    waiting += [(Requirement(each), extra) for each in distribution.requires or []]
    return seen.values()


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """It links to the packages that are installed here, which saves downloading PyTorch."""
    folder = tmp_path_factory.mktemp("skinny")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for distribution in installed_for(dependencies_of(ROOT / "skinny")):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT / "skinny", check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(site)

    def run(*arguments):
        command = [folder / "bin/python", "-I", *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE_SECONDS)

    return run


def test_it_asks_for_the_versions_that_the_service_does():
    assert set(dependencies_of(ROOT / "skinny")) < set(dependencies_of(ROOT))


@pytest.mark.slow  # At a new path, the CPU kernels compile anew.
def test_it_converts_tracks_diagnoses_and_reads_runs(python, service):
    ran = python("-c", SCRIPT, service.url)

    assert ran.stdout.split()[-2:] == ["stale_statistics", "succeeded"], ran.stderr


def test_its_commands_use_a_service_and_cannot_start_one(python, service):
    main = ["-c", "from normlab.cli import main; main()"]

    assert "digits" in python(*main, "datasets", "list", "--url", service.url).stdout
    assert python(*main, "serve").stderr.startswith("Error: normlab-skinny has no service.")
