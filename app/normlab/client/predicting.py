"""From new data to a prediction's result."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from normlab.client.base import BaseClient, FilePath, is_name, segment
from normlab.client.transfers import OnProgress, open_upload, save_verified
from normlab.client.waiting import until_finished
from normlab.datasets.options import ReadingOptions, checked_options
from normlab.errors import Conflict, Invalid, TooLarge
from normlab.predictions.generation import Generated, Generation
from normlab.predictions.results import Predictions, format_of, read_json_lines, warn_about
from normlab.records import PredictionSummary, ResultFormat, StoredFile
from normlab.schema.answers import (
    Page,
    Prediction,
    error_of,
)
from normlab.schema.listings import Listing
from normlab.schema.publishing import PredictedRows, Publication


class Predicting(BaseClient):
    def predict(
        self, run_id: int | str, data: object, *, ref: str | int | None = None, **options: Any
    ) -> Predictions:
        """One prediction for each sample, by a worker. It takes what `normlab.load(…).predict` does.

        `ref` is the checkpoint, by default the recommended one. A published name may stand for the run, and
        then answers at once for a dict, or a list of up to 100.
        """
        rows = [data] if isinstance(data, dict) else data
        is_few = isinstance(rows, list) and 0 < len(rows) <= 100 and isinstance(rows[0], dict)
        if is_name(run_id) and ref is None and is_few:
            path, query = (
                f"/published/{segment(str(run_id))}/predict",
                checked_options(options, ReadingOptions),
            )
            with as_path(rows) as source, suppress(TooLarge):
                answer = self._connection.ask(
                    PredictedRows, "POST", path, params=query.model_dump(), content=source.read_bytes()
                )
                warn_about(answer.summary)
                parts = ({name: [cell] for name, cell in row.items()} for row in answer.rows)
                return Predictions(parts, answer.summary)
        started = self.start_prediction(run_id, data, ref=ref, format="jsonl", **options)
        summary, _ = outcome_of(self.wait_for_prediction(started.id))
        with tempfile.TemporaryDirectory() as scratch:
            result = self.download_prediction(started.id, Path(scratch, "result"))
            predictions = Predictions(read_json_lines(result), summary)
        warn_about(summary)
        return predictions

    def predict_to_file(
        self,
        run_id: int | str,
        data: object,
        output: FilePath,
        *,
        ref: str | int | None = None,
        **options: Any,
    ) -> PredictionSummary:
        """As `predict`, for any number of rows. `output` is a .csv or a .jsonl."""
        started = self.start_prediction(run_id, data, ref=ref, format=format_of(Path(output)), **options)
        summary, _ = outcome_of(self.wait_for_prediction(started.id))
        self.download_prediction(started.id, output)
        warn_about(summary)
        return summary

    def generate(
        self, run_id: int | str, prompt: str = "", *, ref: str | int | None = None, **options: Any
    ) -> str:
        """The prompt and a language model's continuation of it, by a worker.

        `options` are `length` (500 characters), `temperature` (0.8), `top_k` and `seed`. A published name may
        stand for the run.
        """
        generation = checked_options({"prompt": prompt, **options}, Generation)
        if is_name(run_id):
            published = self._get(Publication, f"/published/{segment(str(run_id))}")
            run_id, ref = published.run_id, published.ref if ref is None else ref
        path, body = f"/runs/{run_id}/generate", generation.model_dump()
        return self._connection.ask(
            Generated, "POST", path, params={"ref": ref}, json=body, timeout=None
        ).text

    def start_prediction(
        self,
        run_id: int | str,
        data: object,
        *,
        ref: str | int | None = None,
        format: ResultFormat = "csv",
        idempotency_key: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Any,
    ) -> Prediction:
        """Upload the data and queue it. Sent again with the same key, it is queued only once."""
        query = checked_options(options, ReadingOptions).model_dump() | {"ref": ref, "format": format}
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else None
        path = f"/{'published' if is_name(run_id) else 'runs'}/{segment(str(run_id))}/predictions"
        with as_path(data) as source, open_upload(source, on_progress) as upload:
            query["name"] = source.absolute().name.encode(errors="replace").decode() or None
            # No timeout: storing a large file takes minutes.
            return self._connection.ask(
                Prediction, "POST", path, params=query, files={"file": upload}, headers=headers, timeout=None
            )

    def wait_for_prediction(
        self,
        prediction_id: int,
        *,
        timeout: float = math.inf,
        on_update: Callable[[Prediction], None] | None = None,
    ) -> Prediction:
        """The prediction, once it has succeeded, failed or been cancelled. It waits as `wait` does."""

        def ask() -> Prediction:
            return self._get(Prediction, f"/predictions/{prediction_id}", wait=min(timeout, 0.5))

        return until_finished(ask, f"Prediction {prediction_id}", timeout, on_update, asking_waits=True)

    def download_prediction(
        self, prediction_id: int, output: FilePath, *, on_progress: OnProgress | None = None
    ) -> Path:
        """Save its result in the format that it was started with, checked against its SHA-256."""
        _, result = outcome_of(self.prediction(prediction_id))
        with self._connection.stream("GET", f"/predictions/{prediction_id}/result") as response:
            save_verified(response.iter_bytes(), Path(output), result.size, result.sha256, on_progress)
        return Path(output)

    def prediction(self, prediction_id: int) -> Prediction:
        """Its progress and, once it has succeeded, its first rows, scores and warnings."""
        return self._get(Prediction, f"/predictions/{prediction_id}")

    def predictions(self, run_id: int, *, limit: int | None = None) -> Listing[Prediction]:
        """Those of a run that have not expired, the newest first."""
        return self._list(Page[Prediction], f"/runs/{run_id}/predictions", limit)

    def cancel_prediction(self, prediction_id: int) -> Prediction:
        """Stop one that has not finished."""
        return self._connection.ask(Prediction, "POST", f"/predictions/{prediction_id}/cancel")

    def delete_prediction(self, prediction_id: int) -> None:
        """Delete it with its data and its result, without waiting for it to expire."""
        self._connection.send("DELETE", f"/predictions/{prediction_id}")


@contextmanager
def as_path(data: object) -> Iterator[Path]:
    """A file or folder with the data."""
    if isinstance(data, str | os.PathLike):
        if not (path := Path(data)).exists():
            raise Invalid.at("file", f"There is no file or folder {str(path)!r}.")
        yield path
        return
    from normlab.datasets.new_data.in_memory import write_file  # The command line starts without NumPy.

    with tempfile.TemporaryDirectory() as scratch:
        yield write_file(data, Path(scratch))


def outcome_of(prediction: Prediction) -> tuple[PredictionSummary, StoredFile]:
    """Raises what `normlab.load(…).predict` would have, unless it has succeeded."""
    if prediction.summary and prediction.result:
        return prediction.summary, prediction.result
    if (error := prediction.error) is None:
        raise Conflict(f"Prediction {prediction.id} has no result: its status is {prediction.status}.")
    raise error_of(error)
