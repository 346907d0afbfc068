"""Published models that answer for a few rows at once, in a process that the API keeps beside itself.

A prediction in the queue takes several transactions, polls and copies of files. This takes none,
and stores nothing.
"""

import json
import logging
import shutil
import tempfile
import threading
from contextlib import ExitStack, closing
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from normlab.datasets.options import ReadingOptions
from normlab.errors import Conflict, TooLarge, Unavailable
from normlab.records import WEIGHTS_FILE, PredictionSummary, StoredFile
from normlab.schema.answers import error_of
from normlab.service.context import Service
from normlab.service.scratch import scratch_folder
from normlab.service.store.tables import Checkpoint

if TYPE_CHECKING:
    from normlab_workers.supervisor.pool import ProcessPool

logger = logging.getLogger(__name__)

MODELS_KEPT = 8
LARGEST_MODEL_BYTES = 250_000_000
LONGEST_SECONDS = 120
# The answer is held in memory, and a small file may unpack into a large one.
MOST_CELLS, MOST_UNPACKED_BYTES = 1_000_000, 200_000_000


class DirectPredictions:
    """For one request at a time. The process starts with the first."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._held = ExitStack()
        self._has_torch = find_spec("torch") is not None
        self._copies: dict[str, Path] = {}

    def close(self) -> None:
        self._held.close()

    def can_load(self, checkpoint: Checkpoint) -> bool:
        return self._has_torch and _weights_of(checkpoint).size <= LARGEST_MODEL_BYTES

    def predict(
        self, checkpoint: Checkpoint, content: bytes, options: ReadingOptions
    ) -> tuple[list[dict[str, Any]], PredictionSummary]:
        from normlab_workers.protocol import Logged, Predict, Predicted, PredictionFailed

        settings = self._service.settings
        limits = {
            "max_prediction_cells": min(settings.max_prediction_cells, MOST_CELLS),
            "max_unpacked_bytes": min(settings.max_unpacked_bytes, MOST_UNPACKED_BYTES),
        }
        with tempfile.TemporaryDirectory(dir=self._scratch) as work:
            (data := Path(work, "data")).write_bytes(content)
            command = Predict(
                weights=self._copy_of(checkpoint),
                data=data,
                name="data",
                options=options,
                format="jsonl",
                limits=settings.model_copy(update=limits),
                work_folder=Path(work),
                gpu=None,
                threads=1,
                keep_model=True,
            )
            with self._pool.borrow(()) as process:
                (alarm := threading.Timer(LONGEST_SECONDS, process.kill)).start()
                process.send(command)
                for event in process.events():
                    if isinstance(event, Logged):
                        logger.warning("Predicting: %s", event.message)
                    elif isinstance(event, Predicted | PredictionFailed):
                        break
                alarm.cancel()
            if isinstance(event, Predicted):
                return list(
                    map(json.loads, next(event.folder.iterdir()).read_bytes().splitlines())
                ), event.summary
        if not isinstance(event, PredictionFailed):
            raise Unavailable("The predicting process has died, or took too long. Try again, with less data.")
        if event.error.code == "too_large":
            raise TooLarge("That is too much for a direct answer. Send it to `/predictions` instead.")
        raise error_of(event.error)

    @cached_property
    def _scratch(self) -> Path:
        return self._held.enter_context(scratch_folder(self._service.settings))

    @cached_property
    def _pool(self) -> "ProcessPool":
        # Late: the supervisor's package loads Celery.
        from normlab_workers.supervisor.pool import ProcessPool
        from normlab_workers.supervisor.process import PREDICTIONS_ONLY

        return self._held.enter_context(closing(ProcessPool(PREDICTIONS_ONLY)))

    def _copy_of(self, checkpoint: Checkpoint) -> Path:
        """Checked once against its SHA-256, which names it."""
        weights = _weights_of(checkpoint)
        if (folder := self._copies.pop(weights.sha256, None)) is None:
            (folder := self._scratch / weights.sha256).mkdir(exist_ok=True)
            if not self._service.storage.get_whole(checkpoint.folder, weights, folder):
                raise Conflict(f"{WEIGHTS_FILE} is missing from storage or damaged. Restore it.")
        self._copies[weights.sha256] = folder
        if len(self._copies) > MODELS_KEPT:
            shutil.rmtree(self._copies.pop(next(iter(self._copies))))
        return folder / WEIGHTS_FILE


def _weights_of(checkpoint: Checkpoint) -> StoredFile:
    return next(file for file in checkpoint.files if file.name == WEIGHTS_FILE)
