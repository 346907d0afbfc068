"""Trains specs in this process, on one thread, and keeps their measurements."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from benchmarks.diagnosis.data import prepared
from benchmarks.fashion_mnist import DEBIAN_FOLDER
from normlab.datasets.format import read_manifest
from normlab.diagnosis import Measurements
from normlab.limits import Limits
from normlab.spec import DataFacts, Document, Spec, plan_experiment
from normlab_workers.protocol import Failed, Succeeded, Train


@dataclass(frozen=True)
class Lab:
    """A scratch folder with datasets, and the measurements of each spec that was trained."""

    folder: Path
    fashion_mnist: Path = DEBIAN_FOLDER

    def spec(self, document: Document) -> Spec:
        """Validated as the service would."""
        (run,) = plan_experiment(document, self._facts, Limits()).runs
        return run.spec

    def command(self, spec: Spec) -> Train:
        return Train(
            spec=spec,
            dataset_folder=self._dataset(spec.dataset),
            work_folder=self.folder,
            resume_folder=None,
            gpus=[],
            threads=1,
        )

    def measurements(self, spec: Spec) -> Measurements:
        """Trains the spec unless it has been trained before."""
        path = (
            self.folder / "runs" / f"{hashlib.sha256(spec.model_dump_json().encode()).hexdigest()[:20]}.json"
        )
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(self._train(spec).model_dump_json())
        return Measurements.model_validate_json(path.read_bytes())

    def _train(self, spec: Spec) -> Measurements:
        # Scoring stored measurements needs no torch.
        from normlab_workers.jobs.train import train
        from normlab_workers.runtime.channel import Channel

        outcome = train(self.command(spec), Channel(lambda _: None), publish=False)
        if not isinstance(outcome, Succeeded | Failed) or outcome.measurements is None:
            raise RuntimeError(f"{spec.model_dump_json()} ended without measurements: {outcome}")
        return outcome.measurements

    def _dataset(self, name: str) -> Path:
        return prepared(name, self.folder / "datasets", self.fashion_mnist)

    def _facts(self, name: str) -> DataFacts:
        return read_manifest(self._dataset(name)).facts()
