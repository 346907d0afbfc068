"""A report as HTML, with its plots drawn as SVG."""

import math
from dataclasses import dataclass
from importlib import resources

import jinja2

from normlab.diagnosis import signals
from normlab.diagnosis.findings import Diagnosis
from normlab.diagnosis.measurements import LayerMeasurements, Measurements

_MOST_LAYERS = 12
_MOST_DOTS = 512


@dataclass(frozen=True)
class Scatter:
    """Running values against true ones, both scaled to run from 0 to 1."""

    title: str
    dots: list[tuple[float, float]]
    low: float
    high: float
    left_out: int
    """The channels whose values are not finite."""


@dataclass(frozen=True)
class LayerRow:
    name: str
    gap: signals.Gap
    level: float
    """1 is the alarm."""
    is_broken: bool


def render(diagnosis: Diagnosis, measured: Measurements, repair: str | None, *, whole_page: bool) -> str:
    learning = [layer for layer in measured.layers if not layer.frozen]
    worst = sorted(learning, key=_level, reverse=True)[:_MOST_LAYERS]
    blamed = (layer for finding in diagnosis.findings for layer in learning if layer.layer == finding.layer)
    shown = next(blamed, worst[0] if worst else None)
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        diagnosis=diagnosis,
        repair=repair,
        whole_page=whole_page,
        layers=[_row(layer) for layer in learning if layer in worst],
        layer_count=len(learning),
        shown=shown and shown.layer,
        scatters=_scatters(shown) if shown else [],
    )


def _level(layer: LayerMeasurements) -> float:
    return math.inf if signals.broken_channels(layer) else signals.alarm_level(layer)


def _row(layer: LayerMeasurements) -> LayerRow:
    return LayerRow(
        layer.layer, signals.running_gap(layer), _level(layer), bool(signals.broken_channels(layer))
    )


def _scatters(layer: LayerMeasurements) -> list[Scatter]:
    def deviations(variances: list[float]) -> list[float]:
        return [math.sqrt(each) if each >= 0 else math.nan for each in variances]

    return [
        _scatter("Mean", layer.true_mean, layer.running_mean),
        _scatter("Standard deviation", deviations(layer.true_var), deviations(layer.running_var)),
    ]


def _scatter(title: str, true: list[float], running: list[float]) -> Scatter:
    pairs = [pair for pair in zip(true, running, strict=True) if all(map(math.isfinite, pair))]
    values = [value for pair in pairs for value in pair] or [0.0]
    low, high = min(values), max(values)
    dots = [((x - low) / (high - low or 1), (y - low) / (high - low or 1)) for x, y in pairs]
    return Scatter(title, dots[:: len(dots) // _MOST_DOTS + 1], low, high, len(true) - len(pairs))
