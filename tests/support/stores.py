"""The same tests on both databases, with the test playing the worker."""

import threading

import pytest

from normlab.service import experiments
from normlab.service.context import Service
from normlab.service.queue import claims
from normlab.service.queue.leases import Lease
from normlab.service.store.tables import Run
from normlab.settings import Settings
from normlab_workers.supervisor.run_journal import RunJournal
from tests.support.specs import tiny_spec

PLENTY = 10**12
"""Of memory, in bytes."""


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, settings):
    """A `Service` that holds `digits` and nothing else."""
    if request.param == "postgresql":
        template = request.getfixturevalue("migrated_database")
        url = request.getfixturevalue("postgres").create_database(template)
        settings = Settings(data_dir=settings.data_dir, database_url=url)
    service = Service.open(settings)
    yield service
    service.database.close()


def queue_runs(service, count=1, **fields):
    experiment_id = experiments.submit(service, tiny_spec(seeds=list(range(count)), **fields))
    with service.database.reading() as session:
        return [run.id for run in session.query(Run).filter_by(experiment_id=experiment_id).order_by(Run.id)]


def claim(service, queue=None, free=2, worker="worker", seconds=60, free_memory=PLENTY):
    """The lease on the next job, or None."""
    with service.database.writing() as session:
        queue = queue or claims.cpu_runs(cores=2, gpus=0, memory_bytes=PLENTY)
        job = claims.claim(session, queue, free, free_memory, worker, seconds)
    return job and Lease(job, seconds)


def journal_of_next_claim(service, **options):
    return RunJournal(service, claim(service, **options), threading.Event())


def change(service, run_id, transition, *arguments):
    with service.database.writing() as session:
        transition(session, session.get_one(Run, run_id, with_for_update=True), *arguments)
    return read(service, run_id)


def read(service, run_id):
    with service.database.reading() as session:
        return session.get_one(Run, run_id)
