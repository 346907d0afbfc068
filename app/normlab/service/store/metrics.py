"""Metric series, kept in blocks of packed points: 100,000 points are 100 rows, and NaN stays NaN."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import and_, not_, select
from sqlalchemy.orm import Session

from normlab.records import Series
from normlab.service.store.tables import MetricBlock

POINT = np.dtype([("step", "<i8"), ("value", "<f8")])
POINTS_PER_BLOCK = 1024

Points = NDArray[Any]


def append(session: Session, run_id: int, name: str, series: Series) -> None:
    """Add the points that lie after the stored ones, so that a repeated write changes nothing."""
    points = np.empty(len(series.steps), POINT)
    points["step"], points["value"] = series.steps, series.values

    newest_first = (
        select(MetricBlock).filter_by(run_id=run_id, name=name).order_by(MetricBlock.first_step.desc())
    )
    if last := session.scalar(newest_first.limit(1)):
        stored = _unpack(last.points)
        points = points[points["step"] > last.last_step]
        room = POINTS_PER_BLOCK - len(stored)
        _fill(last, np.concatenate([stored, points[:room]]))
        points = points[room:]

    for start in range(0, len(points), POINTS_PER_BLOCK):
        block = MetricBlock(run_id=run_id, name=name)
        _fill(block, points[start : start + POINTS_PER_BLOCK])
        session.add(block)


def drop_after(session: Session, run_id: int, step: int) -> None:
    for block in session.scalars(
        select(MetricBlock).filter_by(run_id=run_id).where(MetricBlock.last_step > step)
    ):
        if block.first_step > step:
            session.delete(block)
        else:
            points = _unpack(block.points)
            _fill(block, points[points["step"] <= step])


def read(
    session: Session,
    run_id: int,
    *,
    max_points: int,
    names: Collection[str] = (),
    after: Mapping[str, int] | None = None,
) -> dict[str, Series]:
    """`after` gives, for any of the series, the last step that the caller already has."""
    after = after or {}
    known = (and_(MetricBlock.name == name, MetricBlock.last_step <= step) for name, step in after.items())
    query = (
        select(MetricBlock.name, MetricBlock.points)
        .where(MetricBlock.run_id == run_id, *map(not_, known))
        .order_by(MetricBlock.name, MetricBlock.first_step)
    )
    if names:
        query = query.where(MetricBlock.name.in_(names))
    blocks: defaultdict[str, list[bytes]] = defaultdict(list)
    for name, packed in session.execute(query):
        blocks[name].append(packed)

    series = {}
    for name, parts in blocks.items():
        points = _unpack(b"".join(parts))
        points = thin(points[points["step"] > after.get(name, -1)], max_points)
        series[name] = Series(steps=points["step"].tolist(), values=points["value"].tolist())
    return series


def thin(points: Points, max_points: int) -> Points:
    """At most `max_points` real points: both ends, and each bucket's extremes, so that a spike survives."""
    if len(points) <= max_points:
        return points
    values = points["value"]
    ends = [0, len(points) - 1] if max_points >= 4 else []
    buckets = max((max_points - len(ends)) // 2, 1)
    edges = np.linspace(0, len(points), buckets + 1).astype(np.int64)
    # Buckets differ in length by one at most; the shorter ones repeat their last point.
    members = np.minimum(edges[:-1, None] + np.arange(np.diff(edges).max()), edges[1:, None] - 1)
    bucketed, each = values[members], np.arange(buckets)
    # argmax and argmin both pick a NaN first, which is the point that a reader most needs to see.
    kept = np.concatenate([members[each, bucketed.argmax(1)], members[each, bucketed.argmin(1)], ends])
    return points[np.unique(kept[:max_points].astype(np.int64))]


def _unpack(packed: bytes) -> Points:
    return np.frombuffer(packed, POINT)


def _fill(block: MetricBlock, points: Points) -> None:
    block.first_step, block.last_step = int(points["step"][0]), int(points["step"][-1])
    block.points = points.tobytes()
