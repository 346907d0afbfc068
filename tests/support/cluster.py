"""An API and workers as processes of their own, on PostgreSQL and Redis."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tests.support.live import Command, LiveService
from tests.support.servers import Postgres, Redis
from tests.support.waiting import eventually

TOKEN = "token-that-no-log-may-show"


@dataclass
class Cluster:
    service: LiveService
    workers: list[Command]
    postgres: Postgres
    redis: Redis

    def wait_for_workers(self):
        def all_listed():
            return len(self.service.get("/workers")["items"]) == len(self.workers)

        eventually(all_listed, self.logs)

    def logs(self):
        return "".join(command.log() for command in (self.service, *self.workers))

    def worker_of(self, run):
        (worker,) = (worker for worker in self.workers if f"Worker {run['worker']} " in worker.log())
        return worker


@contextmanager
def running_cluster(folder, worker_count, **settings):
    """Each worker has one core, and a data folder of its own as it would on another machine."""
    with ExitStack() as stack:
        postgres, redis = stack.enter_context(Postgres()), stack.enter_context(Redis())
        shared = {"database_url": postgres.create_database(), "broker_url": redis.url()}
        shared |= {"storage_url": folder / "files", "worker_cores": 1} | settings
        service = stack.enter_context(LiveService(folder, workers=0, token=TOKEN, **shared))
        workers = [
            stack.enter_context(Command(["worker"], folder / f"{name}.log", data_dir=folder / name, **shared))
            for name in (f"worker-{index}" for index in range(worker_count))
        ]
        cluster = Cluster(service, workers, postgres, redis)
        cluster.wait_for_workers()
        yield cluster
