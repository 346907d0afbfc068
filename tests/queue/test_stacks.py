from concurrent.futures import ThreadPoolExecutor

import pytest

from normlab.service.queue import claims, transitions
from normlab.service.queue.stacks import LARGEST_STACK, added_memory, claim_companions, is_hoarding
from normlab.service.store import workers
from tests.queue.test_claims import LARGE
from tests.support.stores import PLENTY, change, queue_runs, read

STEPS = 200
CPU_RUNS = claims.cpu_runs(cores=2, gpus=0, memory_bytes=PLENTY)


def announce(store, cores, name="worker", gpus=0, memory_bytes=PLENTY):
    with store.database.writing() as session:
        workers.announce(
            session, name, cores=cores, gpus=gpus, memory_bytes=memory_bytes, devices=[], seconds=600
        )


def claim_stack(store, free_memory=PLENTY):
    with store.database.writing() as session:
        first = claims.claim(session, CPU_RUNS, 2, free_memory, "worker", 60)
        runs = [first, *claim_companions(session, CPU_RUNS, first, False, free_memory, 60)] if first else []
        return [run.id for run in runs]


def drain(store):
    return list(iter(lambda: claim_stack(store), []))


@pytest.mark.parametrize(
    ("runs", "cores", "sizes"),
    [(10, (1, 2), [4, 3, 3]), (2, (2,), [1, 1]), (LARGEST_STACK + 2, (1,), [LARGEST_STACK, 2])],
)
def test_runs_are_shared_out_among_all_idle_cores(store, runs, cores, sizes):
    for index, count in enumerate(cores):
        announce(store, count, f"worker-{index}")
    run_ids = queue_runs(store, runs, steps=STEPS)
    stacks = drain(store)
    assert [run_id for stack in stacks for run_id in stack] == run_ids
    assert [read(store, stack[-1]).stack_size for stack in stacks] == list(map(len, stacks)) == sizes


def test_the_only_idle_core_leaves_a_part_for_the_busy_one(store):
    announce(store, 2)
    queue_runs(store)
    claim_stack(store)
    queue_runs(store, 9, steps=STEPS)
    assert len(claim_stack(store)) == 5


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({"sweep": {"training.optimizer.lr": [0.1, 0.2]}}, [4]),
        ({"sweep": {"training.batch_size": [4, 8]}}, [2, 2]),
        ({"sweep": {"network.norm": ["batch_norm", "layer_norm"]}}, [2, 2]),
        ({"sweep": {"priority": [0, 1]}}, [2, 2]),
        ({"resources": {"stack": False}}, [1, 1]),
        ({"resources": {"ranks": 2}}, [1, 1]),
        ({"training": {"precision": "bfloat16"}}, [1, 1]),
        ({"layers": LARGE}, [1, 1]),
        ({"steps": 20}, [1, 1]),
    ],
)
def test_only_small_runs_with_steps_of_one_shape_are_stacked(store, fields, sizes):
    announce(store, 1)
    queue_runs(store, 2, **{"steps": STEPS} | fields)
    assert list(map(len, drain(store))) == sizes


def test_a_stack_takes_no_more_memory_than_is_free(store):
    announce(store, 1)
    run = read(store, queue_runs(store, 5, steps=STEPS)[0])
    assert len(claim_stack(store, run.cpu_memory_bytes + 2 * added_memory(run) + 1)) == 3


def test_a_run_that_crashed_goes_on_alone_and_the_others_together(store):
    announce(store, 1)
    run_ids = queue_runs(store, 4, steps=STEPS)
    assert drain(store) == [run_ids]
    for run_id, cause in zip(run_ids, ["crash", "shutdown", "crash", "shutdown"], strict=True):
        change(store, run_id, transitions.interrupt, cause, "")
    assert drain(store) == [run_ids[:1], run_ids[1::2], run_ids[2:3]]
    assert read(store, run_ids[0]).stack_size == 1


@pytest.mark.parametrize(
    ("seconds_left", "waiting", "spare_memory", "other_worker", "expected"),
    [
        ((60, 60), 0, 0, {}, True),
        ((60, 60), 0, PLENTY, None, True),
        ((60, 60), 0, 0, None, False),
        ((60, 60), 1, PLENTY, {}, False),
        ((60, 5), 0, PLENTY, {}, False),
        ((60, 60), 0, 0, {"memory_bytes": 1}, False),
        ((60, 60), 0, 0, {"gpus": 1}, False),
    ],
)
def test_a_stack_hoards_if_it_is_long_and_a_like_place_has_nothing_to_do(
    store, seconds_left, waiting, spare_memory, other_worker, expected
):
    announce(store, 1)
    queue_runs(store, 2, steps=STEPS)
    run_ids = claim_stack(store)
    for run_id, seconds in zip(run_ids, seconds_left, strict=True):
        change(store, run_id, lambda _, run, left: setattr(run, "seconds_left", left), seconds)
    if waiting:
        queue_runs(store, waiting)
    if other_worker is not None:
        announce(store, 1, "other", **other_worker)
    stack = [read(store, run_id) for run_id in run_ids]
    with store.database.reading() as session:
        assert is_hoarding(session, CPU_RUNS, stack, False, spare_memory) is expected


def test_racing_workers_claim_each_run_once(store):
    announce(store, 24)
    run_ids = queue_runs(store, 120, steps=STEPS)
    with ThreadPoolExecutor(6) as pool:
        stacks = [stack for each in pool.map(drain, [store] * 6) for stack in each]
    assert sorted(run_id for stack in stacks for run_id in stack) == run_ids
    assert max(map(len, stacks)) > 1
