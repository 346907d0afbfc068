"""The client's steps from new data to a prediction's result."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from normlab.errors import Conflict, Invalid, NormlabError, TooLarge
from normlab.records import PredictionSummary, StoredFile
from normlab.schema.answers import Prediction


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
    if error.code == "invalid":
        raise Invalid.at("file", error.message)
    raise (TooLarge if error.code == "too_large" else NormlabError)(error.message)
