import hashlib
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import torch
from sklearn.datasets import load_digits

from tests.support.specs import ENDLESS, MLP, tiny_spec
from tests.support.waiting import eventually

EVERY_CORE = {"threads": os.cpu_count()}
CONVNET = {"dataset": "digits", "network": {"preset": {"type": "convnet"}}, "training": {"epochs": 8}}


@pytest.fixture(scope="module")
def run(deployed):
    return deployed.train(CONVNET)


def test_a_convnet_learns_digits_on_the_projects_own_kernel(deployed, run):
    assert (run["backend"], run["device"], run["attempt"], run["health"]) == ("cpu", "cpu", 1, "healthy")
    assert run["results"]["test_accuracy"] >= 0.97

    series = deployed.get(f"/runs/{run['id']}/metrics")["series"]
    assert series.keys() == {"train/loss", "train/accuracy", "val/loss", "val/accuracy", "lr"}
    assert series["train/loss"]["steps"] == list(range(1, run["total_steps"] + 1))
    assert max(series["val/accuracy"]["values"]) == run["results"]["val_accuracy"]

    counts = np.array(deployed.get(f"/runs/{run['id']}/confusion-matrix")["counts"])
    assert counts.trace() / counts.sum() == pytest.approx(run["results"]["test_accuracy"])


def test_the_recorded_statistics_end_as_the_last_checkpoint_does(deployed, run):
    weights = safetensors.numpy.load(deployed.download(run["id"], "model.safetensors", "last"))
    layers = [item["layer"] for item in deployed.get(f"/runs/{run['id']}/statistics")["items"]]
    assert {f"{layer}.running_var" for layer in layers} == {
        key for key in weights if key.endswith("running_var")
    }

    for layer in layers:
        history = deployed.get(f"/runs/{run['id']}/statistics/{layer}")
        assert (history["steps"][0], history["steps"][-1]) == (0, run["total_steps"])
        assert 40 <= len(history["steps"]) <= 60
        for name in ("running_mean", "running_var", "weight", "bias"):
            assert history["series"][name][-1] == weights[f"{layer}.{name}"].tolist()


def test_the_downloaded_model_reads_raw_digits(deployed, run):
    for checkpoint in deployed.get(f"/runs/{run['id']}/checkpoints")["items"]:
        for file in checkpoint["files"]:
            content = deployed.download(run["id"], file["name"], checkpoint["ref"])
            assert hashlib.sha256(content).hexdigest() == file["sha256"]

    model = torch.export.load(io.BytesIO(deployed.download(run["id"], "model.pt2"))).module()
    classes = json.loads(deployed.download(run["id"], "model.json"))["classes"]
    digits = load_digits()
    predicted = model(torch.tensor(digits.images[:, None], dtype=torch.float32)).argmax(1)
    assert np.mean(np.array(classes)[predicted] == digits.target.astype(str)) > 0.98


def test_events_follow_a_run_to_its_end(deployed):
    (run_id,) = deployed.submit(tiny_spec(300))
    with deployed.api.stream("GET", f"/runs/{run_id}/events") as stream:
        events = [json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: ")]
    losses = [event["series"].get("train/loss", {"steps": []}) for event in events if "series" in event]
    assert [step for series in losses for step in series["steps"]] == list(range(1, 301))
    assert events[-1] == {"status": "succeeded"}


def test_a_cancelled_run_keeps_what_it_logged_and_frees_its_worker(deployed):
    (run_id,) = deployed.submit(tiny_spec(ENDLESS, resources=EVERY_CORE))
    deployed.wait_until(run_id, lambda run: run["step"] > 0)
    (waiting,) = deployed.submit(tiny_spec())

    deployed.post(f"/runs/{run_id}/cancel")

    cancelled = deployed.wait_for(run_id, "cancelled")
    assert deployed.get(f"/runs/{run_id}/metrics")["series"]["train/loss"]["steps"][-1] == cancelled["step"]
    assert deployed.wait_for(waiting)["started_at"] >= cancelled["finished_at"]


def test_deleting_a_running_experiment_stops_it(deployed):
    experiment = deployed.post("/experiments", tiny_spec(ENDLESS, resources=EVERY_CORE))
    deployed.wait_until(experiment["runs"][0]["id"], lambda run: run["step"] > 0)
    deployed.api.delete(f"/experiments/{experiment['id']}").raise_for_status()
    deployed.train(tiny_spec())
    eventually(lambda: deployed.get("/workers")["items"][0]["run_ids"] == [], "an idle worker")


def test_a_diverged_run_fails_with_its_curve_and_a_diagnosis(deployed):
    without_norm = [layer for layer in MLP if layer["type"] != "norm"]
    spec = tiny_spec(200, layers=without_norm, training={"optimizer": {"type": "sgd", "lr": 1e30}})
    run = deployed.train(spec, "failed")

    assert (run["error"]["code"], run["backend"]) == ("diverged", None)
    assert deployed.get(f"/runs/{run['id']}/metrics")["series"]["train/loss"]["values"][-1] in (
        "NaN",
        "Infinity",
    )
    assert deployed.get(f"/runs/{run['id']}/diagnosis")["findings"][0]["code"] == "diverged"
    deployed.train(tiny_spec())


def test_a_burst_of_readers_is_served(deployed, run):
    with ThreadPoolExecutor(100) as pool:
        answers = pool.map(deployed.api.get, [f"/runs/{run['id']}/statistics"] * 200)
        assert {answer.status_code for answer in answers} == {200}
