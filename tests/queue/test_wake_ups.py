import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from normlab.service.queue.broker import Broker
from normlab.service.store import workers
from normlab.service.store.workers import queue_name
from tests.support.stores import PLENTY, claim, queue_runs

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


def announce(store, name, gpus=0, seconds=60):
    Broker(store.settings).declare(queue_name(gpus))
    with store.database.writing() as session:
        workers.announce(session, name, cores=2, gpus=gpus, memory_bytes=PLENTY, devices=[], seconds=seconds)


def take_wake_ups(store, gpus):
    with Broker(store.settings).celery.connection_for_read() as connection:
        channel = connection.default_channel
        return len(list(iter(lambda: channel.basic_get(queue_name(gpus), no_ack=True), None)))


def test_each_idle_worker_that_could_take_a_waiting_run_is_woken(store):
    for name in ("idle", "idle too", "busy"):
        announce(store, name)
    announce(store, "one GPU", gpus=1)
    announce(store, "two GPUs", gpus=2)
    announce(store, "dead", seconds=-1)

    def woken():
        store.reconciler.reconcile()
        return [take_wake_ups(store, gpus) for gpus in (0, 1, 2)]

    assert woken() == [0, 0, 0]
    queue_runs(store, resources={"device": "cuda", "ranks": 2})
    assert woken() == [0, 0, 1]
    queue_runs(store, 2)
    claim(store, worker="busy")
    assert woken() == [2, 1, 1]


def test_the_embedded_broker_is_declared_once_and_does_not_grow(store):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: Broker(store.settings).declare(queue_name(0)), range(4)))
    for _ in range(5):
        Broker(store.settings).wake_up(queue_name(0))
        assert take_wake_ups(store, 0) == 1

    with closing(sqlite3.connect(store.settings.data_dir / "broker.sqlite")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        assert database.execute("SELECT count(*) FROM kombu_message").fetchone() == (1,)
