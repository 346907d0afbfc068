"""A prediction's life in the queue, on both databases, with the test playing the worker."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from sqlalchemy import update

from normlab.errors import Conflict, Invalid, NotFound, Unavailable
from normlab.records import Scores
from normlab.service import ingest, predictions, trash
from normlab.service.queue import claims
from normlab.service.queue.claims import OTHER_PREDICTIONS, SMALL_PREDICTIONS
from normlab.service.store import discards
from normlab.service.store import predictions as stored
from normlab.service.store.columns import now
from normlab.service.store.tables import Prediction, Run
from normlab_workers.supervisor.capacity import Capacity
from tests.queue.test_lifecycle import EXPIRED, assert_fenced_out
from tests.support.stores import PLENTY, claim, queue_runs


@pytest.fixture
def run_id(store):
    """Of a run that is training, and has a checkpoint."""
    queue_runs(store)
    lease = claim(store)
    with store.database.writing() as session:
        ingest.keep_checkpoint(
            session, lease.hold(session), ["best"], step=1, scores=Scores(), folder="", files=[]
        )
    return lease.job.id


def submit(service, run_id, content=b"1,2", key=None):
    upload = Path(tempfile.mkdtemp(dir=service.settings.data_dir))
    (upload / stored.INPUT_FILE).write_bytes(content)
    return predictions.submit(service, run_id, upload, predictions.PredictionRequest(), key)


def read(service, prediction_id):
    with service.database.reading() as session:
        return predictions.describe(session, [stored.find_prediction(session, prediction_id)])[0]


def change(service, prediction_id, **values):
    with service.database.writing() as session:
        session.execute(update(Prediction).filter_by(id=prediction_id).values(**values))


def folders(service):
    return service.storage.names(stored.PREDICTIONS_FOLDER)


def test_racing_workers_claim_each_prediction_once(store, run_id):
    ids = [submit(store, run_id) for _ in range(20)]

    def drain(_):
        return [lease.job.id for lease in iter(lambda: claim(store, SMALL_PREDICTIONS), None)]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(each for claimed in pool.map(drain, range(4)) for each in claimed) == ids


def test_a_large_file_holds_up_no_small_one_and_a_small_one_waits_only_briefly(store, run_id):
    large = submit(store, run_id, b"1" * (claims.SMALL_INPUT_BYTES + 1))
    small, patient = submit(store, run_id), submit(store, run_id)
    change(store, patient, created_at=now(600))

    assert [claim(store, queue).job.id for queue in (SMALL_PREDICTIONS, OTHER_PREDICTIONS)] == [small, large]
    assert claim(store, OTHER_PREDICTIONS) is None
    change(store, patient, created_at=now(-claims.SMALL_INPUT_PATIENCE_SECONDS - 1))
    assert claim(store, OTHER_PREDICTIONS).job.id == patient


def test_a_lost_prediction_starts_again_until_it_has_been_lost_three_times(store, run_id):
    prediction_id = submit(store, run_id)
    for status in ("queued", "queued", "failed"):
        stale = claim(store, SMALL_PREDICTIONS, seconds=EXPIRED)
        store.reconciler.reconcile()
        assert read(store, prediction_id).status == status
        assert_fenced_out(store, stale)
    assert read(store, prediction_id).error.code == "crashed"


def test_cancelling_removes_the_data_or_asks_the_worker_to_stop(store, run_id):
    running, queued = submit(store, run_id), submit(store, run_id)
    lease = claim(store, SMALL_PREDICTIONS)
    assert "none is running" in read(store, queued).waiting_for
    for each in (running, queued):
        predictions.cancel(store, each)

    with store.database.reading() as session:
        assert lease.stop_request(session) == "cancel"
        assert store.storage.names(session.get(Prediction, queued).folder) == []
    with pytest.raises(Conflict, match="its status is cancelled"):
        predictions.cancel(store, queued)


def test_a_key_queues_a_prediction_once(store, run_id):
    first = submit(store, run_id, key="k")
    assert (submit(store, run_id, key="k"), len(folders(store))) == (first, 1)
    with pytest.raises(Invalid, match=f"used for prediction {first}"):
        submit(store, run_id, b"other", key="k")


def test_a_full_queue_and_a_run_without_a_checkpoint_refuse(store, run_id):
    limited = replace(store, settings=store.settings.model_copy(update={"max_queued_predictions": 1}))
    submit(limited, run_id)
    with pytest.raises(Unavailable, match="NORMLAB_MAX_QUEUED_PREDICTIONS"):
        submit(limited, run_id)
    with pytest.raises(Conflict, match="no checkpoint, and its status is queued"):
        submit(store, *queue_runs(store))
    assert len(folders(store)) == 1


def test_the_sweep_removes_what_has_expired_and_the_rest_goes_with_its_run(store, run_id):
    old, recent, waiting = (submit(store, run_id) for _ in range(3))
    for each, hours in ((old, 24.1), (recent, 23.9)):
        change(store, each, status="cancelled", finished_at=now(-3600 * hours))

    def sweep():
        stored.discard_expired(store.database)
        discards.remove_due(store.database, store.storage)
        return len(folders(store))

    assert (sweep(), read(store, recent).status, read(store, waiting).status) == (2, "cancelled", "queued")
    with pytest.raises(NotFound, match="expired"):
        read(store, old)

    trash.delete_run(store, run_id)
    assert folders(store) == []


def test_a_large_prediction_takes_what_is_free_and_never_waits_for_a_run():
    def allocate_after(runs, gpus):
        capacity = Capacity(cores=4, gpus=gpus, max_cpu_runs=8, memory_bytes=PLENTY)
        for threads in runs:
            queue = next(queue for queue, _ in capacity.openings() if queue.table is Run)
            capacity.allocate(
                queue, Run(threads=threads, ranks=1, cpu_memory_bytes=0, gpu_host_memory_bytes=0)
            )
        assert {SMALL_PREDICTIONS, OTHER_PREDICTIONS} <= {queue for queue, _ in capacity.openings()}
        allocation = capacity.allocate(OTHER_PREDICTIONS, Prediction())
        assert OTHER_PREDICTIONS not in {queue for queue, _ in capacity.openings()}
        return allocation.gpus, allocation.cores

    assert allocate_after([1], gpus=[0, 1]) == ((1,), 0)
    assert allocate_after([1], gpus=[]) == ((), 3)
    assert allocate_after([4], gpus=[]) == ((), 1)
