"""Three workers on PostgreSQL and Redis, and the faults that they outlast."""

import re
import signal
import time

import pytest
import redis

from tests.support.cluster import TOKEN, running_cluster
from tests.support.live import is_gone
from tests.support.recovery import assert_unharmed, fingerprint, sturdy_spec, wait_until_saved
from tests.support.specs import ENDLESS, tiny_spec
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

LEASE_SECONDS = 10


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster"), 3, lease_seconds=LEASE_SECONDS) as cluster:
        yield cluster


@pytest.fixture
def service(cluster):
    cluster.wait_for_workers()
    yield cluster.service
    for secret in (TOKEN, cluster.postgres.password, cluster.redis.password):
        assert secret not in cluster.logs()


@pytest.fixture(scope="module")
def undisturbed(cluster):
    return fingerprint(cluster.service, *cluster.service.submit(sturdy_spec()))


@pytest.fixture
def run_id(service, undisturbed):
    (run_id,) = service.submit(sturdy_spec())
    wait_until_saved(service, run_id)
    return run_id


def assert_every_worker_takes_a_run(service):
    """The runs never end, so a worker that sat idle while one waited would do so for good."""
    experiment = service.post("/experiments", tiny_spec(ENDLESS, seeds=[0, 1, 2]))

    def training_workers():
        runs = (service.get(f"/runs/{run['id']}") for run in experiment["runs"])
        return {run["worker"] for run in runs if run["status"] == "running" and run["step"] > 0}

    eventually(lambda: len(training_workers()) == 3, training_workers)
    service.post(f"/experiments/{experiment['id']}/cancel")
    for run in experiment["runs"]:
        service.wait_for(run["id"], "cancelled")


def test_three_workers_drain_sixty_runs_once_each_by_priority(cluster, service):
    (for_a_gpu,) = service.submit(tiny_spec(priority=9, resources={"device": "cuda"}))
    run_ids = service.submit(tiny_spec(seeds=list(range(20)), sweep={"priority": [0, 2, 1]}))

    runs = sorted((service.wait_for(run_id) for run_id in run_ids), key=lambda run: run["started_at"])

    assert {run["attempt"] for run in runs} == {1}
    claimed = [int(run_id) for run_id in re.findall(r"run=(\d+) attempt=\d+ claimed", cluster.logs())]
    assert [claimed.count(run_id) for run_id in run_ids] == [1] * 60
    for worker in {run["worker"] for run in runs}:
        taken = [(-run["spec"]["priority"], run["id"]) for run in runs if run["worker"] == worker]
        assert taken == sorted(taken)
    assert "with a GPU" in service.get(f"/runs/{for_a_gpu}")["waiting_for"]
    assert_every_worker_takes_a_run(service)


def test_runs_are_accepted_and_go_on_while_redis_is_down(cluster, service, run_id, undisturbed):
    cluster.redis.stop()
    (submitted,) = service.submit(tiny_spec())
    assert_unharmed(service, run_id, undisturbed)
    cluster.redis.start()

    assert [service.wait_for(each)["attempt"] for each in (run_id, submitted)] == [1, 1]
    assert_every_worker_takes_a_run(service)


def test_runs_are_accepted_while_redis_is_frozen_and_survive_its_flush(cluster, service):
    cluster.redis.process.send_signal(signal.SIGSTOP)
    (submitted,) = service.submit(tiny_spec())
    eventually(lambda: "Timeout" in service.log(), service.log)
    cluster.redis.process.send_signal(signal.SIGCONT)
    with redis.Redis.from_url(cluster.redis.url()) as client:
        client.flushall()

    assert service.wait_for(submitted)["attempt"] == 1
    assert_every_worker_takes_a_run(service)


def test_a_run_waits_out_a_restart_of_postgresql(cluster, service, run_id, undisturbed):
    cluster.postgres.stop()
    assert (
        service.api.get("/runs").status_code == service.api.get(f"{service.url}/healthz").status_code == 503
    )
    eventually(lambda: f"run={run_id} attempt=1 waits" in cluster.logs(), cluster.logs)
    time.sleep(LEASE_SECONDS)  # Every lease runs out meanwhile.
    cluster.postgres.start()

    assert_unharmed(service, run_id, undisturbed)
    assert service.get(f"/runs/{run_id}")["attempt"] == 1
    assert_every_worker_takes_a_run(service)


def test_a_run_needs_no_api(cluster, service, run_id, undisturbed):
    service.kill()
    eventually(lambda: f"run={run_id} attempt=1 succeeded" in cluster.logs(), cluster.logs)
    service.start()
    assert_unharmed(service, run_id, undisturbed)


@pytest.mark.parametrize(
    ("stop_signal", "cause"),
    [(signal.SIGKILL, "worker_lost"), (signal.SIGTERM, "shutdown"), (signal.SIGQUIT, "shutdown")],
)
def test_another_worker_takes_over(cluster, service, run_id, undisturbed, stop_signal, cause):
    worker = cluster.worker_of(service.get(f"/runs/{run_id}"))
    family = worker.family()
    worker.process.send_signal(stop_signal)

    assert_unharmed(service, run_id, undisturbed)
    assert [each["cause"] for each in service.get(f"/runs/{run_id}")["interruptions"]] == [cause]
    eventually(lambda: all(map(is_gone, family)), "the worker's processes to end")
    worker.start()


def test_a_stack_is_shared_with_workers_that_come_later(cluster, service):
    late = cluster.workers[1:]
    for worker in late:
        worker.stop()
    eventually(lambda: len(service.get("/workers")["items"]) == 1, "the stopped workers to leave the list")
    experiment = service.post("/experiments", tiny_spec(ENDLESS, seeds=[0, 1, 2]))
    run_ids = [run["id"] for run in experiment["runs"]]
    assert service.wait_until(run_ids[0], lambda run: run["step"] > 0)["stack_size"] == 3

    for worker in late:
        worker.start()
    runs = [service.wait_until(each, lambda run: run["stack_size"] == 1) for each in run_ids]
    service.post(f"/experiments/{experiment['id']}/cancel")

    assert len({run["worker"] for run in runs}) == 3
    for run_id in run_ids:
        for interruption in service.wait_for(run_id, "cancelled")["interruptions"]:
            assert interruption["cause"] == "pause"
            assert interruption["resumed_from_step"] in (interruption["step"], None)
        assert "is shared out to an idle device" in service.run_log(run_id)


def test_a_worker_back_from_a_freeze_overwrites_nothing(cluster, service, run_id, undisturbed):
    worker = cluster.worker_of(service.get(f"/runs/{run_id}"))
    files = service.data_dir.parent / "files" / "runs" / str(run_id)
    frozen = worker.family()
    for process in frozen:
        process.suspend()
    finished = service.wait_for(run_id)
    log = service.run_log(run_id)

    for process in frozen:
        process.resume()
    eventually(lambda: f"run={run_id} attempt=1 is no longer this worker's" in worker.log(), worker.log)

    assert (service.get(f"/runs/{run_id}"), service.run_log(run_id)) == (finished, log)
    assert_unharmed(service, run_id, undisturbed)
    eventually(lambda: not list(files.glob("1-*")), "the first attempt's files to go")
    assert_every_worker_takes_a_run(service)
