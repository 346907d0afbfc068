"""Tracked runs, through the routes that any language can call."""

import math
import pickle
import uuid

import numpy as np
import pytest
import safetensors.numpy
from sqlalchemy import update

from normlab.records import Series
from normlab.schema.events import Ended, Progress, TrackingRequest
from normlab.service.store.columns import now
from normlab.service.store.tables import Run
from normlab.service.tracked import reports
from normlab.service.tracked.ranking import default_series
from tests.api.conftest import assert_problem
from tests.support.in_process import api_client
from tests.support.stores import read, store  # noqa: F401
from tests.support.tracked import FINDING, LAYER, SUCCEEDED, Reporter, progress


def test_a_run_is_started_once_and_joins_the_experiment_of_its_name(api):
    first = Reporter(api, parameters={"lr": 0.1}, seed=3, tags=["b", "a"])
    again = api.put(first.path, json={"name": "unet"}).json()
    second, other = Reporter(api), Reporter(api, name="gan")

    assert again["run_id"] == first.id
    assert first.run()["experiment_id"] == second.run()["experiment_id"] != other.run()["experiment_id"]
    expected = {
        "kind": "tracked",
        "status": "running",
        "parameters": {"lr": 0.1},
        "seed": 3,
        "tags": ["a", "b"],
    }
    assert first.run().items() >= (expected | {"spec": {}, "dataset": ""}).items()
    assert [each["progress"] for each in api.get("/experiments").json()["items"]] == [0, 0]


def test_events_sent_twice_double_nothing(api):
    run = Reporter(api)
    events = [
        progress({"loss": {1: 2.0, 2: "NaN"}}),
        {"kind": "statistics", "step": 2, "layers": [LAYER | {"layer": "a/b.0"}]},
        {"kind": "finding", "finding": FINDING},
        SUCCEEDED,
    ]
    run.send(*events)
    log = api.get(f"/runs/{run.id}/logs").text
    run.send(*events)

    assert run.get("metrics")["series"] == {"loss": {"steps": [1, 2], "values": [2, "NaN"]}}
    assert run.get("statistics/a%2Fb.0")["series"]["running_var"] == [[1, 2]]
    assert run.get("diagnosis")["findings"][0]["code"] == "updated_twice"
    assert api.get(f"/runs/{run.id}/logs").text == log
    assert (
        run.run().items() >= {"status": "succeeded", "step": 2, "total_steps": 2, "health": "warning"}.items()
    )


def test_findings_of_training_come_before_those_of_the_diagnosis(api):
    run = Reporter(api)
    assert_problem(api.get(f"/runs/{run.id}/diagnosis"), 409, "run.diagnose")
    stale = FINDING | {"code": "stale_statistics", "severity": "error", "fix": {"seeds": [1]}}
    diagnosis = {"accuracy": {"running": 0.5}, "scores": {"running": 0.5}, "findings": [stale]}
    run.send({"kind": "diagnosis", "diagnosis": diagnosis}, {"kind": "finding", "finding": FINDING})

    findings = run.get("diagnosis")["findings"]
    assert [(each["code"], each["fix"]) for each in findings] == [
        ("updated_twice", None),
        ("stale_statistics", None),
    ]
    assert (run.run()["health"], run.run()["score"]) == ("error", 0.5)


def test_a_silent_run_fails_until_it_is_heard_from(api):
    run = Reporter(api)
    with api.service.database.writing() as session:
        session.execute(update(Run).values(lease_expires_at=now(-1)))
    api.service.reconciler.reconcile()
    assert run.run()["status"] == "failed"
    assert "normlab sync" in run.run()["error"]["message"]

    run.send()
    assert (run.run()["status"], run.run()["error"], run.run()["finished_at"]) == ("running", None, None)
    run.send({"kind": "end", "status": "failed", "error": {"code": "crashed", "message": "KeyError: 1"}})
    run.send(SUCCEEDED)
    assert run.run()["error"]["message"] == "KeyError: 1"


@pytest.mark.parametrize("action", ["pause", "resume", "cancel", "rerun"])
def test_what_cannot_apply_is_refused(api, action):
    assert_problem(api.post(f"/runs/{Reporter(api).id}/{action}", json={}), 409, "it is tracked")


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["train/accuracy", "val/loss", "val/accuracy_top5", "val/accuracy"], "val/accuracy"),
        (["val_loss", "val_dice_loss", "val_dice"], "val_dice"),
        (["Loss/train", "Loss/Validation"], "Loss/Validation"),
        (["train/loss", "test/accuracy", "interval", "val/seconds"], None),
    ],
)
def test_the_series_that_ranks_a_run_by_default(names, chosen):
    assert default_series(names) == chosen


@pytest.mark.parametrize(
    ("options", "score", "metric"),
    [
        ({}, 0.9, "accuracy"),
        ({"rank_by": "val/loss"}, 1, "val/loss"),
        ({"rank_by": "val/loss", "higher_is_better": True}, 3, "val/loss"),
    ],
)
def test_the_score_is_the_best_finite_value(api, options, score, metric):
    run = Reporter(api, **options)
    run.send(progress({"val/loss": {1: 3, 2: 1, 3: "-Infinity"}}))
    run.send(progress({"val/acc": {1: 0.9, 2: 0.8, 3: "NaN"}}))

    assert (run.run()["score"], run.run()["metric"]["name"]) == (score, metric)


def test_weights_replace_those_before_and_must_be_safetensors(api):
    run = Reporter(api)
    for step in (1, 2):
        weights = safetensors.numpy.save({"w": np.full(500_000, step, np.float32)})
        api.put(f"{run.path}/checkpoints/last?step={step}", content=weights).raise_for_status()
    for wrong in (pickle.dumps({"w": 1}), weights[:-1], b""):
        assert_problem(api.put(f"{run.path}/checkpoints/last?step=3", content=wrong), 422, "safetensors")

    assert api.get(f"/runs/{run.id}/checkpoints/last/model.safetensors").content == weights
    assert len(api.service.storage.names(f"runs/{run.id}")) == 1
    api.delete(f"/runs/{run.id}")
    api.delete("/trash")
    assert api.service.storage.names(f"runs/{run.id}") == []
    assert_problem(api.post(f"{run.path}/events", json={}), 410, "deleted")
    assert_problem(api.put(run.path, json={"name": "unet"}), 410, "deleted")
    assert_problem(api.post("/tracking/never-started/events", json={}), 404, "another service")


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (progress({"a" * 201: {1: 1}}), "200 characters"),
        (progress({"a\nb": {1: 1}}), "one line"),
        (progress({"a": {-1: 1, 1: 1}}), "between 0 and"),
        (
            {"kind": "progress", "step": 1, "series": {"a": {"steps": [1], "values": []}}},
            "one value for each",
        ),
        ({"kind": "statistics", "step": 1, "layers": [LAYER, LAYER]}, "same name"),
        ({"kind": "statistics", "step": 1, "layers": [LAYER | {"channels": 3}]}, "each channel"),
        ({"kind": "end", "status": "failed"}, "needs an `error`"),
    ],
)
def test_a_bad_event_is_refused_with_its_whole_request(api, event, cause):
    run = Reporter(api)
    answer = api.post(f"{run.path}/events", json={"events": [progress({"ok": {1: 1}}), event]})

    assert_problem(answer, 422, cause)
    assert run.get("metrics")["series"] == {}


@pytest.mark.parametrize(
    ("limit", "event"),
    [
        ("max_series_per_run", lambda i: progress({f"s{i}": {1: 1}})),
        ("max_points_per_series", lambda i: progress({"s": {i: 1}})),
        ("max_statistics_per_run", lambda i: {"kind": "statistics", "step": i, "layers": [LAYER]}),
    ],
)
def test_a_limit_names_its_setting_and_a_repeat_does_not_count(settings, limit, event):
    with api_client(settings.model_copy(update={limit: 2})) as api:
        run = Reporter(api)
        run.send(event(0), event(1), event(1))
        assert_problem(api.post(f"{run.path}/events", json={"events": [event(2)]}), 413, limit.upper())


def test_a_full_series_can_be_skipped_while_the_others_go_on(settings):
    with api_client(settings.model_copy(update={"max_points_per_series": 2})) as api:
        run = Reporter(api).send(progress({"full": {1: 1, 2: 2}}))
        body = {"events": [progress({"full": {3: 3}, "other": {3: 3}})], "skip_full_series": True}

        assert list(api.post(f"{run.path}/events", json=body).json()["skipped"]) == ["full"]
        assert {name: each["steps"] for name, each in run.get("metrics")["series"].items()} == {
            "full": [1, 2],
            "other": [3],
        }


def test_a_run_from_start_to_end_on_both_databases(store):  # noqa: F811
    key = uuid.uuid4().hex
    run_id = reports.start(store, key, TrackingRequest(name="unet", tags=["a"]))
    series = {"val/loss": Series(steps=[2, 1], values=[math.nan, 0.5])}
    reports.report(store, key, [Progress(step=2, series=series), Ended(status="succeeded")])

    assert (read(store, run_id).status, read(store, run_id).score) == ("succeeded", 0.5)


def test_many_runs_curves_in_one_request(api):
    runs = [Reporter(api), Reporter(api), Reporter(api, name="gan")]
    for run in runs:
        run.send(progress({"a": {1: run.id}, "b": {1: 0}}))

    curves = api.get("/curves", params={"experiment": 1, "run": [3], "name": "a"}).json()["runs"]

    assert curves == {str(run.id): {"a": {"steps": [1], "values": [run.id]}} for run in runs}
    assert_problem(api.get("/curves?run=9"), 404, "no run 9")
    assert_problem(api.get("/curves"), 422, "at least one")
