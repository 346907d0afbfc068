import subprocess
import sys

import pytest
import yaml

from normlab.service.store import workers
from tests.api.conftest import assert_problem
from tests.support.specs import MLP, tiny_spec
from tests.support.stores import PLENTY

SWEEP = tiny_spec(name="sweep", seeds=[3, 4], sweep={"training.batch_size": [8, 32]})


def test_a_yaml_spec_becomes_one_run_for_each_point_and_seed(api):
    answer = api.post(
        "/experiments", content=yaml.safe_dump(SWEEP), headers={"Content-Type": "application/yaml"}
    )

    assert (answer.status_code, answer.headers["location"]) == (201, "/api/v1/experiments/1")
    experiment = answer.json()
    assert experiment == api.get("/experiments/1").json()
    assert (experiment["name"], experiment["status"]) == ("sweep", "queued")
    points = [(run["parameters"]["training.batch_size"], run["seed"]) for run in experiment["runs"]]
    assert sorted(points) == [(8, 3), (8, 4), (32, 3), (32, 4)]
    assert api.get("/runs", params={"experiment": 1, "order_by": "id"}).json()["items"] == experiment["runs"]


def test_a_runs_spec_can_be_submitted_again_unchanged(api):
    spec = api.post("/experiments", json=SWEEP).json()["runs"][-1]["spec"]
    assert [run["spec"] for run in api.post("/experiments", json=spec).json()["runs"]] == [spec]


def test_validation_gives_shapes_and_queues_nothing(api):
    answer = api.post("/experiments/validate", json=SWEEP).json()
    assert (answer["runs"], answer["parameter_count"]) == (4, 64 * 16 + 16 + 2 * 16 + 16 * 10 + 10)
    assert [layer["output_shape"] for layer in answer["layers"]] == [[64], [16], [16], [16], [10]]
    assert api.get("/experiments").json() == {"items": [], "next_page_token": None}


@pytest.mark.parametrize(
    ("spec", "place", "remedy"),
    [
        (tiny_spec(layers=MLP[1:]), "network.layers.0", "flatten"),
        (tiny_spec(dataset="digit"), "dataset", "digits"),
        (tiny_spec(training={"batchsize": 8}), "training.batchsize", "batch_size"),
    ],
)
def test_a_fault_has_its_place_and_a_remedy(api, spec, place, remedy):
    answer = api.post("/experiments", json=spec)
    assert_problem(answer, 422, remedy)
    assert [fault["place"] for fault in answer.json()["errors"]] == [place]
    assert api.get("/runs").json()["items"] == []


def test_an_idempotency_key_queues_once(api):
    key = {"Idempotency-Key": "once"}
    first, again = (api.post("/experiments", json=SWEEP, headers=key) for _ in range(2))
    assert (again.status_code, again.json()) == (201, first.json())
    assert_problem(api.post("/experiments", json=tiny_spec(), headers=key), 422, "used for experiment 1")
    assert len(api.get("/runs").json()["items"]) == 4


def test_cancelling_an_experiment_cancels_what_is_unfinished(api, journal):
    api.post("/experiments", json=SWEEP)
    api.post("/runs/2/pause").raise_for_status()

    assert api.post("/experiments/2/cancel").json()["run_counts"] == {"cancelled": 4}
    assert_problem(api.post("/experiments/2/cancel"), 409, "finished")
    assert_problem(api.post("/runs/2/resume"), 409, "its status is cancelled")
    (running,) = api.post("/experiments/1/cancel").json()["runs"]
    assert (running["status"], running["stop_request"]) == ("running", "cancel")


def test_a_rerun_is_a_new_experiment_that_remembers_its_origin(api):
    origin = api.post("/experiments", json=SWEEP).json()["runs"][1]
    answer = api.post(f"/runs/{origin['id']}/rerun", json={"patch": {"training.epochs": 2}})

    assert (answer.status_code, answer.headers["location"]) == (201, "/api/v1/experiments/2")
    (run,) = answer.json()["runs"]
    assert run["seed"] == origin["seed"]
    assert run["spec"]["training"] == origin["spec"]["training"] | {"epochs": 2, "steps": None}
    assert api.delete("/experiments/1").status_code == 204
    assert api.get("/experiments/2").json()["origin_run_id"] == origin["id"]
    assert_problem(api.post(f"/runs/{run['id']}/rerun", json={"training.epochs": 2}), 422, '{"patch":')


def test_a_queued_run_says_what_it_is_waiting_for(api):
    for resources in ({}, {"device": "cuda"}, {"device": "cuda", "ranks": 2}):
        api.post("/experiments", json=tiny_spec(resources=resources))

    def reasons():
        return [run["waiting_for"] for run in api.get("/runs", params={"order_by": "id"}).json()["items"]]

    assert "none is running" in reasons()[0]
    assert reasons()[1] == "Waiting for a worker with a GPU: none that is running has one."
    with api.service.database.writing() as session:
        workers.announce(session, "gpu", cores=4, gpus=1, memory_bytes=PLENTY, devices=[], seconds=60)
    assert reasons() == [None, None, "Waiting for a worker with 2 GPUs: the most that one has is 1."]
    assert api.get("/workers").json()["queued_runs"] == 3


@pytest.mark.parametrize(
    ("method", "path", "status", "cause"),
    [
        ("GET", "/runs/7", 404, "no run 7"),
        ("GET", "/runs/7/events", 404, "no run 7"),
        ("DELETE", "/experiments/7", 404, "no experiment 7"),
        ("POST", "/experiments/7/cancel", 404, "no experiment 7"),
        ("GET", f"/runs/{2**63}", 422, "run_id"),
        ("GET", "/runs?order_by=colour", 422, "val_accuracy"),
        ("GET", "/nowhere", 404, "Not Found"),
        ("PUT", "/runs", 405, "Not Allowed"),
    ],
)
def test_every_error_is_a_problem(api, method, path, status, cause):
    assert_problem(api.request(method, path), status, cause)


def test_the_api_runs_without_torch(settings):
    program = """
import sys
from normlab.settings import Settings
from tests.support.in_process import api_client
from tests.support.specs import tiny_spec
import normlab_workers.supervisor

with api_client(Settings()) as api:
    api.post("/experiments", json=tiny_spec()).raise_for_status()
    for path in ("/", "/runs/1", "/openapi.json"):
        api.get("http://localhost" + path).raise_for_status()
print(*{"torch", "numba", "sklearn", "duckdb"} & set(sys.modules))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=settings.as_environment()).strip() == b""
    )
