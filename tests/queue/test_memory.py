"""Runs go only where their estimated memory fits."""

import pytest

from normlab.service.describe import describe_run
from normlab.service.queue.claims import SMALL_PREDICTIONS, any_waits, cpu_runs, gpu_runs, next_fits
from normlab.service.store import workers
from normlab.service.store.tables import Prediction, Run
from normlab_workers.supervisor import memory
from normlab_workers.supervisor.capacity import Capacity
from tests.support.specs import tiny_spec
from tests.support.stores import claim, queue_runs, read

GB = 10**9
# Its activations take several gigabytes.
LARGE = [{"type": "conv", "channels": 64, "padding": 128}, "global_avg_pool", "linear"]


def test_validation_shows_the_largest_estimate_and_leaves_out_what_a_gpu_holds(api):
    def estimate(**fields):
        return api.post("/experiments/validate", json=tiny_spec(layers=LARGE, **fields)).json()[
            "memory_bytes"
        ]

    one_activation = 64 * 64 * 262**2 * 4
    assert 2 * one_activation < estimate() == estimate(sweep={"training.batch_size": [2, 64, 4]})
    assert estimate(resources={"device": "cuda"}) == estimate(
        resources={"device": "cuda"}, training={"batch_size": 999}
    )
    assert (
        api.post("/experiments", json=tiny_spec(layers=LARGE)).json()["runs"][0]["memory_bytes"] == estimate()
    )


def test_a_worker_takes_only_what_fits_beside_its_other_runs(store):
    first, second = queue_runs(store, 2, layers=LARGE, resources={"threads": 1})
    queue_runs(store)
    capacity = Capacity(8, [], max_cpu_runs=8, memory_bytes=read(store, first).memory_bytes + GB)

    def start():
        *_, (queue, free) = capacity.openings()
        lease = claim(store, queue, free, free_memory=capacity.free_memory())
        return lease and (lease.job.id, capacity.allocate(queue, lease.job))

    run_id, allocation = start()
    assert (run_id, start()) == (first, None)  # The small run would fit, but does not overtake.
    capacity.release(allocation)
    assert [start()[0], start()[0]] == [second, second + 1]


def test_a_run_that_fits_no_worker_says_so_and_holds_up_no_other(store):
    (large,), (small,) = queue_runs(store, layers=LARGE), queue_runs(store)

    def waiting_for(**worker):
        with store.database.writing() as session:
            workers.announce(session, "only", cores=2, memory_bytes=3 * GB, devices=[], seconds=60, **worker)
            return describe_run(session, session.get_one(Run, large)).waiting_for

    assert "GB of memory: the most that one has is 3.0 GB" in waiting_for(gpus=0)
    assert claim(store, cpu_runs(cores=2, gpus=0, memory_bytes=3 * GB)).job.id == small
    with store.database.reading() as session:
        assert [any_waits(session, gpus, 3 * GB) for gpus in (0, 1)] == [False, True]
    assert waiting_for(gpus=1) is None
    assert claim(store, gpu_runs(cores=2, gpus=1, memory_bytes=3 * GB)).job.id == large


@pytest.mark.parametrize(
    ("limit", "is_binding"), [("1000000\n", True), ("max\n", False), (str(2**63), False)]
)
def test_a_containers_limit_counts_as_the_machines_memory(tmp_path, monkeypatch, limit, is_binding):
    monkeypatch.setattr(memory, "LIMIT_FILES", [tmp_path / "memory.max"])
    whole_machine = memory.usable_memory()
    (tmp_path / "memory.max").write_text(limit)
    assert memory.usable_memory() == (850_000 if is_binding else whole_machine)


def test_a_prediction_starts_however_much_memory_is_free(store):
    (run_id,) = queue_runs(store)
    with store.database.writing() as session:
        fields = {"input_name": "", "input_bytes": 1, "input_sha256": "", "options": {}, "format": "csv"}
        session.add(Prediction(run_id=run_id, ref="best", keep_seconds=1, folder="", **fields))
        assert all(next_fits(session, SMALL_PREDICTIONS, 1, free) for free in (-GB, 0, 1000 * GB))
