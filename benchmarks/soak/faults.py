"""What goes wrong. Each fault is over, or its process is starting again, when its function returns."""

import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
import psycopg
import redis

from tests.support.cluster import Cluster
from tests.support.live import Command, kill
from tests.support.waiting import eventually

LEASE_SECONDS = 5
Fault = Callable[[Cluster, random.Random], None]

# A job that crashes three times in a row fails, as it is meant to. So a third attempt is left alone.
BUSY_WORKERS = """
    SELECT worker FROM (
        SELECT worker, attempt, 'run' AS kind FROM runs WHERE status = 'running' AND kind <> 'tracked'
        UNION ALL SELECT worker, attempt, 'run' FROM seats WHERE rank > 0 AND lease_expires_at IS NOT NULL
            AND (run_id, attempt) IN (SELECT id, attempt FROM runs WHERE status = 'running')
        UNION ALL SELECT worker, attempt, 'prediction' FROM predictions WHERE status = 'running'
    ) AS jobs GROUP BY worker HAVING max(attempt) < 3 AND bool_or(kind = %s)
"""


def worker_with(kind: str, cluster: Cluster, chance: random.Random) -> Command:
    """One that has a run, or a prediction, in hand."""
    url = cluster.service.environment["NORMLAB_DATABASE_URL"]

    def busy() -> list[Command]:
        names = [name for (name,) in database.execute(BUSY_WORKERS, [kind])]
        # A worker that was killed holds its leases for a while.
        return [each for each in cluster.workers if _present_name(each) in names]

    with psycopg.connect(url, autocommit=True) as database:
        return chance.choice(eventually(busy, f"a worker with a {kind}"))


def _present_name(worker: Command) -> str:
    since_its_start = worker.log().rpartition(RESTARTED)[2]
    return since_its_start.partition(" is ready")[0].rpartition("Worker ")[2]


RESTARTED = "Started again by the soak benchmark.\n"


def _start_again(worker: Command) -> None:
    with worker.log_path.open("a") as log:
        log.write(RESTARTED)
    worker.start()


@contextmanager
def _frozen(processes: list[psutil.Process]) -> Iterator[None]:
    def send(number: signal.Signals) -> None:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


def kill_training(cluster: Cluster, chance: random.Random) -> None:
    worker = worker_with("run", cluster, chance)
    kill([*worker.family("normlab_workers.process"), *worker.family("count.py")])


def kill_predicting(cluster: Cluster, chance: random.Random) -> None:
    kill(worker_with("prediction", cluster, chance).family("normlab_workers.process.predictions"))


def kill_worker(cluster: Cluster, chance: random.Random) -> None:
    (worker := worker_with("run", cluster, chance)).kill()
    _start_again(worker)


def stop_worker(cluster: Cluster, chance: random.Random) -> None:
    (worker := worker_with("run", cluster, chance)).stop()
    _start_again(worker)


def freeze_worker_past_its_lease(cluster: Cluster, chance: random.Random) -> None:
    with _frozen(worker_with("run", cluster, chance).family()):
        time.sleep(LEASE_SECONDS + 1.5)


def kill_api(cluster: Cluster, _: random.Random) -> None:
    cluster.service.kill()
    cluster.service.start()


def kill_redis(cluster: Cluster, _: random.Random) -> None:
    cluster.redis.process.send_signal(signal.SIGKILL)
    cluster.redis.process.wait()
    cluster.redis.start()


def empty_redis(cluster: Cluster, _: random.Random) -> None:
    with redis.Redis.from_url(cluster.redis.url()) as client:
        client.flushall()


def restart_postgres(cluster: Cluster, _: random.Random) -> None:
    cluster.postgres.stop()
    cluster.postgres.start()


def freeze_postgres(cluster: Cluster, chance: random.Random) -> None:
    server = psutil.Process(cluster.postgres.process.pid)
    with _frozen([server, *server.children()]):
        time.sleep(chance.uniform(0.2, 1))


def cut_database_connections(cluster: Cluster, _: random.Random) -> None:
    with psycopg.connect(cluster.postgres.url()) as database:
        database.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname <> 'postgres'")


# Of every 100. Those that start a process anew take seconds, and the others hardly any time.
SHARES: dict[Fault, int] = {
    kill_training: 7,
    kill_predicting: 4,
    kill_worker: 4,
    stop_worker: 1,
    freeze_worker_past_its_lease: 2,
    kill_api: 5,
    kill_redis: 10,
    empty_redis: 7,
    restart_postgres: 12,
    freeze_postgres: 8,
    cut_database_connections: 40,
}


def deal(count: int, chance: random.Random) -> list[Fault]:
    """One of each kind first, so that a short trial has them all."""
    rest = [fault for fault, share in SHARES.items() for _ in range(share - 1)]
    faults: list[Fault] = []
    while len(faults) < count:
        faults += [*chance.sample(list(SHARES), len(SHARES)), *chance.sample(rest, len(rest))]
    return faults[:count]
