"""The charts of one normalization layer. The browser fetches their numbers from the API."""

from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote

import safetensors.numpy
from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from normlab.diagnosis.signals import alarm_level
from normlab.records import Record
from normlab.schema.answers import RecordedLayer
from normlab.service.store.statistics import list_layers
from normlab.service.store.tables import LayerSnapshot, Run
from normlab.web.pages.styles import Style, numbered_style, run_style
from normlab.web.proxy import path_prefix


class LayerChart(Record):
    element: Literal["heat-map", "truth-chart", "layer-curves"]
    title: str
    series: list[str]
    """The names of what it draws, in the answer of `source`."""
    signed: bool = False
    styles: list[Style] = Field(default_factory=list)
    source: str = ""
    revision: str = ""
    """It changes when `source` has more to give."""


def _curves(title: str, *series: str) -> LayerChart:
    styles = [numbered_style(index) for index in range(len(series))]
    return LayerChart(element="layer-curves", title=title, series=list(series), styles=styles)


# A layer gets those whose series it has.
CHARTS = (
    LayerChart(element="heat-map", title="Running mean", series=["running_mean"], signed=True),
    LayerChart(element="heat-map", title="Running variance", series=["running_var"]),
    LayerChart(
        element="truth-chart", title="Mean, running against true", series=["running_mean", "true_mean"]
    ),
    LayerChart(
        element="truth-chart", title="Variance, running against true", series=["running_var", "true_var"]
    ),
    LayerChart(element="heat-map", title="Weight", series=["weight"]),
    LayerChart(element="heat-map", title="Bias", series=["bias"], signed=True),
    _curves("Distance from each batch", "batch_mean_gap", "batch_variance_gap"),
    _curves("Norm of the input", "input_norm_min", "input_norm_median", "input_norm_max"),
)


@dataclass(frozen=True)
class LayerView:
    layers: list[RecordedLayer]
    shown: RecordedLayer
    charts: list[LayerChart]
    alarm_levels: dict[str, float]
    """How far each layer's running statistics are off, where 1 is too far. Empty until they are measured."""
    is_frozen: bool
    """Whether all of those keep their statistics on purpose, so that no level is too far."""


def layer_view(session: Session, run: Run, wanted: str | None) -> LayerView | None:
    """Of the layer with this name, or else of the worst. None until a layer is recorded."""
    layers = list_layers(session, run.id)
    if not layers:
        return None
    measured = run.measurements.layers if run.measurements else []
    levels = {each.layer: alarm_level(each) for each in measured}
    shown = max(layers, key=lambda layer: (layer.layer == wanted, levels.get(layer.layer, 0)))
    snapshots = select(LayerSnapshot).filter_by(run_id=run.id, layer=shown.layer)
    newest = session.scalar(snapshots.order_by(LayerSnapshot.step.desc()).limit(1))
    if newest is None:  # A resume has just dropped them.
        return None

    recorded = set(safetensors.numpy.load(newest.vectors))
    if shown.layer in levels:
        recorded |= {"true_mean", "true_var"}
    address = {
        "source": f"{path_prefix()}/api/v1/runs/{run.id}/statistics/{quote(shown.layer, safe='')}",
        "revision": f"{newest.step} {run.status}",
    }
    charts = [
        chart.model_copy(update={**address, "styles": chart.styles or [run_style(run.id)]})
        for chart in CHARTS
        if recorded.issuperset(chart.series)
    ]
    return LayerView(layers, shown, charts, levels, is_frozen=all(each.frozen for each in measured))
