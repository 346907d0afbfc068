"""Short specs that expand to the same runs as an earlier run or experiment."""

import json

from normlab.frames import flatten
from normlab.service.queue.transitions import require_trained
from normlab.service.store.tables import Experiment, Run
from normlab.spec import Document, Spec, apply_patch
from normlab.spec.experiment import document_of_run
from normlab.spec.writing import without_defaults


def clone_of_run(run: Run) -> Document:
    require_trained(run, "cloned")
    document: Document = without_defaults(Spec.model_validate(run.spec))
    return document


def clone_of_experiment(experiment: Experiment) -> Document:
    require_trained(experiment.runs[0], "cloned")
    return experiment.document or _reconstructed(experiment)


def _reconstructed(experiment: Experiment) -> Document:
    """Release 0.1.0 kept a spec only with its defaults filled in, which a sweep of a type would change."""
    spec = Spec.model_validate(experiment.spec)
    document, stored = without_defaults(spec), _fields(spec)
    indexed = [path for path, value in stored.items() if isinstance(value, list) and _is_indexed(path, spec)]
    document = apply_patch(document, {path: stored[path] for path in indexed})
    for run in {json.dumps(run.parameters): run for run in experiment.runs}.values():
        planned = _fields(Spec.model_validate(document_of_run(document, run.parameters, run.seed)))
        trained = _fields(Spec.model_validate(run.spec))
        lost = {
            path: value for path, value in trained.items() if planned.get(path) != value == stored.get(path)
        }
        document = apply_patch(document, lost)
    return document


def _fields(spec: Spec) -> Document:
    return flatten(json.loads(spec.model_dump_json(exclude={"sweep"})))


def _is_indexed(path: str, spec: Spec) -> bool:
    return path != "network.layers" and any(swept.startswith(f"{path}.") for swept in spec.sweep)
