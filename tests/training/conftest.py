from functools import partial

import numpy as np
import pytest

from normlab.datasets.digits import prepare_digits
from tests.datasets.prepared import from_content
from tests.training.process import TrainingProcess
from tests.training.runs import make_command


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    prepare_digits(folder)
    return folder


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """Numbers on very different scales and a category, all with gaps. Each of them decides some labels."""
    random = np.random.default_rng(0)
    lines = ["größe,colour,mass,label"]
    for _ in range(400):
        size, colour, mass = random.normal(), random.choice(["red", "green", "blue"]), random.normal()
        cells = [f"{size / 1000:.6f}", colour, f"{5e4 + 1e4 * mass:.1f}"]
        label = "yes" if size + mass + 2 * (colour == "red") > 0.5 else "no"
        lines.append(",".join([*("" if random.random() < 0.03 else cell for cell in cells), label]))
    folder = tmp_path_factory.mktemp("table")
    from_content(folder, "\n".join(lines), label="label")
    return folder


@pytest.fixture(scope="session")
def command(digits, tmp_path_factory):
    """Makes the command for a small convnet on digits, from a patch to its spec."""
    return partial(make_command, digits, tmp_path_factory.mktemp("work"))


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    with TrainingProcess(tmp_path_factory.mktemp("process")) as started:
        yield started
