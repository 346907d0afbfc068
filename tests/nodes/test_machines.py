"""One run on two of three machines, while they are killed and cut off."""

import logging
import tempfile

import pytest

from tests.nodes.machines import running_machines
from tests.scripts.conftest import submit
from tests.support.cluster import TOKEN
from tests.support.recovery import assert_unharmed, fingerprint, sturdy_spec, wait_until_saved
from tests.support.specs import ENDLESS, tiny_spec
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SHARED = {"type": "batch_norm", "statistics_group_size": 0}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as script_dir:
        settings = {"lease_seconds": 8, "run_code": 1, "script_dir": script_dir}
        with running_machines(tmp_path_factory.mktemp("machines"), 3, **settings) as running:
            yield running


def on(spec, **resources):
    return spec | {"network": spec["network"] | {"norm": SHARED}, "resources": resources}


def machine(cluster, run, rank):
    return cluster.worker_of(run["workers"][rank])


def test_the_losses_agree_with_one_process_at_the_same_total_batch(cluster):
    def losses(**resources):
        run = cluster.service.train(on(tiny_spec(30, training={"batch_size": 16}), **resources))
        return cluster.service.get(f"/runs/{run['id']}/metrics")["series"]["train/loss"]["values"]

    assert losses(nodes=2, ranks=2) == pytest.approx(losses(), rel=1e-4)
    eventually(lambda: not any(each.listening() for each in cluster.workers), "the ports to close")


def test_a_script_gets_torchruns_variables_and_any_nodes_failure_fails_it(cluster):
    source = """
        import os, sys, time
        print("started as", *map(os.getenv, ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")))
        sys.exit(7) if os.environ["RANK"] == "1" else time.sleep(600)
    """
    service = cluster.service
    run = service.wait_for(submit(service, source, token=TOKEN, resources={"nodes": 2}), "failed")
    assert run["error"]["message"].startswith("Node 1 ")
    assert "exited with status 7" in run["error"]["message"]
    assert f"[node 1] started as 1 0 2 {machine(cluster, run, 0).address}" in service.run_log(run["id"])


def test_cancelling_frees_every_node(cluster):
    service = cluster.service
    (run_id,) = service.submit(on(tiny_spec(ENDLESS), nodes=2))
    service.wait_until(run_id, lambda run: run["step"])

    service.post(f"/runs/{run_id}/cancel")

    assert service.wait_for(run_id, "cancelled")["interruptions"] == []
    eventually(lambda: not any(each.listening() for each in cluster.workers), "the ports to close")
    assert len(service.train(on(tiny_spec(5, training={"batch_size": 12}), nodes=3))["workers"]) == 3


def test_it_ends_with_the_same_bits_after_a_pause_partitions_and_a_kill(cluster):
    service, spec = cluster.service, on(sturdy_spec(300), nodes=2)
    calm = service.train(spec | {"checkpoints": {}})
    assert [0 < node["waiting_share"] < 1 for node in calm["workers"]] == [True, True]
    assert calm["workers"][1]["worker"] in service.api.get(f"{service.url}/runs/{calm['id']}").text

    for each in cluster.workers:  # So that it lasts, however fast this machine is.
        each.throttle("400kbit")
    (run_id,) = service.submit(spec)

    def interrupted(count):
        return service.wait_until(run_id, lambda run: len(run["interruptions"]) >= count)

    run = wait_until_saved(service, run_id)
    assert machine(cluster, run, 0).listening() == {machine(cluster, run, 0).address}
    service.post(f"/runs/{run_id}/pause")
    service.wait_for(run_id, "paused")
    service.post(f"/runs/{run_id}/resume")

    with machine(cluster, wait_until_saved(service, run_id), 1).cut_off("peers"):
        interrupted(2)
    with machine(cluster, wait_until_saved(service, run_id), 0).cut_off("peers", "service"):
        interrupted(3)
    machine(cluster, wait_until_saved(service, run_id), 1).kill()
    for each in cluster.workers:
        each.throttle("1gbit")
    assert_unharmed(service, run_id, fingerprint(service, calm["id"]))
    run = service.get(f"/runs/{run_id}")
    assert len(run["interruptions"]) >= 4
    assert all(each["resumed_from_step"] for each in run["interruptions"])
