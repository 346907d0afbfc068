from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import event

from normlab.service.queue.claims import cpu_runs, gpu_runs
from normlab.service.store import workers
from tests.support.stores import PLENTY, claim, queue_runs, read

LARGE = [{"type": "flatten"}, {"type": "linear", "features": 20_000}, {"type": "linear"}]


def drain(store, queue=None, free=64):
    return [lease.job.id for lease in iter(lambda: claim(store, queue, free), None)]


def test_racing_workers_claim_each_run_once(store):
    run_ids = queue_runs(store, 120)
    with ThreadPoolExecutor(6) as pool:
        claimed = [run_id for each in pool.map(drain, [store] * 6) for run_id in each]
    assert sorted(claimed) == run_ids


def test_runs_go_by_priority_and_then_by_age(store):
    low, usual, high = (queue_runs(store, 2, priority=priority) for priority in (-1, 0, 5))
    assert drain(store) == high + usual + low


def test_a_run_goes_only_to_a_worker_that_has_its_devices_and_holds_up_no_other(store):
    def queued(**resources):
        return queue_runs(store, resources=resources)[0]

    four_gpus, one_gpu = queued(device="cuda", ranks=4), queued(device="cuda")
    cpu, either, wide = queued(device="cpu"), queued(device="auto"), queued(device="auto", ranks=4)

    assert drain(store, gpu_runs(cores=8, gpus=2, memory_bytes=PLENTY)) == [one_gpu, either]
    assert drain(store, cpu_runs(cores=8, gpus=2, memory_bytes=PLENTY)) == [cpu, wide]
    assert drain(store, cpu_runs(cores=8, gpus=0, memory_bytes=PLENTY)) == []
    assert drain(store, gpu_runs(cores=8, gpus=4, memory_bytes=PLENTY)) == [four_gpus]


def test_small_runs_do_not_overtake_one_that_needs_every_core(store):
    (large,), (small,) = queue_runs(store, layers=LARGE), queue_runs(store)
    assert claim(store, free=1) is None
    assert [claim(store, free=2).job.id, claim(store, free=1).job.id] == [large, small]


@pytest.mark.parametrize(
    ("fields", "threads"),
    [
        ({}, 1),
        ({"layers": LARGE}, 8),
        ({"layers": LARGE, "resources": {"ranks": 3}}, 2),
        ({"resources": {"threads": 12}}, 12),
    ],
)
def test_threads_are_settled_by_the_spec_and_the_workers_cores(store, fields, threads):
    queue_runs(store, **fields)
    assert (
        read(store, claim(store, cpu_runs(cores=8, gpus=0, memory_bytes=PLENTY), free=8).job.id).threads
        == threads
    )


def test_a_worker_that_is_late_to_announce_itself_survives_anothers_clearing_up(store):
    if store.database.engine.name == "sqlite":
        pytest.skip("SQLite has one writer at a time")

    def announce(name, seconds=60, meanwhile=lambda *_: None):
        with store.database.writing() as session:
            event.listen(session, "before_flush", meanwhile, once=True)
            workers.announce(session, name, cores=2, gpus=0, memory_bytes=PLENTY, devices=[], seconds=seconds)

    announce("late", seconds=-1)
    announce("late", meanwhile=lambda *_: announce("punctual"))

    with store.database.reading() as session:
        assert [worker.name for worker in workers.list_workers(session)] == ["late", "punctual"]
