"""The charts of what flows through all layers. The browser fetches their numbers from the API."""

import math

from sqlalchemy.orm import Session

from normlab.diagnosis.rules.stability import Activation
from normlab.records import Record
from normlab.service.store import activations
from normlab.service.store.tables import Run
from normlab.web.pages.styles import Style, numbered_style
from normlab.web.proxy import path_prefix

MOST_COLOURED = 4

_TITLES: dict[Activation, str] = {
    "input_rms": "RMS of each norm's input",
    "input_max": "Largest value of that input",
    "gradient_norm": "Norm of the gradient at that input",
    "attention_logit_max": "Largest attention logit",
}


class ActivationChart(Record):
    title: str
    series: Activation
    coloured: list[str]
    """The layers that have `styles`. The others are faint."""
    styles: list[Style]
    source: str
    revision: str


def activation_charts(session: Session, run: Run, wanted: str | None) -> list[ActivationChart]:
    """Of many layers, these stand out: the wanted one, the first, the last, and the largest at present."""
    if (newest := activations.newest(session, run.id)) is None:
        return []
    charts, styles = [], dict[str, Style]()
    for series, title in _TITLES.items():
        values = {layer: each[series] for layer, each in newest.layers.items() if series in each}
        if not (layers := list(values)):
            continue
        largest = max(layers, key=lambda layer: math.inf if math.isnan(value := values[layer]) else value)
        notable = layers if len(layers) <= MOST_COLOURED else (wanted, layers[0], layers[-1], largest)
        coloured = [layer for layer in layers if layer in notable]
        charts.append(
            ActivationChart(
                title=title,
                series=series,
                coloured=coloured,
                styles=[styles.setdefault(layer, numbered_style(len(styles))) for layer in coloured],
                source=f"{path_prefix()}/api/v1/runs/{run.id}/activations",
                revision=f"{newest.step} {run.status}",
            )
        )
    return charts
