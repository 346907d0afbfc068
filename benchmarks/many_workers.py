"""One PostgreSQL under 200 simulated workers: `python -m benchmarks.many_workers [--workers 200]`.

Each is a thread with its own connections, which asks what a worker with one run asks, and trains nothing.
First they all claim from one queue. Then each activity is timed alone, in the server's CPU time, while
all of them hold a run.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from sqlalchemy import text

from benchmarks.claims import MEMORY, QUEUE, fill
from normlab.records import Series
from normlab.schema.events import Progress
from normlab.service import ingest, tuning
from normlab.service.context import Service
from normlab.service.queue import claims, nodes, transitions
from normlab.service.queue.leases import Lease
from normlab.service.store import workers
from normlab.service.store.tables import Run
from normlab.settings import Settings
from normlab.web.serve import migrate
from tests.support.servers import Postgres

QUEUED, LONG, CALLS = 5000, 3600, 100
AT_ONCE = 16  # With more, this process would be the limit, and its transactions would time out.
QUEUES = QUEUE, claims.gpu_runs(2, 0, MEMORY)


class RoomyPostgres(Postgres):
    def command(self) -> list[object]:
        return [*super().command(), "-c", "max_connections=1000"]

    def cpu_seconds(self) -> float:
        server, seconds = psutil.Process(self.process.pid), 0.0
        for process in (server, *server.children()):
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])
        return seconds


class Worker:
    def __init__(self, settings: Settings, name: str) -> None:
        self.service, self.name, self.step = Service.open(settings), name, 0
        self.database, self.claimed, self.misses = self.service.database, list[int](), 0

    def announce(self) -> None:
        with self.database.writing() as session:
            facts = {"cores": 2, "gpus": 0, "memory_bytes": MEMORY, "devices": [], "node_group": "alike"}
            workers.announce(session, self.name, seconds=LONG, **facts)

    def look_for_work(self) -> None:
        with self.database.reading() as session:
            nodes.next_team(session, self.name, QUEUES)
        for queue in (claims.SMALL_PREDICTIONS, claims.OTHER_PREDICTIONS, claims.EXPORTS):
            with self.database.reading() as session:
                claims.next_fits(session, queue, 1, MEMORY)

    def claim(self) -> None:
        while True:
            with self.database.reading() as session:
                claims.next_fits(session, QUEUE, 2, MEMORY)
            with self.database.writing() as session:
                if run := claims.claim(session, QUEUE, 2, MEMORY, self.name, LONG):
                    break
            self.misses += 1
        self.lease = Lease(run, LONG)
        self.claimed.append(run.id)

    def look_for_a_stop(self) -> None:
        with self.database.reading() as session:
            self.lease.stop_request(session)

    def report(self) -> None:
        steps = list(range(self.step, self.step + 50))
        self.step += 50
        progress = Progress(step=self.step, series={"train/loss": Series(steps=steps, values=steps)})
        with self.database.writing() as session:
            ingest.record(session, self.lease.hold(session), progress)

    def reconcile(self) -> None:
        tuning.advance(self.service)
        self.service.reconciler.reconcile()

    def next_run(self) -> None:
        with self.database.writing() as session:
            run: Run = self.lease.hold(session)
            transitions.succeed(session, run)
        self.claim()


# How often a second a worker with one run of a minute does each.
RATES: dict[Callable[[Worker], None], float] = {
    Worker.look_for_work: 5,
    Worker.look_for_a_stop: 4,
    Worker.report: 2,
    Worker.reconcile: 1,
    Worker.announce: 4 / 30,
    Worker.next_run: 1 / 60,
}


def work_through_three_runs(worker: Worker) -> None:
    worker.announce()
    worker.claim()
    for _ in range(2):
        worker.report()
        worker.next_run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=200)
    count = parser.parse_args().workers
    with RoomyPostgres() as server, tempfile.TemporaryDirectory() as scratch:
        migrate(settings := Settings(data_dir=Path(scratch), database_url=server.create_database()))
        fill(service := Service.open(settings), QUEUED)
        team = [Worker(settings, f"worker-{index}") for index in range(count)]
        began = time.perf_counter()
        with ThreadPoolExecutor(AT_ONCE) as threads:
            list(threads.map(work_through_three_runs, team))
        claimed = Counter(run_id for worker in team for run_id in worker.claimed)
        with service.database.reading() as session:
            connections = session.scalar(text("SELECT sum(numbackends) FROM pg_stat_database"))
        print(
            f"{claimed.total()} claims in {time.perf_counter() - began:.0f} s, "
            f"{claimed.total() - len(claimed)} of them twice, {sum(each.misses for each in team)} retried. "
            f"{connections} connections.\n"
        )
        print(f"| Activity | A second, each | Server's CPU, ms | Cores for {count} |\n" + "| --- " * 4 + "|")
        for activity, rate in RATES.items():
            for _ in range(5):
                activity(team[0])
            before = server.cpu_seconds()
            for _ in range(CALLS):
                activity(team[0])
            seconds = (server.cpu_seconds() - before) / CALLS
            name = activity.__name__.replace("_", " ").capitalize()
            print(f"| {name} | {rate:.2g} | {seconds * 1e3:.2f} | {seconds * rate * count:.2f} |", flush=True)


if __name__ == "__main__":
    main()
