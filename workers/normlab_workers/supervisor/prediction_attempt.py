"""An attempt at a prediction. It keeps nothing until it has every row, so no row is lost or doubled."""

import logging
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sqlalchemy.orm import Session

from normlab.datasets.options import ReadingOptions
from normlab.records import WEIGHTS_FILE, InterruptionCause, PredictionError, StoredFile
from normlab.service.context import Service
from normlab.service.predictions import GENERATING
from normlab.service.queue import prediction_transitions as transitions
from normlab.service.store import predictions
from normlab.service.store.checkpoints import find_checkpoint
from normlab.service.store.files import describe_files
from normlab.service.store.tables import Checkpoint, Prediction
from normlab_workers.protocol import (
    Logged,
    Outcome,
    Predict,
    Predicted,
    PredictionFailed,
    Report,
    RowsPredicted,
)
from normlab_workers.supervisor.attempt import Attempt, CannotBegin
from normlab_workers.supervisor.capacity import Allocation
from normlab_workers.supervisor.inbox import Exited
from normlab_workers.supervisor.journal import Journal

logger = logging.getLogger(__name__)


class PredictionAttempt(Attempt[Prediction]):
    def __init__(self, service: Service, prediction: Prediction, worker_stopping: threading.Event) -> None:
        super().__init__(service, prediction, worker_stopping)
        self._journal = Journal(service, self._lease, self._watch.out_of_time)

    def _prepare(self, allocation: Allocation, folder: Path) -> Predict:
        job, gpu = self._job, next(iter(allocation.gpus), None)
        data = StoredFile(name=predictions.INPUT_FILE, size=job.input_bytes, sha256=job.input_sha256)
        if not self._fetch(predictions.input_folder(job), data, folder):
            raise _damaged("The data", "Send it again.")
        self._fetch_weights(folder, "cpu" if gpu is None else f"cuda:{gpu}")
        generates = job.options == GENERATING
        return Predict(
            weights=folder / WEIGHTS_FILE,
            data=folder / data.name,
            name=job.input_name,
            options=ReadingOptions() if generates else ReadingOptions(**job.options),
            generates=generates,
            format=job.format,
            limits=self._service.settings,
            work_folder=folder / "work",
            gpu=gpu,
            threads=max(allocation.cores, 1),
        )

    def _fetch_weights(self, folder: Path, device: str) -> None:
        """A run that is training may replace its checkpoint meanwhile. The new one is fetched then."""

        def begin(session: Session, prediction: Prediction) -> Checkpoint:
            checkpoint = find_checkpoint(session, prediction.run_id, prediction.ref)
            prediction.step, prediction.device = checkpoint.step, device
            return checkpoint

        tried = None
        while (checkpoint := self._journal.write(begin)).folder != tried:
            weights = next(file for file in checkpoint.files if file.name == WEIGHTS_FILE)
            if self._fetch(tried := checkpoint.folder, weights, folder):
                return
        raise _damaged(f"The checkpoint {checkpoint.ref}", "Restore it, or run the run again.")

    def _fetch(self, stored: str, file: StoredFile, folder: Path) -> bool:
        return self._journal.patiently(lambda: self._service.storage.get_whole(stored, file, folder))

    def _record(self, events: Sequence[Report]) -> None:
        def advance(prediction: Prediction, rows: RowsPredicted) -> None:
            prediction.rows_done, prediction.rows = rows.done, rows.total

        for event in events:
            if isinstance(event, RowsPredicted):
                self._change(partial(advance, rows=event))
            elif isinstance(event, Logged):
                logger.warning("%s %s", self._job.log_label, event.message)

    def _leaves_process_sound(self, outcome: Outcome) -> bool:
        return not isinstance(outcome, PredictionFailed) or outcome.error.code in ("invalid", "too_large")

    def _conclude(self, outcome: Outcome) -> Prediction:
        if isinstance(outcome, PredictionFailed):
            return self._change(lambda prediction: transitions.fail(prediction, outcome.error))
        assert isinstance(outcome, Predicted)
        (result,) = describe_files(outcome.folder)
        target = predictions.result_folder(self._job)
        self._journal.patiently(lambda: self._service.storage.put(outcome.folder, target))
        return self._change(lambda prediction: transitions.succeed(prediction, outcome.summary, result))

    def _interrupt(self, cause: InterruptionCause, explanation: str) -> Prediction:
        return self._change(lambda prediction: transitions.interrupt(prediction, cause, explanation))

    def _explain(self, exited: Exited) -> str:
        return exited.explain("predicting", "file")

    def _tidy(self) -> None:
        with self._service.database.reading() as session:
            prediction = session.get(Prediction, self._job.id)
        if prediction is not None:
            predictions.remove_all_but_result(self._service.storage, prediction)


def _damaged(what: str, remedy: str) -> CannotBegin:
    error = PredictionError(code="damaged", message=f"{what} is missing from storage or damaged. {remedy}")
    return CannotBegin(PredictionFailed(error=error))
