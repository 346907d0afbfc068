"""What a newcomer meets first: the README's example, and the wheel."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.programs import find_program
from tests.support.waiting import PATIENCE_SECONDS

ROOT = Path(__file__).parents[2]
SOURCE_FOLDERS = ["app", "workers", "kernels", "migrations", "frontend"]


def readme_example(containing):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    return block


def test_the_readmes_curl_example_trains_a_model_that_its_python_example_runs(service, tmp_path):
    find_program("curl", package="curl")
    script = readme_example("curl").replace("http://127.0.0.1:8000", service.url)

    printed = subprocess.check_output(
        ["bash", "-ec", script],
        cwd=tmp_path,
        text=True,
        timeout=PATIENCE_SECONDS,
    )

    assert '"succeeded"' in printed
    assert '"health":"healthy"' in printed
    program = readme_example("torch.export") + "print(*logits.shape)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"1 10\n"


def test_the_wheel_holds_every_file_of_the_five_packages(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")

    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {
        str(path.relative_to(ROOT / folder))
        for folder in SOURCE_FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
