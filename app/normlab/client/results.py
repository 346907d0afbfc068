"""What a run has recorded, and its checkpoints."""

from collections.abc import Callable, Sequence
from pathlib import Path

from normlab.client.base import FilePath, is_name, segment
from normlab.client.publishing import Publishing
from normlab.client.transfers import OnProgress, save_verified
from normlab.diagnosis import Diagnosis
from normlab.errors import Invalid, NotFound, Unavailable
from normlab.records import ConfusionMatrix, Evaluation, StoredFile
from normlab.schema.answers import (
    ActivationHistory,
    Checkpoint,
    Curves,
    LayerHistory,
    Metrics,
    Page,
    RecordedLayer,
)
from normlab.schema.listings import SeriesByName, SeriesByRun
from normlab.schema.publishing import ONNX_FILE, Export


class Results(Publishing):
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
        return self._get(LayerHistory, f"/runs/{run_id}/statistics/{segment(layer)}")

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

    def follow_log(self, run_id: int) -> Callable[[], str]:
        """A function that returns what the log has gained since it was last called."""
        after = "0"

        def read() -> str:
            nonlocal after
            with self._connection.stream("GET", f"/runs/{run_id}/logs", {"after": after}) as response:
                text, after = response.read().decode(), response.headers["X-Last-Line"]
            return text

        return read

    def checkpoints(self, run_id: int) -> list[Checkpoint]:
        """Each with its step, scores and files."""
        return self._get(Page[Checkpoint], f"/runs/{run_id}/checkpoints").items

    def download(
        self,
        run_id: int | str,
        folder: FilePath,
        *,
        ref: str | int = "recommended",
        files: Sequence[str] = (),
        onnx: bool = False,
        on_progress: OnProgress | None = None,
    ) -> list[Path]:
        """Save a checkpoint's `files`, or all of them, each checked against its SHA-256.

        `ref` is "recommended", "best", "last", "recalibrated", "adapted" or a step. A published name may
        stand for the run and `ref`. With `onnx`, a worker first exports model.onnx where it is missing.
        """
        if is_name(run_id):
            if ref != "recommended":
                raise Invalid.at("ref", "A published model is one checkpoint. Name a version, as in churn@2.")
            published = self.publication(str(run_id))
            run_id, ref = published.run_id, published.ref
        checkpoint = self._find_checkpoint(int(run_id), str(ref))
        if onnx and all(file.name != ONNX_FILE for file in checkpoint.files):
            checkpoint.files.append(self._export_onnx(int(run_id), checkpoint.ref))
        if onnx and files:
            files = list(dict.fromkeys([*files, ONNX_FILE]))
        stored = {file.name: file for file in checkpoint.files}
        if missing := [name for name in files if name not in stored]:
            raise NotFound(f"This checkpoint has no {missing[0]}, only {', '.join(stored)}.")
        saved = []
        for file in (stored[name] for name in files or stored):
            target = Path(folder, Path(file.name).name)
            path = f"/runs/{run_id}/checkpoints/{checkpoint.ref}/{segment(file.name)}"
            with self._connection.stream("GET", path) as response:
                save_verified(response.iter_bytes(), target, file.size, file.sha256, on_progress)
            saved.append(target)
        return saved

    def _export_onnx(self, run_id: int, ref: str) -> StoredFile:
        path = f"/runs/{run_id}/checkpoints/{ref}/onnx"
        while (export := self._connection.ask(Export, "POST", path, params={"wait": 20})).file is None:
            if export.waiting_for:
                raise Unavailable(f"{export.waiting_for} The export stays queued: ask again later.")
        return export.file

    def _find_checkpoint(self, run_id: int, ref: str) -> Checkpoint:
        checkpoints = self.checkpoints(run_id)
        for checkpoint in checkpoints:
            is_as_trained = checkpoint.ref not in ("recalibrated", "adapted")
            other_names = ["recommended"] * checkpoint.recommended + [str(checkpoint.step)] * is_as_trained
            if ref in (checkpoint.ref, *other_names):
                return checkpoint
        known = ", ".join(f"{each.ref} (step {each.step})" for each in checkpoints) or "none"
        raise NotFound(f"Run {run_id} has no checkpoint {ref}; it has {known}.")
