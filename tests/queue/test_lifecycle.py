from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from normlab.errors import Conflict
from normlab.service import trash
from normlab.service.queue import transitions
from normlab.service.queue.claims import cpu_runs
from normlab.service.queue.leases import LeaseLost
from normlab.service.queue.transitions import cancel, interrupt, pause, resume
from tests.queue.test_claims import LARGE
from tests.support.stores import PLENTY, change, claim, queue_runs, read
from tests.support.waiting import eventually

EXPIRED = -1


def assert_fenced_out(store, lease):
    for use in (lease.hold, lease.stop_request):
        with pytest.raises(LeaseLost), store.database.writing() as session:
            use(session)


def test_an_expired_lease_is_requeued_and_its_holder_fenced_out(store):
    lost, healthy = queue_runs(store, 2)
    stale = claim(store, seconds=EXPIRED)
    claim(store)

    store.reconciler.reconcile()

    assert [read(store, run_id).status for run_id in (lost, healthy)] == ["queued", "running"]
    assert_fenced_out(store, stale)
    assert claim(store).job.attempt == stale.job.attempt + 1
    assert_fenced_out(store, stale)


def test_deleting_a_run_ends_its_lease(store):
    (run_id,) = queue_runs(store)
    lease = claim(store)
    trash.delete_run(store, run_id)
    assert_fenced_out(store, lease)


@pytest.mark.parametrize("store", ["postgresql"], indirect=True)
@pytest.mark.parametrize("delete", [trash.delete_experiment, trash.delete_run])
def test_deleting_waits_for_a_workers_write_without_a_deadlock(store, delete):
    queue_runs(store)
    lease = claim(store)

    def is_waiting():
        with store.database.reading() as session:
            return session.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))

    with ThreadPoolExecutor() as pool:
        with store.database.writing() as session:
            run = lease.hold(session)
            session.flush()
            deleting = pool.submit(delete, store, 1)
            eventually(is_waiting, "the deletion to wait for the run")
            run.step = 1  # A second update of a row makes PostgreSQL lock its experiment too.
        deleting.result()
    assert_fenced_out(store, lease)


def test_a_run_resumes_with_the_threads_that_it_began_with(store):
    (run_id,) = queue_runs(store, layers=LARGE)
    claim(store, cpu_runs(cores=8, gpus=0, memory_bytes=PLENTY), free=8)
    change(store, run_id, interrupt, "shutdown", "")
    assert read(store, claim(store).job.id).threads == 8


def test_three_crashes_in_a_row_fail_a_run_and_other_stops_do_not_count(store):
    (run_id,) = queue_runs(store)
    for cause in ("crash", "shutdown", "pause", "worker_lost", "shutdown"):
        claim(store)
        assert change(store, run_id, interrupt, cause, "").status == "queued"
    claim(store)
    run = change(store, run_id, interrupt, "crash", "It was killed.")
    assert (run.status, run.attempt, run.error.code) == ("failed", 6, "crashed")
    assert run.error.message.endswith("It was killed.")


@pytest.mark.parametrize(
    ("requests", "status"),
    [
        ([pause], "paused"),
        ([cancel], "cancelled"),
        ([pause, cancel], "cancelled"),
        ([pause, resume], "queued"),
    ],
)
def test_a_stopped_attempt_leads_where_its_user_last_asked(store, requests, status):
    (run_id,) = queue_runs(store)
    claim(store)
    for request in requests:
        assert change(store, run_id, request).status == "running"
    assert change(store, run_id, interrupt, "crash", "").status == status


@pytest.mark.parametrize(
    ("is_claimed", "before", "forbidden"),
    [
        (False, [], resume),
        (False, [pause], pause),
        (False, [pause, cancel], resume),
        (True, [], resume),
        (True, [cancel], pause),
        (True, [transitions.succeed], cancel),
    ],
)
def test_a_status_forbids_what_makes_no_sense_in_it(store, is_claimed, before, forbidden):
    (run_id,) = queue_runs(store)
    if is_claimed:
        claim(store)
    for transition in before:
        change(store, run_id, transition)
    with pytest.raises(Conflict, match=f"Run {run_id} cannot be"):
        change(store, run_id, forbidden)
