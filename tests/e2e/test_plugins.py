"""A norm, a network family and a task are each registered once, and the whole service then knows them."""

import csv
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from normlab.spec.norms import NORMS, GroupNorm
from tests.support.live import LiveService
from tests.support.waiting import eventually

NETWORK = {"preset": "gated", "norm": {"type": "local_response_norm", "size": 5}}


@pytest.fixture
def extended(tmp_path, monkeypatch):
    """A service whose processes find the plugin as they would after `pip install`."""
    (installed := tmp_path / "site" / "toy-1.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[normlab.plugins]\ntoy = toy_plugin\n")
    shutil.copy(Path(__file__).with_name("toy_plugin.py"), installed.parent)
    monkeypatch.setenv("PYTHONPATH", str(installed.parent), prepend=os.pathsep)
    with LiveService(tmp_path) as service:
        yield service


def test_toys_from_outside_are_checked_trained_shown_exported_and_used_to_predict(extended, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 2))
    rows = np.column_stack([x, 100 + 10 * x[:, 0] + random.normal(0, 3, len(x))])
    np.savetxt(table := tmp_path / "prices.csv", rows, "%.4f", ",", header="a,b,price", comments="")
    with table.open("rb") as file:
        form = {"name": "prices", "label": "price", "task": "interval"}
        assert extended.api.post("/datasets", data=form, files={"file": file}).json()["task"] == "interval"

    for wrong, remedy in (
        ({"dataset": "digits", "network": NETWORK}, "gated needs a table"),
        ({"dataset": "prices", "network": {"preset": "gatd"}}, "did you mean 'gated'"),
    ):
        assert remedy in extended.api.post("/experiments", json=wrong).text

    training = {"steps": 300, "metric": "loss"}
    ids = extended.submit({"dataset": "prices", "network": NETWORK, "training": training, "seeds": [0, 1]})
    run, _ = map(extended.wait_for, ids)
    scores = run["results"]["scores"]["test"]
    assert scores["r2"] > 0.85
    assert scores["coverage"] == pytest.approx(0.8, abs=0.08)
    assert "one by one" not in extended.run_log(run["id"])
    assert "Coverage" in extended.api.get(f"{extended.url}/runs/{run['id']}").raise_for_status().text

    exported = torch.export.load(io.BytesIO(extended.download(run["id"], "model.pt2"))).module()
    assert "0.value.0.weight" in exported.state_dict()
    low, median, high = exported(torch.tensor(rows[:1, :2]).float())[0].tolist()
    assert low < median < high

    job = extended.api.post(f"/runs/{run['id']}/predictions", files={"file": ("new.csv", table.read_bytes())})
    path = f"/predictions/{job.json()['id']}"
    summary = eventually(lambda: extended.get(path)["summary"], extended.log)
    first = next(csv.DictReader(io.StringIO(extended.api.get(f"{path}/result").text)))
    assert [float(first[name]) for name in ("low", "prediction", "high")] == pytest.approx(
        [low, median, high], rel=1e-4
    )
    assert summary["scores"]["coverage"] == pytest.approx(0.8, abs=0.05)


def test_a_class_that_is_registered_too_late_says_how_to_register_it():
    with pytest.raises(RuntimeError, match=r"entry point group normlab\.plugins"):
        NORMS.register(GroupNorm)
