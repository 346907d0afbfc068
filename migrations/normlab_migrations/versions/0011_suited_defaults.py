"""Stored specs spell out the defaults that have changed, and scores are stored by split and name alone.

Until now a spec meant 5 epochs at batch size 64, accuracy and the likeliest class for any classes, in a
preset a bias before the L2 layers, and for a pretrained model SGD and live statistics.
"""

import json
from collections import Counter, defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

Document = dict[str, Any]

L2_LAYERS = ("l2_norm", "normalize_scale")


def _table(name: str, *plain: str, json_columns: tuple[str, ...] = ()) -> sa.TableClause:
    return sa.table(name, *map(sa.column, plain), *(sa.column(each, sa.JSON) for each in json_columns))


DATASETS = _table("datasets", "name", json_columns=("manifest",))
EXPERIMENTS = _table("experiments", "id", json_columns=("spec", "document"))
STARTING_POINTS = _table("starting_points", "run_id", "ref", json_columns=("network",))
CHECKPOINTS = _table("checkpoints", "run_id", "ref", "scores")
RUNS = _table(
    "runs",
    "id",
    "experiment_id",
    "dataset",
    "results",
    "evaluation",
    "confusion_matrix",
    json_columns=("spec",),
)


def upgrade() -> None:
    _pin_specs()
    _name_scores()
    _score_classes()


def _pin_specs() -> None:
    connection = op.get_bind()
    imbalanced = set()
    for name, manifest in connection.execute(sa.select(DATASETS)).all():
        if (counts := manifest.get("class_counts", {}).values()) and max(counts) > 3 * min(counts):
            imbalanced.add(name)

    # For each experiment: whether each of its runs had that bias, and whether its classes are imbalanced.
    biased, ranked = defaultdict(list), defaultdict(list)
    fine_tuned = set()
    trained = RUNS.c.dataset.is_not(None)
    for run in connection.execute(sa.select(*RUNS.c["id", "experiment_id", "dataset"]).where(trained)).all():
        spec = connection.execute(sa.select(RUNS.c.spec).where(RUNS.c.id == run.id)).scalar_one()
        biased[run.experiment_id].append(has_bias := _has_default_bias(spec.get("network", {})))
        ranked[run.experiment_id].append(is_imbalanced := run.dataset in imbalanced)
        if spec.get("network", {}).get("pretrained"):
            fine_tuned.add(run.experiment_id)
        if has_bias or is_imbalanced:
            _update(RUNS, {"id": run.id}, spec=_pinned(spec, has_bias, is_imbalanced))

    for row_id in biased:
        row = connection.execute(sa.select(EXPERIMENTS).filter_by(id=row_id)).one()
        pins = all(biased[row_id]), any(ranked[row_id])
        _update(EXPERIMENTS, {"id": row_id}, spec=_pinned(row.spec, *pins))
        if row.document is not None:  # As it was submitted. Tuning plans its further trials from it.
            document = _pinned(row.document, *pins)
            if row_id in fine_tuned:
                document["training"].setdefault("optimizer", "sgd")
            if row_id in fine_tuned and not document["network"].get("start_from"):  # Or it inherits a norm.
                document["network"] = {"norm": "batch_norm"} | document["network"]
            _update(EXPERIMENTS, {"id": row_id}, document=document)

    for run_id, ref, network in connection.execute(sa.select(STARTING_POINTS)).all():
        if _has_default_bias(network):
            _update(STARTING_POINTS, {"run_id": run_id, "ref": ref}, network=_with_bias(network))


def _has_default_bias(network: Document) -> bool:
    preset = network.get("preset")
    return preset is not None and preset.get("bias") is None and network["norm"]["type"] in L2_LAYERS


def _with_bias(network: Document) -> Document:
    if not (preset := network.get("preset")):
        return network
    return network | {"preset": ({"type": preset} if isinstance(preset, str) else preset) | {"bias": True}}


def _pinned(spec: Document, has_bias: bool, is_imbalanced: bool) -> Document:
    training = {"batch_size": 64} | (spec.get("training") or {})
    if training.get("epochs") is None and training.get("steps") is None:
        training["epochs"] = 5
    if is_imbalanced:
        training |= {"metric": training.get("metric") or "accuracy", "tune_thresholds": False}
    return spec | {"training": training} | ({"network": _with_bias(spec["network"])} if has_bias else {})


def _name_scores() -> None:
    """The first release stored three scores, each in a field of its own."""

    def by_split(old: Document) -> Document:
        scores: Document = {"val": {}, "test": {}}
        for split, name in (("val", "loss"), ("val", "accuracy"), ("test", "accuracy")):
            if (value := old.pop(f"{split}_{name}", None)) is not None:
                scores[split][name] = value
        return scores

    connection = op.get_bind()
    has_results = RUNS.c.results.is_not(None)
    for run_id, text in connection.execute(sa.select(*RUNS.c["id", "results"]).where(has_results)).all():
        if "scores" not in (results := json.loads(text)):
            results["scores"] = by_split(results)
            _update(RUNS, {"id": run_id}, results=json.dumps(results))
    for run_id, ref, text in connection.execute(sa.select(CHECKPOINTS)).all():
        if "val" not in (scores := json.loads(text)):
            _update(CHECKPOINTS, {"run_id": run_id, "ref": ref}, scores=json.dumps(by_split(scores)))


def _score_classes() -> None:
    """The first release kept only the confusion matrix, which gives each class's scores."""
    connection = op.get_bind()
    unscored = sa.select(RUNS.c.id).where(RUNS.c.evaluation.is_(None), RUNS.c.confusion_matrix.is_not(None))
    for run_id in connection.scalars(unscored).all():
        stored = connection.execute(sa.select(RUNS.c.confusion_matrix).where(RUNS.c.id == run_id))
        matrix = json.loads(stored.scalar_one())
        hits, samples, taken = Counter[int](), Counter[int](), Counter[int]()
        for true, predicted, count in matrix["cells"]:
            hits[true] += count * (true == predicted)
            samples[true] += count
            taken[predicted] += count
        classes = [
            {
                "name": name,
                "samples": samples[index],
                "precision": _share(hits[index], taken[index]),
                "recall": _share(hits[index], samples[index]),
                "f1": _share(2 * hits[index], samples[index] + taken[index]),
            }
            for index, name in enumerate(matrix["classes"])
        ]
        _update(RUNS, {"id": run_id}, evaluation=json.dumps({"classes": classes}))


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _update(table: sa.TableClause, key: Document, **values: object) -> None:
    op.get_bind().execute(table.update().filter_by(**key).values(values))
