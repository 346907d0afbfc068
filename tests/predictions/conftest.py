"""Three trained runs on the shared service, each with the very file that was its test split."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import normlab
from normlab.schema.answers import Run
from tests.support.specs import MLP
from tests.support.stores import store
from tests.support.tables import loan_table

__all__ = ["store"]


@dataclass(frozen=True)
class Trained:
    run: Run
    test_file: Path
    folder: Path
    """Its best checkpoint, downloaded."""


@pytest.fixture(scope="package")
def client(service):
    with normlab.Client(service.url) as connected:
        yield connected


def train(client, upload, test_file, name, training, **options):
    client.add_dataset(upload, name, **options)
    spec = {"dataset": name, "network": {"layers": MLP}, "training": {"steps": 150, **training}}
    (run,) = client.wait(client.submit(spec).id).runs
    assert run.status == "succeeded", run.error
    client.download(run.id, folder := upload.parent / "checkpoint")
    return Trained(run, test_file, folder)


def train_on_table(client, folder, label, **training):
    (folder / "test.csv").write_text(loan_table(200, 1, label), encoding="utf-8")
    with zipfile.ZipFile(folder / "loans.zip", "w") as archive:
        archive.writestr("train.csv", loan_table(800, 0, label))
        archive.write(folder / "test.csv", "test.csv")
    upload, test_file = folder / "loans.zip", folder / "test.csv"
    return train(client, upload, test_file, f"loans-{label}", training, label=label, ignore=["id"])


@pytest.fixture(scope="package")
def defaults(client, tmp_path_factory):
    return train_on_table(client, tmp_path_factory.mktemp("defaults"), "default", metric="average_precision")


@pytest.fixture(scope="package")
def losses(client, tmp_path_factory):
    return train_on_table(client, tmp_path_factory.mktemp("losses"), "loss")


@pytest.fixture(scope="package")
def pictures(client, tmp_path_factory):
    """Files of 16×16 pixels, for a model of 8×8."""
    root, digits = tmp_path_factory.mktemp("pictures") / "images", load_digits(n_class=3)
    for number, (pixels, label) in enumerate(zip(digits.images[:240], digits.target, strict=False)):
        folder = root / ("test" if number >= 200 else "train") / ["zero", "one", "two"][label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype(np.uint8)).resize((16, 16)).save(folder / f"{number}.png")
    return train(client, root, root / "test", "pictured-digits", {}, image_size=8)


@pytest.fixture(params=["defaults", "losses", "pictures"])
def trained(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["loaded", "service"])
def predict(request, client):
    """`predict(trained, data)`, without a service and with one: the two must behave alike."""
    if request.param == "loaded":
        return lambda trained, data, **options: normlab.load(trained.folder).predict(data, **options)
    return lambda trained, data, **options: client.predict(trained.run.id, data, ref="best", **options)
