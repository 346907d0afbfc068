"""An attempt at adding model.onnx to a checkpoint of a run that has finished."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import update
from sqlalchemy.orm import Session

from normlab.records import WEIGHTS_FILE, InterruptionCause, PredictionError
from normlab.service.context import Service
from normlab.service.queue import prediction_transitions as transitions
from normlab.service.queue.transitions import set_status
from normlab.service.store.checkpoints import find_checkpoint, remove_unused_folders
from normlab.service.store.files import describe_files
from normlab.service.store.tables import Checkpoint, Export
from normlab_workers.protocol import Exported, ExportOnnx, Logged, Outcome, PredictionFailed, Report
from normlab_workers.supervisor.attempt import Attempt, CannotBegin
from normlab_workers.supervisor.capacity import Allocation
from normlab_workers.supervisor.inbox import Exited
from normlab_workers.supervisor.journal import Journal

logger = logging.getLogger(__name__)


class ExportAttempt(Attempt[Export]):
    _checkpoint: Checkpoint

    def __init__(self, service: Service, export: Export, worker_stopping: threading.Event) -> None:
        super().__init__(service, export, worker_stopping)
        self._journal = Journal(service, self._lease, self._watch.out_of_time)

    def _prepare(self, allocation: Allocation, folder: Path) -> ExportOnnx:
        self._checkpoint = self._journal.write(
            lambda session, job: find_checkpoint(session, job.run_id, job.ref)
        )
        weights = next(file for file in self._checkpoint.files if file.name == WEIGHTS_FILE)
        storage = self._service.storage
        if not self._journal.patiently(lambda: storage.get_whole(self._checkpoint.folder, weights, folder)):
            error = PredictionError(
                code="damaged", message="Its weights are missing from storage or damaged."
            )
            raise CannotBegin(PredictionFailed(error=error))
        return ExportOnnx(weights=folder / WEIGHTS_FILE, work_folder=folder / "work")

    def _record(self, events: Sequence[Report]) -> None:
        for event in events:
            if isinstance(event, Logged):
                logger.warning("%s %s", self._job.log_label, event.message)

    def _leaves_process_sound(self, outcome: Outcome) -> bool:
        return isinstance(outcome, Exported)

    def _conclude(self, outcome: Outcome) -> Export:
        if isinstance(outcome, PredictionFailed):
            return self._change(lambda job: transitions.fail(job, outcome.error))
        assert isinstance(outcome, Exported)
        folder, files = self._checkpoint.folder, [*self._checkpoint.files, *describe_files(outcome.folder)]

        def succeed(session: Session, job: Export) -> Export:
            session.execute(
                update(Checkpoint).filter_by(run_id=job.run_id, folder=folder).values(files=files)
            )
            set_status(job, "succeeded")
            return job

        self._journal.write(lambda *_: None)  # Attempts share this folder, so only with a fresh lease.
        self._journal.patiently(lambda: self._service.storage.put(outcome.folder, folder))
        return self._journal.write(succeed)

    def _interrupt(self, cause: InterruptionCause, explanation: str) -> Export:
        return self._change(lambda job: transitions.interrupt(job, cause, explanation))

    def _explain(self, exited: Exited) -> str:
        return exited.explain("exporting", "network")

    def _tidy(self) -> None:
        """In case its run was deleted meanwhile."""
        remove_unused_folders(
            self._service.database, self._service.storage, self._job.run_id, up_to_attempt=0
        )
