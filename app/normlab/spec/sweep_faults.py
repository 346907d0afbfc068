"""Faults and warnings over a sweep, each told once."""

from collections import Counter
from collections.abc import Iterable

from pydantic import Field, JsonValue

from normlab.errors import MOST_FAULTS, Fault
from normlab.spec.model import Spec
from normlab.spec.short_names import label_point, shorten

Point = dict[str, JsonValue]

_FAULTS_PER_PLACE = 3


class DisplacedFault(Fault, frozen=True):
    written_at: str = Field(exclude=True)
    """Where the document has it, if not at its `place`: under `sweep` or `tune`, or a misspelt key."""


def written_at(fault: Fault) -> str:
    return fault.written_at if isinstance(fault, DisplacedFault) else fault.place


class Findings:
    def __init__(self, spec: Spec, point_count: int) -> None:
        self._spec, self._point_count = spec, point_count
        self._points: dict[Fault, list[Point]] = {}

    def add(self, faults: Iterable[Fault], point: Point) -> None:
        for fault in dict.fromkeys(faults):
            self._points.setdefault(fault, []).append(point)

    def merged(self) -> list[Fault]:
        """Each with the first point that has it."""
        told: Counter[str] = Counter()
        merged = []
        for fault, points in self._points.items():
            told[fault.place] += 1
            if told[fault.place] <= _FAULTS_PER_PLACE:
                message = fault.message + self._where(points)
                written = self._varied_at(written_at(fault), points[0]) or written_at(fault)
                merged.append(
                    Fault(place=fault.place, message=message)
                    if written == fault.place
                    else DisplacedFault(place=fault.place, message=message, written_at=written)
                )
        return merged[:MOST_FAULTS]

    def _where(self, points: list[Point]) -> str:
        if len(points) == self._point_count:
            return ""
        others = f" and {len(points) - 1} more" if len(points) > 1 else ""
        return f" (at the sweep point {shorten(label_point(points[0]), 200)}{others})"

    def _varied_at(self, place: str, point: Point) -> str | None:
        varied = {path: f"sweep.{path}" for path in point} | {
            path: f"tune.{path}" for path in self._spec.tune
        }
        if around := [path for path in varied if is_within(place, path)]:
            path = max(around, key=len)
            if path in self._spec.tune:
                return varied[path]
            return f"{varied[path]}.{self._spec.sweep[path].index(point[path])}{place.removeprefix(path)}"
        return next((written for path, written in varied.items() if is_within(path, place)), None)


def is_within(inner: str, outer: str) -> bool:
    return f"{inner}.".startswith(f"{outer}.")
