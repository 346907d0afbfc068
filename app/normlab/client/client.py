"""One method for each thing that a user asks of a service."""

import itertools
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

from pydantic import BaseModel

from normlab.client.connection import Connection
from normlab.client.predicting import as_path, outcome_of
from normlab.client.transfers import OnProgress, open_upload, save_verified
from normlab.client.waiting import until_finished
from normlab.comparison import Summary
from normlab.datasets.description import Dataset
from normlab.datasets.format import SplitName
from normlab.datasets.options import ReadingOptions, checked_options, revised_options
from normlab.diagnosis import Diagnosis
from normlab.errors import NotFound
from normlab.files import replacing
from normlab.predictions.results import Predictions, format_of, read_json_lines, warn_about
from normlab.pretrained import hub
from normlab.pretrained.child import in_timm_layout, trace_in_child
from normlab.pretrained.description import Model, ModelOptions
from normlab.pretrained.extra import require_timm
from normlab.pretrained.weights import check_format
from normlab.records import ConfusionMatrix, Evaluation, PredictionSummary, ResultFormat
from normlab.schema.answers import (
    ActivationHistory,
    Checkpoint,
    Curves,
    Experiment,
    ExperimentOverview,
    LayerHistory,
    Metrics,
    Page,
    Prediction,
    RecordedLayer,
    Run,
    Validation,
    Worker,
)
from normlab.schema.listings import Listing, SeriesByName, SeriesByRun
from normlab.spec import Spec
from normlab.spec.writing import as_given

Item = TypeVar("Item", bound=BaseModel)
FilePath = str | os.PathLike[str]
TagList = str | Sequence[str]
SpecSource = Spec | Mapping[str, Any] | FilePath | bytes
"""A spec, the path of its YAML or JSON file, or that file's content."""

_PAGE_SIZE = 1000


class Client:
    """A normlab service. `url` and `token` default to NORMLAB_URL and NORMLAB_TOKEN.

    Every failure is a `normlab.errors.NormlabError`: `Invalid` with its `faults`, `NotFound`, `Conflict`,
    `TooLarge`, `Unauthorized`, or `Unavailable` for a service that cannot be reached.
    """

    def __init__(self, url: str | None = None, token: str | None = None, *, timeout: float = 60) -> None:
        self._connection = Connection(url, token, timeout)

    @property
    def url(self) -> str:
        """The service's address, which is also its dashboard's."""
        return self._connection.url

    def close(self) -> None:
        """Close its connections, as leaving a `with` block does."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def validate(self, spec: SpecSource) -> Validation:
        """Check a spec as submitting it would, and queue nothing."""
        return self._connection.ask(Validation, "POST", "/experiments/validate", content=_content(spec))

    def submit(self, spec: SpecSource, *, idempotency_key: str | None = None) -> Experiment:
        """Queue a spec's runs. Sent again with the same key, it is queued only once."""
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else None
        return self._connection.ask(
            Experiment, "POST", "/experiments", content=_content(spec), headers=headers
        )

    def compare(
        self,
        dataset: str,
        *,
        batch_sizes: Sequence[int] = (),
        pretrained: str | None = None,
        patch: Mapping[str, Any] | None = None,
    ) -> Experiment:
        """Queue an experiment that tunes every norm that suits a dataset. Its summary recommends one."""
        question = {"batch_sizes": list(batch_sizes), "pretrained": pretrained, "patch": dict(patch or {})}
        return self._connection.ask(
            Experiment, "POST", f"/datasets/{_segment(dataset)}/compare", json=question
        )

    def wait(
        self,
        experiment_id: int,
        *,
        timeout: float = math.inf,
        on_update: Callable[[Experiment], None] | None = None,
    ) -> Experiment:
        """The experiment, once each of its runs has succeeded, failed or been cancelled.

        It waits through a restart of the service, and raises `TimeoutError` after `timeout` seconds.
        """
        name = f"Experiment {experiment_id}"
        return until_finished(lambda: self.experiment(experiment_id), name, timeout, on_update)

    def experiment(self, experiment_id: int) -> Experiment:
        """An experiment with its runs."""
        return self._get(Experiment, f"/experiments/{experiment_id}")

    def experiments(
        self,
        *,
        search: str | None = None,
        status: str | Sequence[str] = (),
        tag: str | Sequence[str] = (),
        limit: int | None = None,
    ) -> Listing[ExperimentOverview]:
        """The newest first. `search` is a part of the name."""
        return self._list(
            Page[ExperimentOverview], "/experiments", limit, search=search, status=status, tag=tag
        )

    def summary(
        self,
        experiment_id: int,
        *,
        compare: str | Sequence[str] = (),
        best: str | Sequence[str] = (),
        separate: str | Sequence[str] = (),
    ) -> Summary:
        """Which variant to use, and why. The lists name parameters, to give them another role."""
        path = f"/experiments/{experiment_id}/summary"
        return self._get(Summary, path, compare=compare, best=best, separate=separate)

    def update_experiment(
        self,
        experiment_id: int,
        *,
        name: str | None = None,
        notes: str | None = None,
        tags: TagList | None = None,
        add_tags: TagList = (),
        remove_tags: TagList = (),
    ) -> Experiment:
        """Rename, tag or annotate it, as `update_run` does a run."""
        changes = _label_changes(name, notes, tags=tags, add_tags=add_tags, remove_tags=remove_tags)
        return self._connection.ask(Experiment, "PATCH", f"/experiments/{experiment_id}", content=changes)

    def cancel_experiment(self, experiment_id: int) -> Experiment:
        """Cancel whichever of its runs are not finished."""
        return self._connection.ask(Experiment, "POST", f"/experiments/{experiment_id}/cancel")

    def delete_experiment(self, experiment_id: int) -> None:
        """Delete it with its runs and their checkpoints."""
        self._connection.send("DELETE", f"/experiments/{experiment_id}")

    def run(self, run_id: int) -> Run:
        """A run's status, progress and results."""
        return self._get(Run, f"/runs/{run_id}")

    def runs(
        self,
        *,
        experiment: int | None = None,
        status: str | Sequence[str] = (),
        dataset: str | None = None,
        tag: str | Sequence[str] = (),
        order_by: str = "-id",
        limit: int | None = None,
    ) -> Listing[Run]:
        """The newest first, or with `order_by="val_rank"` the best first within each dataset and metric."""
        filters = {"experiment": experiment, "status": status, "dataset": dataset, "tag": tag}
        return self._list(Page[Run], "/runs", limit, order_by=order_by, **filters)

    def update_run(
        self,
        run_id: int,
        *,
        name: str | None = None,
        notes: str | None = None,
        tags: TagList | None = None,
        add_tags: TagList = (),
        remove_tags: TagList = (),
    ) -> Run:
        """Name, tag or annotate a run. `tags` replaces all that it has; what is left out stays."""
        changes = _label_changes(name, notes, tags=tags, add_tags=add_tags, remove_tags=remove_tags)
        return self._connection.ask(Run, "PATCH", f"/runs/{run_id}", content=changes)

    def cancel_run(self, run_id: int) -> Run:
        """End a run for good. It keeps what it logged."""
        return self._connection.ask(Run, "POST", f"/runs/{run_id}/cancel")

    def pause_run(self, run_id: int) -> Run:
        """Save a run's state after its current step, and free its worker."""
        return self._connection.ask(Run, "POST", f"/runs/{run_id}/pause")

    def resume_run(self, run_id: int) -> Run:
        """Queue a paused run again."""
        return self._connection.ask(Run, "POST", f"/runs/{run_id}/resume")

    def rerun(self, run_id: int, patch: Mapping[str, Any] | None = None) -> Experiment:
        """Queue a run's spec as a new experiment, with a patch such as the `fix` of a finding."""
        content = _content({"patch": dict(patch or {})})
        return self._connection.ask(Experiment, "POST", f"/runs/{run_id}/rerun", content=content)

    def continue_run(
        self,
        run_id: int,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        ref: str = "last",
        patch: Mapping[str, Any] | None = None,
    ) -> Experiment:
        """Queue a run that starts from a finished run's checkpoint, and trains for so much more."""
        content = _content({"epochs": epochs, "steps": steps, "ref": ref, "patch": dict(patch or {})})
        return self._connection.ask(Experiment, "POST", f"/runs/{run_id}/continue", content=content)

    def delete_run(self, run_id: int) -> None:
        """Delete it with its checkpoints."""
        self._connection.send("DELETE", f"/runs/{run_id}")

    def metrics(self, run_id: int, *names: str, max_points: int = 1000) -> SeriesByName:
        """The named series, or all of them."""
        return SeriesByName(
            self._get(Metrics, f"/runs/{run_id}/metrics", name=names, max_points=max_points).series
        )

    def curves(
        self, run_ids: Sequence[int] = (), *names: str, experiment: int | None = None, max_points: int = 1000
    ) -> SeriesByRun:
        """The named series, or all, of several runs or of an experiment's, in one request."""
        curves = self._get(
            Curves, "/curves", run=list(run_ids), experiment=experiment, name=names, max_points=max_points
        )
        return SeriesByRun({run_id: SeriesByName(series) for run_id, series in curves.runs.items()})

    def recorded_layers(self, run_id: int) -> list[RecordedLayer]:
        """The normalization layers that have statistics."""
        return self._get(Page[RecordedLayer], f"/runs/{run_id}/statistics").items

    def statistics(self, run_id: int, layer: str) -> LayerHistory:
        """One layer's running values and parameters through training."""
        return self._get(LayerHistory, f"/runs/{run_id}/statistics/{_segment(layer)}")

    def activations(self, run_id: int) -> ActivationHistory:
        """Each norm's input and gradient, and each attention's largest logit, through training."""
        return self._get(ActivationHistory, f"/runs/{run_id}/activations")

    def diagnosis(self, run_id: int) -> Diagnosis:
        """What the running statistics say about a run that succeeded or diverged."""
        return self._get(Diagnosis, f"/runs/{run_id}/diagnosis")

    def confusion_matrix(self, run_id: int) -> ConfusionMatrix:
        """The best checkpoint's predictions on the test split."""
        return self._get(ConfusionMatrix, f"/runs/{run_id}/confusion-matrix")

    def evaluation(self, run_id: int) -> Evaluation:
        """Where the best checkpoint goes wrong on the test split: by class, by threshold and by sample."""
        return self._get(Evaluation, f"/runs/{run_id}/evaluation")

    def logs(self, run_id: int) -> str:
        """The training log."""
        return self._connection.send("GET", f"/runs/{run_id}/logs").decode()

    def checkpoints(self, run_id: int) -> list[Checkpoint]:
        """Each with its step, scores and files."""
        return self._get(Page[Checkpoint], f"/runs/{run_id}/checkpoints").items

    def download(
        self,
        run_id: int,
        folder: FilePath,
        *,
        ref: str | int = "recommended",
        files: Sequence[str] = (),
        on_progress: OnProgress | None = None,
    ) -> list[Path]:
        """Save a checkpoint's `files`, or all of them, each checked against its SHA-256.

        `ref` is "recommended", "best", "last", "recalibrated", "adapted" or a step.
        """
        checkpoint = self._find_checkpoint(run_id, str(ref))
        stored = {file.name: file for file in checkpoint.files}
        if missing := [name for name in files if name not in stored]:
            raise NotFound(f"This checkpoint has no {missing[0]}, only {', '.join(stored)}.")
        saved = []
        for file in (stored[name] for name in files or stored):
            target = Path(folder, Path(file.name).name)
            path = f"/runs/{run_id}/checkpoints/{checkpoint.ref}/{_segment(file.name)}"
            with self._connection.stream("GET", path) as response:
                save_verified(response.iter_bytes(), target, file.size, file.sha256, on_progress)
            saved.append(target)
        return saved

    def predict(
        self, run_id: int, data: object, *, ref: str | int | None = None, **options: Any
    ) -> Predictions:
        """One prediction for each row or image, by a worker. It takes what `normlab.load(…).predict` does.

        `ref` is the checkpoint, by default the recommended one.
        """
        started = self.start_prediction(run_id, data, ref=ref, format="jsonl", **options)
        summary, _ = outcome_of(self.wait_for_prediction(started.id))
        with tempfile.TemporaryDirectory() as scratch:
            result = self.download_prediction(started.id, Path(scratch, "result"))
            predictions = Predictions(read_json_lines(result), summary)
        warn_about(summary)
        return predictions

    def predict_to_file(
        self, run_id: int, data: object, output: FilePath, *, ref: str | int | None = None, **options: Any
    ) -> PredictionSummary:
        """As `predict`, for any number of rows. `output` is a .csv or a .jsonl."""
        started = self.start_prediction(run_id, data, ref=ref, format=format_of(Path(output)), **options)
        summary, _ = outcome_of(self.wait_for_prediction(started.id))
        self.download_prediction(started.id, output)
        warn_about(summary)
        return summary

    def start_prediction(
        self,
        run_id: int,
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
        path = f"/runs/{run_id}/predictions"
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

    def add_dataset(
        self, path: FilePath, name: str, *, on_progress: OnProgress | None = None, **options: Any
    ) -> Dataset:
        """Upload a file or a folder, and return once it is ready to train on.

        `options` are the fields of `POST /datasets`, such as `label="species"` and `ignore=["id"]`.
        """
        fields = {key: value for key, value in options.items() if value is not None} | {"name": name}
        with open_upload(Path(path), on_progress) as upload:
            # No timeout: preparing a large dataset takes minutes.
            return self._connection.ask(
                Dataset, "POST", "/datasets", data=fields, files={"file": upload}, timeout=None
            )

    def revise_dataset(self, name: str, new_name: str, **options: Any) -> Dataset:
        """Read a table's stored upload again, with its earlier options and these, as a new dataset.

        A list, such as `keep=["year"]`, is added to the earlier one. The first dataset stays as it is.
        """
        fields = revised_options(self.dataset(name).options, options) | {"name": new_name, "like": name}
        return self._connection.ask(Dataset, "POST", "/datasets", data=fields, timeout=None)

    def download_split(self, name: str, split: SplitName, output: FilePath) -> Path:
        """Save `train`, `val` or `test` as a model gets it: a table as CSV, and images as an .npz."""
        with (
            self._connection.stream("GET", f"/datasets/{_segment(name)}/splits/{split}") as response,
            replacing(Path(output)) as partial,
            partial.open("xb") as file,
        ):
            file.writelines(response.iter_bytes())
        return Path(output)

    def dataset(self, name: str) -> Dataset:
        """A dataset's shape, classes, splits and columns."""
        return self._get(Dataset, f"/datasets/{_segment(name)}")

    def datasets(self) -> Listing[Dataset]:
        """The built-in one and all that were uploaded."""
        return self._list(Page[Dataset], "/datasets", None)

    def delete_dataset(self, name: str) -> None:
        """Delete a dataset that no run uses."""
        self._connection.send("DELETE", f"/datasets/{_segment(name)}")

    def fetch_model(
        self, repository: str, name: str | None = None, *, on_progress: OnProgress | None = None
    ) -> Model:
        """Download a model such as "timm/resnet18.a1_in1k" from the Hugging Face Hub, and upload it."""
        path, options = hub.download(repository)
        name = name or hub.default_name(repository)
        return self.add_model(path, name, **options.model_dump(), on_progress=on_progress)

    def add_model(
        self,
        path: FilePath,
        name: str,
        architecture: str,
        *,
        on_progress: OnProgress | None = None,
        **options: Any,
    ) -> Model:
        """Upload a safetensors file with the weights of one of timm's architectures.

        `options` are `image_size`, `mean` and `std`, where its input is not as timm has it.
        """
        require_timm("on this machine")
        check_format(Path(path))
        trace = trace_in_child(checked_options({"architecture": architecture, **options}, ModelOptions))
        fields = {"name": name, "architecture": architecture, "trace": trace.model_dump_json()}
        with in_timm_layout(Path(path), trace) as weights, open_upload(weights, on_progress) as upload:
            return self._connection.ask(
                Model, "POST", "/models", data=fields, files={"file": upload}, timeout=None
            )

    def model(self, name: str) -> Model:
        """A pretrained model's architecture, input and hash."""
        return self._get(Model, f"/models/{_segment(name)}")

    def models(self) -> Listing[Model]:
        """The pretrained models."""
        return self._list(Page[Model], "/models", None)

    def delete_model(self, name: str) -> None:
        """Delete a model that no run uses."""
        self._connection.send("DELETE", f"/models/{_segment(name)}")

    def workers(self) -> list[Worker]:
        """The workers that are alive."""
        return self._get(Page[Worker], "/workers").items

    def _get(self, shape: type[Item], path: str, **query: Any) -> Item:
        return self._connection.ask(shape, "GET", path, params=query)

    def _list(self, shape: type[Page[Item]], path: str, limit: int | None, **query: Any) -> Listing[Item]:
        def items() -> Iterator[Item]:
            size, token = min(limit or _PAGE_SIZE, _PAGE_SIZE), None
            while True:
                page = self._get(shape, path, limit=size, page_token=token, **query)
                yield from page.items
                if (token := page.next_page_token) is None:
                    return

        return Listing(itertools.islice(items(), limit))

    def _find_checkpoint(self, run_id: int, ref: str) -> Checkpoint:
        checkpoints = self.checkpoints(run_id)
        for checkpoint in checkpoints:
            is_as_trained = checkpoint.ref not in ("recalibrated", "adapted")
            other_names = ["recommended"] * checkpoint.recommended + [str(checkpoint.step)] * is_as_trained
            if ref in (checkpoint.ref, *other_names):
                return checkpoint
        known = ", ".join(f"{each.ref} (step {each.step})" for each in checkpoints) or "none"
        raise NotFound(f"Run {run_id} has no checkpoint {ref}; it has {known}.")


def _content(spec: SpecSource) -> bytes:
    if isinstance(spec, Spec):
        return as_given(spec).encode()
    if isinstance(spec, Mapping):
        return json.dumps(dict(spec)).encode()
    return spec if isinstance(spec, bytes) else Path(spec).read_bytes()


def _label_changes(name: str | None, notes: str | None, **tag_lists: TagList | None) -> bytes:
    lists = {
        key: [tags] if isinstance(tags, str) else list(tags)
        for key, tags in tag_lists.items()
        if tags is not None
    }
    return json.dumps({"name": name, "notes": notes, **lists}).encode()


def _segment(name: str) -> str:
    """A name as one part of a path. Dots are escaped too, so that ".." stays a name."""
    return quote(name, safe="", errors="replace").replace(".", "%2E")
