"""Each normalization layer's statistics through training."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
import safetensors.numpy
from sqlalchemy import bindparam, delete, func, insert, select
from sqlalchemy.orm import Session

from normlab.errors import NotFound
from normlab.schema.answers import LayerHistory, RecordedLayer
from normlab.schema.events import StatisticsRecorded
from normlab.service.store.tables import ActivationReading, LayerSnapshot

# Built once, since that takes longer than running them.
_DROP_STEP = delete(LayerSnapshot).filter_by(run_id=bindparam("of_run"), step=bindparam("at_step"))
_ADD_LAYERS = insert(LayerSnapshot)


def record(session: Session, run_id: int, events: Sequence[StatisticsRecorded]) -> None:
    """Store each snapshot, in place of any earlier one of its step."""
    if snapshots := {each.step: each.layers for each in events}:
        session.connection().execute(_DROP_STEP, [{"of_run": run_id, "at_step": step} for step in snapshots])
    rows = [
        {"run_id": run_id, "step": step, "position": position, "vectors": _pack(layer.series)}
        | {"layer": layer.layer, "type": layer.type, "channels": layer.channels}
        for step, layers in snapshots.items()
        for position, layer in enumerate(layers)
    ]
    if rows:
        session.connection().execute(_ADD_LAYERS, rows)


def drop_after(session: Session, run_id: int, step: int) -> None:
    for table in (LayerSnapshot, ActivationReading):
        session.execute(delete(table).where(table.run_id == run_id, table.step > step))


def count_steps(session: Session, run_id: int) -> int:
    steps = select(func.count(LayerSnapshot.step.distinct())).filter_by(run_id=run_id, position=0)
    return session.execute(steps).scalar_one()


def list_layers(session: Session, run_id: int) -> list[RecordedLayer]:
    identity = (LayerSnapshot.layer, LayerSnapshot.type, LayerSnapshot.channels)
    query = select(*identity).filter_by(run_id=run_id).group_by(*identity)
    rows = session.execute(query.order_by(func.min(LayerSnapshot.position)))
    return [RecordedLayer(layer=layer, type=type_, channels=channels) for layer, type_, channels in rows]


def read_history(session: Session, run_id: int, layer: str) -> LayerHistory:
    query = select(LayerSnapshot.step, LayerSnapshot.vectors).filter_by(run_id=run_id, layer=layer)
    snapshots = {
        step: safetensors.numpy.load(packed)
        for step, packed in session.execute(query.order_by(LayerSnapshot.step))
    }
    if not snapshots:
        known = ", ".join(recorded.layer for recorded in list_layers(session, run_id)) or "none"
        raise NotFound(f"Run {run_id} has no statistics of a layer {layer!r}. Its recorded layers: {known}.")

    widths = {name: len(vector) for vectors in snapshots.values() for name, vector in vectors.items()}
    series = {
        name: [
            vectors[name].tolist() if name in vectors else [math.nan] * width
            for vectors in snapshots.values()
        ]
        for name, width in sorted(widths.items())
    }
    return LayerHistory(steps=list(snapshots), series=series)


def _pack(series: dict[str, list[float]]) -> bytes:
    """As `safetensors.numpy.save` would, which takes several times as long as storing the row."""
    names = sorted(series)
    values = np.fromiter(chain.from_iterable(series[name] for name in names), "<f4")
    return _header(tuple((name, len(series[name])) for name in names)) + values.tobytes()


@lru_cache(maxsize=256)
def _header(lengths: tuple[tuple[str, int], ...]) -> bytes:
    packed = safetensors.numpy.save({name: np.zeros(length, np.float32) for name, length in lengths})
    return packed[: 8 + int.from_bytes(packed[:8], "little")]
