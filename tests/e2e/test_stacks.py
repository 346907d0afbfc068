"""Whatever happens to one run of a stack, or to its process, the others end with the same bits."""

import pytest

from tests.support.live import LiveService, kill
from tests.support.recovery import assert_unharmed, fingerprint, sturdy_spec, wait_until_saved
from tests.support.specs import ENDLESS, tiny_spec

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with LiveService(tmp_path_factory.mktemp("stacks"), worker_cores=1) as live:
        yield live


@pytest.fixture(scope="module")
def twins(service):
    run_ids = service.submit(sturdy_spec(seeds=[0, 1], resources={"stack": False}))
    assert [service.wait_for(run_id)["stack_size"] for run_id in run_ids] == [1, 1]
    return [fingerprint(service, run_id) for run_id in run_ids]


def test_one_is_paused_one_cancelled_and_one_deleted(service, twins):
    spared, paused, cancelled, deleted = service.submit(sturdy_spec(seeds=[0, 1, 2, 3]))
    assert service.wait_until(spared, lambda run: run["step"] > 0)["stack_size"] == 4
    service.post(f"/runs/{paused}/pause")
    service.post(f"/runs/{cancelled}/cancel")
    service.api.delete(f"/runs/{deleted}").raise_for_status()
    service.wait_for(paused, "paused")
    service.post(f"/runs/{paused}/resume")

    service.wait_for(cancelled, "cancelled")
    assert service.download(cancelled, "model.safetensors", "last")
    for run_id, twin in zip((spared, paused), twins, strict=True):
        assert_unharmed(service, run_id, twin)
    assert service.get(f"/runs/{spared}")["interruptions"] == []


def test_after_their_process_is_killed_each_goes_on_alone(service, twins):
    run_ids = service.submit(sturdy_spec(seeds=[0, 1]))
    assert wait_until_saved(service, run_ids[1], times=1)["stack_size"] == 2
    kill(service.family("normlab_workers.process"))
    for run_id, twin in zip(run_ids, twins, strict=True):
        assert_unharmed(service, run_id, twin)
        run = service.get(f"/runs/{run_id}")
        assert (run["stack_size"], [each["cause"] for each in run["interruptions"]]) == (1, ["crash"])


def test_a_stuck_stack_is_killed_once_nobody_wants_its_runs(service):
    experiment = service.post("/experiments", tiny_spec(ENDLESS, seeds=[0, 1]))
    run_ids = [run["id"] for run in experiment["runs"]]
    service.wait_until(run_ids[1], lambda run: run["step"] > 0)
    for process in service.family("normlab_workers.process"):
        process.suspend()
    service.post(f"/experiments/{experiment['id']}/cancel")
    for run_id in run_ids:
        service.wait_for(run_id, "cancelled")
    service.train(tiny_spec())
