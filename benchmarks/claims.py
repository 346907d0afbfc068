"""What a claim takes with 1,000 and with 100,000 runs of 50 people in the queue, on both databases.

python -m benchmarks.claims
"""

import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from sqlalchemy import insert, select, text

from normlab.service import experiments
from normlab.service.context import Service
from normlab.service.queue import claims, transitions
from normlab.service.queue.stacks import claim_companions
from normlab.service.store.tables import Experiment, Run, Table, User
from normlab.settings import Settings
from normlab.web.serve import migrate
from tests.support.servers import Postgres
from tests.support.specs import tiny_spec

PEOPLE, CLAIMS, MEMORY = 50, 60, 10**12
QUEUE = claims.cpu_runs(cores=2, gpus=0, memory_bytes=MEMORY)


def fill(service: Service, runs: int) -> None:
    """Each person has one experiment of copies of a real run."""
    experiments.submit(service, tiny_spec(200))
    table = Table.metadata.tables[Run.__tablename__]
    with service.database.writing() as session:
        row = {
            key: value for key, value in session.execute(select(table)).one()._mapping.items() if key != "id"
        }
        for name in (f"person{number}" for number in range(PEOPLE)):
            session.add(User(name=name, role="member"))
            session.add(experiment := Experiment(name=name, owner=name, spec={}, warnings=[]))
            session.flush()
            session.execute(
                insert(table), [row | {"owner": name, "experiment_id": experiment.id}] * (runs // PEOPLE)
            )
        if service.database.engine.name == "postgresql":
            session.execute(text("ANALYZE"))  # As its autovacuum would.


def claim_seconds(service: Service) -> float:
    """As a worker does it, with a stack's companions. The runs then go back to the queue."""
    began = time.perf_counter()
    with service.database.reading() as session:
        assert claims.next_fits(session, QUEUE, 2, MEMORY)
    with service.database.writing() as session:
        first = claims.claim(session, QUEUE, 2, MEMORY, "worker", 60)
        assert first is not None
        stack = [first, *claim_companions(session, QUEUE, first, False, MEMORY, 60)]
    seconds = time.perf_counter() - began
    with service.database.writing() as session:
        for run in stack:
            transitions.set_status(session.get_one(Run, run.id), "queued")
    return seconds


def measure(runs: int, database_url: str | None) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        migrate(settings := Settings(data_dir=Path(scratch), database_url=database_url))
        with closing((service := Service.open(settings)).database):
            fill(service, runs)
            return statistics.median(claim_seconds(service) for _ in range(CLAIMS))


def main() -> None:
    print("| Median claim | 1,000 queued | 100,000 queued | Ratio |\n| --- | --- | --- | --- |")
    with Postgres() as server:
        for name, new_database in (("SQLite", lambda: None), ("PostgreSQL", server.create_database)):
            few, many = (measure(runs, new_database()) for runs in (1000, 100_000))
            print(f"| {name} | {few * 1e3:.1f} ms | {many * 1e3:.1f} ms | {many / few:.2f} |", flush=True)


if __name__ == "__main__":
    main()
