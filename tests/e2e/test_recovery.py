"""Whatever happens to the embedded service, a run ends with the same bits."""

import resource
import signal

import pytest

from tests.support.live import LiveService, is_gone, kill
from tests.support.recovery import assert_unharmed, fingerprint, sturdy_spec, wait_until_saved
from tests.support.specs import ENDLESS, tiny_spec
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

TRAINING, SUPERVISOR = "normlab_workers.process", "normlab_workers.supervisor"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with LiveService(tmp_path_factory.mktemp("recovery"), lease_seconds=6, worker_cores=1) as live:
        yield live


@pytest.fixture(scope="module")
def undisturbed(service):
    return fingerprint(service, *service.submit(sturdy_spec()))


@pytest.fixture
def run_id(service, undisturbed):
    (run_id,) = service.submit(sturdy_spec())
    wait_until_saved(service, run_id)
    return run_id


def stored_folders(service, run_id):
    return set((service.data_dir / "files" / "runs" / str(run_id)).iterdir())


def pause(service, run_id):
    service.post(f"/runs/{run_id}/pause")
    return service.wait_for(run_id, "paused")


def terminate_every_process(service):
    """As systemd does."""
    for process in service.family():
        process.terminate()


def restart_after(stop):
    def disturb(service):
        family = service.family()
        stop(service)
        eventually(lambda: all(map(is_gone, family)), "every process to end")
        service.start()

    return disturb


@pytest.mark.parametrize(
    ("disturb", "cause"),
    [
        pytest.param(lambda service: kill(service.family(TRAINING)), "crash", id="training killed"),
        pytest.param(lambda service: kill(service.family(SUPERVISOR)), "worker_lost", id="worker killed"),
        pytest.param(restart_after(LiveService.kill), "worker_lost", id="everything killed"),
        pytest.param(restart_after(lambda service: service.process.kill()), "shutdown", id="API killed"),
        pytest.param(restart_after(terminate_every_process), "shutdown", id="SIGTERM"),
        pytest.param(
            restart_after(lambda service: service.process.send_signal(signal.SIGINT)), "shutdown", id="Ctrl-C"
        ),
    ],
)
def test_an_interrupted_run_carries_on_by_itself(service, run_id, undisturbed, disturb, cause):
    training = service.family(TRAINING)
    disturb(service)

    assert_unharmed(service, run_id, undisturbed)
    run = service.get(f"/runs/{run_id}")
    (interruption,) = run["interruptions"]
    assert (interruption["cause"], run["attempt"]) == (cause, 2)
    assert 0 < interruption["resumed_from_step"] == run["resumed_from_step"] <= interruption["step"]
    assert run["resumed_from_step"] == interruption["step"] or cause != "shutdown"
    assert f"resumes from step {run['resumed_from_step']:,}" in service.run_log(run_id)
    assert all(map(is_gone, training))
    assert "Traceback" not in service.log()


def test_a_paused_run_loses_no_step_and_leaves_no_superseded_file(service, run_id, undisturbed):
    paused = pause(service, run_id)
    eventually(lambda: len(stored_folders(service, run_id)) <= 4, "only two states, best and last")
    service.train(tiny_spec())
    service.post(f"/runs/{run_id}/resume")

    assert_unharmed(service, run_id, undisturbed)
    assert service.get(f"/runs/{run_id}")["resumed_from_step"] == paused["step"]
    eventually(
        lambda: all((folder / "model.pt2").exists() for folder in stored_folders(service, run_id)),
        "only the final checkpoints",
    )


@pytest.mark.parametrize("damaged", [1, 2])
def test_a_corrupt_state_gives_way_to_an_older_one_or_to_the_start(service, run_id, undisturbed, damaged):
    paused = pause(service, run_id)
    eventually(lambda: len(stored_folders(service, run_id)) <= 4, "only two states, best and last")
    states = [folder for folder in stored_folders(service, run_id) if not (folder / "model.json").exists()]
    for folder in sorted(states, key=lambda folder: int(folder.name.split("-")[1]))[-damaged:]:
        largest = max(folder.iterdir(), key=lambda file: file.stat().st_size)
        content = largest.read_bytes()
        largest.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    service.post(f"/runs/{run_id}/resume")

    assert_unharmed(service, run_id, undisturbed)
    resumed_from = service.get(f"/runs/{run_id}")["resumed_from_step"]
    assert 0 < resumed_from < paused["step"] if damaged == 1 else resumed_from == 0
    assert service.run_log(run_id).count("is corrupt") == damaged


def test_a_run_that_keeps_crashing_fails_with_its_cause_and_the_next_one_starts(service):
    (run_id,) = service.submit(tiny_spec(ENDLESS, checkpoints={"every_seconds": 3600}))
    for attempt in (1, 2, 3):
        service.wait_until(
            run_id, lambda run, attempt=attempt: run["attempt"] == attempt and run["seconds_left"]
        )
        kill(service.family(TRAINING))

    run = service.wait_for(run_id, "failed")
    assert run["error"]["code"] == "crashed"
    assert "out of memory" in run["error"]["message"]
    assert service.get(f"/runs/{run_id}/metrics")["series"]["train/loss"]["steps"][-1] == run["step"]
    service.train(tiny_spec())


def test_a_failed_allocation_is_out_of_memory_and_the_next_run_starts(service):
    service.train(tiny_spec())
    for process in service.family(TRAINING):
        limit = process.memory_info().vms + 2**29
        process.rlimit(resource.RLIMIT_AS, (limit, limit))
    wide = [{"type": "flatten"}, {"type": "linear", "features": 800_000}, {"type": "linear"}]

    assert service.train(tiny_spec(layers=wide), "failed")["error"]["code"] == "out_of_memory"
    service.train(tiny_spec())


def test_training_that_hangs_is_cancelled_all_the_same(service, run_id):
    (training,) = service.family(TRAINING)
    training.suspend()
    service.post(f"/runs/{run_id}/cancel")
    service.wait_for(run_id, "cancelled")
    assert is_gone(training)


def test_a_dead_rank_ends_the_attempt_and_the_run_resumes(service):
    spec = sturdy_spec(3000, resources={"ranks": 2})
    undisturbed = fingerprint(service, *service.submit(spec))
    (run_id,) = service.submit(spec)
    wait_until_saved(service, run_id)

    kill(service.family(TRAINING)[0].children(recursive=True))

    assert_unharmed(service, run_id, undisturbed)
    assert [each["cause"] for each in service.get(f"/runs/{run_id}")["interruptions"]] == ["crash"]
