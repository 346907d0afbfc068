"""A checkpoint that takes raw data. `normlab.load` returns one, and a worker predicts with one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normlab.datasets.format import Manifest
from normlab.datasets.new_data import encode, open_text
from normlab.datasets.options import ReadingOptions, checked_options
from normlab.errors import Invalid
from normlab.files import replacing
from normlab.limits import Limits
from normlab.predictions.forecasts import ForecastStream
from normlab.predictions.generation import Generation
from normlab.predictions.results import Predictions, format_of, warn_about, write_rows
from normlab.predictions.scorer import Scorer
from normlab.predictions.stream import SampleStream, Stream
from normlab.predictions.text import LanguageModel, TextStream
from normlab.records import WEIGHTS_FILE, PredictionSummary
from normlab.scores.formulas import Array
from normlab.spec.tasks import task_of
from normlab.spec.tasks.sequences import Forecast
from normlab_workers.models.weights import RestoredNetwork, restore_network
from normlab_workers.runtime.precision import true_float32

FilePath = str | os.PathLike[str]


def load(path: FilePath, device: str | torch.device = "cpu") -> "Predictor":
    """The model in a downloaded checkpoint: its folder, or its model.safetensors. It needs no service.

    Raises `normlab.errors.Invalid` if there is none, or if it is damaged or from a newer normlab.
    """
    weights = _find_weights(Path(path))
    try:
        network = restore_network(weights)
    except ValueError as error:
        raise Invalid.at("", str(error)) from error
    return Predictor(network, torch.device(device))


class Predictor:
    """A trained network, with all that its dataset's upload learned about reading the data."""

    def __init__(self, network: RestoredNetwork, device: torch.device) -> None:
        self.module: nn.Module = network.module.to(device).eval()
        """The network itself, in eval mode. It takes encoded batches."""
        self._manifest: Manifest = network.manifest
        self._thresholds = network.thresholds
        data = network.manifest.facts()
        training = network.spec.training.model_copy(update={"tune_thresholds": bool(network.thresholds)})
        self._task = task_of(data)(data, training).with_thresholds(network.thresholds)
        self._device = device
        self._batch_size = network.plan.evaluation_batch_size(network.spec.training.batch_size)
        self._plan = network.plan

    @property
    def task(self) -> str:
        """`classification`, `regression`, `text` or `forecast`."""
        return self._manifest.task

    @property
    def classes(self) -> list[str]:
        """Of text, its characters. Empty for regression and forecasts."""
        return list(self._manifest.classes)

    @property
    def thresholds(self) -> dict[str, float]:
        """Each class's decision threshold. Empty where the likeliest class is predicted."""
        return dict(zip(self.classes, self._thresholds, strict=True)) if self._thresholds else {}

    @property
    def columns(self) -> list[str]:
        """Those that a table must have. Empty for images, signals and text."""
        return [column.name for column in self._manifest.columns]

    def predict(self, data: object, **options: Any) -> Predictions:
        """One prediction for each row, image or signal, in order, with the scores if the data has labels.

        A forecast takes recent rows and gives the next ones, and a language model scores a file's lines.
        `data` is the path of any file or folder that an upload may be, or of an image; a DataFrame; a dict or
        a list of them; arrays; or a PIL image, or a list of images or their paths. `options`, such as
        `decimal="comma"`, say how it is written where that differs from the upload. Raises
        `normlab.errors.Invalid` for data that does not fit. A row that cannot be trusted gets no prediction:
        `prediction_note` says why, and there is a warning.
        """
        with self.stream(data, checked_options(options, ReadingOptions)) as stream:
            predictions = Predictions(list(stream), stream.summary())
        warn_about(predictions.summary)
        return predictions

    def predict_to_file(self, data: object, output: FilePath, **options: Any) -> PredictionSummary:
        """As `predict`, for any number of rows. The .csv or .jsonl appears only once it is complete."""
        format = format_of(Path(output))
        with (
            replacing(Path(output)) as partial,
            self.stream(data, checked_options(options, ReadingOptions)) as stream,
        ):
            write_rows(partial, stream, format)
            summary = stream.summary()
        warn_about(summary)
        return summary

    def generate(self, prompt: str = "", **options: Any) -> str:
        """The prompt and a language model's continuation of it.

        `options` are `length` (500 characters), `temperature` (0.8), `top_k` and `seed`.
        """
        generation = checked_options({"prompt": prompt, **options}, Generation)
        return prompt + "".join(self.language_model().sample(generation))

    def language_model(self) -> LanguageModel:
        """Internal."""
        if self._plan.context is None:
            raise Invalid.at("", f"Only a model of text can generate, and this one's task is {self.task}.")
        return LanguageModel(self._manifest, self._forward, self._plan.context, self._batch_size)

    @contextmanager
    def stream(
        self,
        data: object,
        options: ReadingOptions,
        *,
        name: str | None = None,
        limits: Limits | None = None,
        scratch_dir: Path | None = None,
    ) -> Iterator[Stream]:
        """Internal: the rows batch by batch, for a caller that reports its progress."""
        if self._manifest.kind == "text":
            with open_text(data, options, limits, scratch_dir) as corpus:
                yield TextStream(self.language_model(), corpus, self._task)
            return
        with (
            encode(
                self._manifest, data, options, name=name, limits=limits, scratch_dir=scratch_dir
            ) as encoded,
            tempfile.TemporaryFile(dir=scratch_dir) as spool,
        ):
            if self._plan.uses_batch_statistics:
                encoded.report.warnings.append(
                    "This model keeps no running statistics, so each prediction depends on the other rows in "
                    f"its batch of {self._batch_size:,}. A few rows alone are predicted badly."
                )
            if isinstance(self._task, Forecast):
                yield ForecastStream(encoded, self._forward, self._batch_size, self._task)
            else:
                scorer = Scorer(self._task, spool)
                yield SampleStream(self._manifest, encoded, self._forward, self._batch_size, scorer)

    def __repr__(self) -> str:
        shape, label = "×".join(map(str, self._manifest.shape)), self._manifest.label or "a quantity"
        gives = f"{len(self.classes):,} classes" if self.classes else label
        takes, gives = {
            "table": (f"{shape} columns", gives),
            "text": ("text", "its next character"),
            "series": (f"windows of {shape}", f"the next {self._manifest.horizon:,} of {label}"),
        }.get(self._manifest.kind, (f"{self._manifest.kind}s of {shape}", gives))
        return f"<normlab.Predictor from {takes} to {gives}>"

    @torch.no_grad()
    def _forward(self, x: Array) -> Array:
        inputs, usual = torch.from_numpy(x).to(self._device), self._manifest.shape[-1]
        batches = [inputs if self._manifest.kind == "text" else inputs.float()]
        if self._manifest.kind == "signal" and x.shape[2] > usual:
            if self._plan.fixed_length:
                raise Invalid.at(
                    "file", f"The model takes signals of up to {usual:,} steps, not {x.shape[2]:,}."
                )
            batches = list(inputs.split(max(self._batch_size * usual // x.shape[2], 1)))
        with true_float32() if self._device.type == "cuda" else nullcontext():
            return torch.cat([self.module(batch) for batch in batches]).cpu().numpy()


def _find_weights(path: Path) -> Path:
    """A browser saves the file under a longer name, which has its run and checkpoint in front."""
    if path.is_file() and path.suffix in (".pt2", ".onnx", ".json"):
        raise Invalid.at(
            "", f"{path} does not say how to read raw data. Load its checkpoint's {WEIGHTS_FILE}."
        )
    if path.is_file():
        return path
    if not path.is_dir():
        raise Invalid.at("", f"There is no file or folder {str(path)!r}.")
    if (path / WEIGHTS_FILE).is_file():
        return path / WEIGHTS_FILE
    found = sorted(path.glob(f"*{WEIGHTS_FILE}"))
    if not found:
        raise Invalid.at("", f"{path} holds no {WEIGHTS_FILE}. `normlab download RUN` fetches one.")
    if len(found) > 1:
        raise Invalid.at("", f"{path} holds several models. Name one, such as {found[0]}.")
    return found[0]
