"""One attempt at a prediction, from its command to its outcome."""

import functools
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch

from normlab.datasets.archive import check_limit
from normlab.errors import Invalid, TooLarge
from normlab.predictions.generation import Generation
from normlab.predictions.results import Columns, write_rows
from normlab.predictions.stream import Stream
from normlab.predictions.text import GenerationStream
from normlab.records import PredictionError
from normlab_workers.models.files import new_folder
from normlab_workers.models.predictor import Predictor, load
from normlab_workers.protocol import Outcome, Predict, Predicted, PredictionFailed, RowsPredicted, Stopped
from normlab_workers.runtime.channel import Channel, Interrupted
from normlab_workers.runtime.devices import CPU, job_environment
from normlab_workers.runtime.failures import describe_failure, is_out_of_memory

PROGRESS_SECONDS = 0.5

_load_and_keep = functools.lru_cache(8)(load)


def predict(command: Predict, channel: Channel) -> Outcome:
    """Sends every event but the outcome."""
    device = CPU if command.gpu is None else torch.device("cuda", command.gpu)
    try:
        # Stock operators, as in the exported model: a kernel might first have to be compiled, for seconds.
        with job_environment(command.threads, device, reference=True):
            return _predict(command, device, channel)
    except Interrupted:
        return Stopped()
    except Exception as error:
        failure = _describe(error)
        if failure.code == "internal":
            channel.log(traceback.format_exc().rstrip())
        return PredictionFailed(error=failure)


def _predict(command: Predict, device: torch.device, channel: Channel) -> Predicted:
    model = (_load_and_keep if command.keep_model else load)(command.weights, device)
    with _stream(model, command) as stream, new_folder(command.work_folder, "result") as folder:
        cells = stream.rows * len(stream.columns)
        check_limit(cells, "max_prediction_cells", command.limits, "The result would have {} cells")
        write_rows(folder / f"predictions.{command.format}", _with_progress(stream, channel), command.format)
        return Predicted(summary=stream.summary(), folder=folder)


def _stream(model: Predictor, command: Predict) -> AbstractContextManager[Stream]:
    if command.generates:
        generation = Generation.model_validate_json(command.data.read_bytes())
        return nullcontext(GenerationStream(model.language_model(), generation))
    return model.stream(
        command.data,
        command.options,
        name=command.name,
        limits=command.limits,
        scratch_dir=command.work_folder,
    )


def _with_progress(stream: Stream, channel: Channel) -> Iterator[Columns]:
    reported_at = time.monotonic()
    for part in stream:
        channel.check_stop()
        if time.monotonic() - reported_at >= PROGRESS_SECONDS:
            channel.send(RowsPredicted(done=stream.rows_done, total=stream.rows))
            reported_at = time.monotonic()
        yield part


def _describe(error: Exception) -> PredictionError:
    if isinstance(error, Invalid):
        return PredictionError(code="invalid", message=" ".join(fault.message for fault in error.faults))
    if isinstance(error, TooLarge):
        return PredictionError(code="too_large", message=str(error))
    if is_out_of_memory(error):
        return PredictionError(
            code="out_of_memory", message="The worker ran out of memory. Try a smaller file."
        )
    return PredictionError(code="internal", message=describe_failure(error, log="worker's log").message)
