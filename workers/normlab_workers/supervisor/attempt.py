"""One attempt at a run, from its claim to the end of its lease."""

import logging
import tempfile
import threading
from pathlib import Path

from normlab.records import RunError
from normlab.service.context import Service
from normlab.service.queue.leases import Lease, LeaseLost
from normlab.service.store.checkpoints import remove_unused_folders
from normlab.service.store.tables import Dataset, Run
from normlab.spec import Spec
from normlab_workers.protocol import Failed, Outcome, Stopped, Succeeded, Train
from normlab_workers.supervisor.journal import Abandoned, Journal
from normlab_workers.supervisor.pool import ProcessPool
from normlab_workers.supervisor.process import Exited, TrainingProcess
from normlab_workers.supervisor.recovery import rewind_to_saved_state
from normlab_workers.supervisor.watch import Watch

logger = logging.getLogger(__name__)


class Attempt:
    def __init__(self, service: Service, run: Run, worker_stopping: threading.Event) -> None:
        self._service = service
        self._run = run
        self._label = f"run={run.id} attempt={run.attempt}"
        lease = Lease(run.id, run.attempt, service.settings.lease_seconds)
        self._watch = Watch(service.database, lease, worker_stopping)
        self._journal = Journal(service, lease, self._watch.out_of_time)

    def train(self, pool: ProcessPool, gpus: tuple[int, ...], scratch: Path) -> None:
        logger.info("%s claimed", self._label)
        try:
            with self._watch.watching():
                run = self._conclude(self._outcome(pool, gpus, scratch))
            logger.info("%s %s at step %d", self._label, run.status, run.step)
        except LeaseLost:
            logger.warning("%s is no longer this worker's, and was stopped", self._label)
        except Exception:
            logger.exception("%s could not be concluded; it goes on when its lease expires", self._label)
        self._tidy()

    def _outcome(
        self, pool: ProcessPool, gpus: tuple[int, ...], scratch: Path
    ) -> Outcome | Exited | Exception:
        try:
            made = self._journal.patiently(
                lambda: tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True)
            )
            with made as folder:
                job = self._prepare(gpus, Path(folder))
                with pool.borrow(gpus) as process:
                    process.send(job)
                    with self._watch.steering(process):
                        return self._follow(process)
        except LeaseLost:
            raise
        except Abandoned:
            return Stopped()
        except Exception as error:
            logger.exception("%s could not be supervised", self._label)
            return error

    def _prepare(self, gpus: tuple[int, ...], folder: Path) -> Train:
        assert self._run.threads is not None, "a claim settles the threads"
        stored = self._journal.write(lambda session, run: session.get_one(Dataset, run.dataset).folder)
        work_folder = folder / "work"
        self._journal.patiently(work_folder.mkdir)
        return Train(
            spec=Spec.model_validate(self._run.spec),
            dataset_folder=self._journal.patiently(lambda: self._service.storage.local(stored)),
            work_folder=work_folder,
            resume_folder=rewind_to_saved_state(self._journal, self._service.storage, folder),
            gpus=list(gpus),
            threads=self._run.threads,
        )

    def _follow(self, process: TrainingProcess) -> Outcome | Exited:
        for event in process.events():
            if isinstance(event, Failed) and event.code != "diverged":
                process.kill()  # Whatever went wrong may have left it unsound.
            if isinstance(event, Outcome | Exited):
                return event
            self._journal.record(event)
        raise AssertionError("events end with the process's exit")

    def _conclude(self, outcome: Outcome | Exited | Exception) -> Run:
        match outcome:
            case Succeeded():
                return self._journal.succeed(outcome)
            case Failed():
                return self._journal.fail(
                    RunError(code=outcome.code, message=outcome.message), outcome.measurements
                )
            case Exception():
                return self._journal.interrupt("crash", f"The worker met {type(outcome).__name__}: {outcome}")
            case Exited() if not self._watch.out_of_time.is_set():
                return self._journal.interrupt("crash", outcome.explain())
            case _ if self._watch.reason == "shutdown":
                return self._journal.interrupt("shutdown", "Its worker was shut down.")
            case _:
                return self._journal.interrupt("pause", "It was paused.")

    def _tidy(self) -> None:
        try:
            remove_unused_folders(
                self._service.database, self._service.storage, self._run.id, self._run.attempt
            )
        except Exception as error:
            logger.warning("%s left files behind: %s", self._label, error)
