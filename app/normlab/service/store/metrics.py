"""Metric series, kept in blocks of packed points: 100,000 points are 100 rows, and NaN stays NaN."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import bindparam, case, delete, func, insert, select, tuple_
from sqlalchemy.orm import Session

from normlab.records import Series
from normlab.service.store.tables import MetricBlock

POINT = np.dtype([("step", "<i8"), ("value", "<f8")])
POINTS_PER_BLOCK = 1024

Points = NDArray[Any]

# Built once, since that takes longer than running them.
_OF_SERIES = (MetricBlock.run_id == bindparam("of_run"), MetricBlock.name == bindparam("series"))
_START = select(func.max(MetricBlock.first_step)).where(
    *_OF_SERIES, MetricBlock.first_step <= bindparam("first")
)
_TOUCHED = MetricBlock.first_step.between(
    func.coalesce(_START.correlate(None).scalar_subquery(), bindparam("first")), bindparam("last")
)
_TAKE_BLOCKS = delete(MetricBlock).where(*_OF_SERIES, _TOUCHED).returning(MetricBlock.points)
"""The block in or after which the first point falls, and those up to the last point."""
_LAST_STARTS = (
    select(MetricBlock.name, func.max(MetricBlock.first_step))
    .where(
        MetricBlock.run_id == bindparam("of_run"), MetricBlock.name.in_(bindparam("names", expanding=True))
    )
    .group_by(MetricBlock.name)
)
_TAKE_LAST_BLOCKS = (
    delete(MetricBlock)
    .where(MetricBlock.run_id == bindparam("of_run"))
    .where(tuple_(MetricBlock.name, MetricBlock.first_step).in_(_LAST_STARTS.correlate(None)))
    .returning(MetricBlock.name, MetricBlock.points)
)
_ADD_BLOCKS = insert(MetricBlock)


def extend(session: Session, run_id: int, series: Mapping[str, Series]) -> int:
    """Add points in any order. The latest at a step counts, so a repeated write changes nothing.

    Returns how many series got a point at or before their last step. Without such, it takes two statements.
    """
    new = {name: _points_of(each) for name, each in series.items() if each.steps}
    if not new:
        return 0
    connection = session.connection()
    last = dict(connection.execute(_TAKE_LAST_BLOCKS, {"of_run": run_id, "names": list(new)}).all())
    blocks, rewritten = [], 0
    for name, points in new.items():
        stored, first = _unpack(last.get(name, b"")), int(points["step"].min())
        rewritten += bool(len(stored) and first <= stored["step"][-1])
        if len(stored) and first < stored["step"][0]:
            span = {"of_run": run_id, "series": name, "first": first, "last": int(points["step"].max())}
            earlier = _unpack(b"".join(connection.scalars(_TAKE_BLOCKS, span)))
            if span["last"] < stored["step"][0]:  # Other blocks may lie between these and the last.
                blocks.append({"run_id": run_id, "name": name, **_pack(stored)})
                stored = stored[:0]
            stored = np.concatenate([earlier, stored])
        latest_first = np.concatenate([stored, points])[::-1]
        points = latest_first[np.unique(latest_first["step"], return_index=True)[1]]
        for start in range(0, len(points), POINTS_PER_BLOCK):
            blocks.append({"run_id": run_id, "name": name, **_pack(points[start : start + POINTS_PER_BLOCK])})
    connection.execute(_ADD_BLOCKS, blocks)
    return rewritten


def append(session: Session, run_id: int, name: str, series: Series) -> None:
    extend(session, run_id, {name: series})


def drop_after(session: Session, run_id: int, step: int) -> None:
    later = delete(MetricBlock).filter_by(run_id=run_id).where(MetricBlock.last_step > step)
    for name, packed in session.execute(later.returning(MetricBlock.name, MetricBlock.points)).all():
        points = _unpack(packed)
        if len(kept := points[points["step"] <= step]):
            session.execute(insert(MetricBlock).values(run_id=run_id, name=name, **_pack(kept)))


def count_points(session: Session, run_id: int, names: Collection[str]) -> dict[str, int]:
    """Of those of these series that have any."""
    sizes = select(MetricBlock.name, func.sum(func.length(MetricBlock.points))).filter_by(run_id=run_id)
    query = sizes.where(MetricBlock.name.in_(names)).group_by(MetricBlock.name)
    return {name: int(size) // POINT.itemsize for name, size in session.execute(query)}


def read_values(session: Session, run_id: int, name: str) -> NDArray[np.float64]:
    return read_points(session, run_id, name)["value"]


def read_points(session: Session, run_id: int, name: str) -> Points:
    query = select(MetricBlock.points).filter_by(run_id=run_id, name=name).order_by(MetricBlock.first_step)
    return _unpack(b"".join(session.scalars(query)))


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
    query = (
        select(MetricBlock.name, MetricBlock.points)
        .where(MetricBlock.run_id == run_id)
        .order_by(MetricBlock.name, MetricBlock.first_step)
    )
    if after:
        query = query.where(MetricBlock.last_step > case(dict(after), value=MetricBlock.name, else_=-1))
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


def _points_of(series: Series) -> Points:
    points = np.empty(len(series.steps), POINT)
    points["step"], points["value"] = series.steps, series.values
    return points


def _unpack(packed: bytes) -> Points:
    return np.frombuffer(packed, POINT)


def _pack(points: Points) -> dict[str, Any]:
    steps = points["step"]
    return {"first_step": int(steps[0]), "last_step": int(steps[-1]), "points": points.tobytes()}
