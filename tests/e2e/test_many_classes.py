"""A label with thousands of classes, in processes that have no room for their square."""

import resource
from contextlib import contextmanager

import numpy as np
import pytest

from tests.support.specs import tiny_spec

pytestmark = pytest.mark.slow

# One matrix of counts would take 3.2 GB, and the logits of a split 720 MB.
CLASSES, ROWS = 20_000, 60_000
SPARE_BYTES = 400 * 2**20


@contextmanager
def capped(processes):
    before = {process: process.rlimit(resource.RLIMIT_DATA) for process in processes}
    for process, (_, hard) in before.items():
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES, hard))
    yield
    for process, limits in before.items():
        process.rlimit(resource.RLIMIT_DATA, limits)


def test_twenty_thousand_classes_train_and_show_in_little_memory(service):
    table = "x,label\n" + "".join(f"{row % 97},c{row % CLASSES}\n" for row in range(ROWS))
    upload = service.api.post(
        "/datasets", data={"name": "ids", "label": "label"}, files={"file": table.encode()}
    )
    test_rows = upload.raise_for_status().json()["splits"]["test"]
    service.train(tiny_spec())  # It loads the libraries that a run needs.

    with capped(service.family()):
        run = service.train(tiny_spec(dataset="ids", training={"metric": "f1"}))
        assert "the 20 most confused of 20,000" in service.api.get(f"{service.url}/runs/{run['id']}").text
        sparse = service.get(f"/runs/{run['id']}/confusion-matrix/sparse")
        whole = service.get(f"/runs/{run['id']}/confusion-matrix")

    assert whole == sparse | {"counts": None}
    assert np.array(sparse["cells"])[:, 2].sum() == test_rows
    assert run["results"]["scores"]["test"].keys() == {"loss", "accuracy", "balanced_accuracy", "f1"}
    refusal = service.api.post("/experiments", json=tiny_spec(dataset="ids", training={"metric": "auc"}))
    assert "up to 1,000 classes" in refusal.json()["detail"]
