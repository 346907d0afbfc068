"""What a run's page shows of its test split: the confusion matrix, the classes' scores and the charts."""

from dataclasses import dataclass

import numpy as np

from normlab.records import ClassScores, ConfusionMatrix, Evaluation, ForecastExample
from normlab.scores.formulas import class_totals
from normlab.web.pages.charts import Line, LineChart
from normlab.web.pages.styles import NEUTRAL, Style, numbered_style

MOST_CLASSES = 20


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    counts: list[list[int]]
    totals: list[int]
    """The test samples of each class shown, whatever was predicted for them."""
    all_classes: int


@dataclass(frozen=True)
class EvaluationView:
    details: Evaluation
    classes: list[ClassScores]
    """All of a few, or the weakest of many."""
    charts: list[LineChart]


def most_confused(matrix: ConfusionMatrix) -> Confusion:
    """The classes that take part in the most mistakes, in their own order."""
    hits, samples, predicted = class_totals(matrix)
    shown = np.sort(np.argsort(2 * hits - samples - predicted, kind="stable")[:MOST_CLASSES]).tolist()
    return Confusion(
        classes=[matrix.classes[index] for index in shown],
        counts=matrix.among(shown),
        totals=samples[shown].tolist(),
        all_classes=len(matrix.classes),
    )


def evaluation_view(evaluation: Evaluation, style: Style) -> EvaluationView:
    classes = evaluation.classes
    if len(classes) > MOST_CLASSES:
        classes = sorted(classes, key=lambda each: 1 if each.f1 is None else each.f1)[:MOST_CLASSES]
    if evaluation.forecasts:
        return EvaluationView(evaluation, classes, [_forecast(each, style) for each in evaluation.forecasts])
    charts = [_predicted_against_true(evaluation, style)] if evaluation.true else _curves(evaluation, style)
    return EvaluationView(evaluation, classes, charts)


def _curves(evaluation: Evaluation, style: Style) -> list[LineChart]:
    if not evaluation.curves:
        return []
    roc, precision = [], []
    for index, each in enumerate(evaluation.curves):
        own = numbered_style(index) if len(evaluation.curves) > 1 else style
        roc.append(Line(name=each.name, style=own, x=each.false_positive_rate, y=each.recall))
        precision.append(Line(name=each.name, style=own, x=each.recall, y=each.precision))
    roc.append(_guide("baseline", [0, 1], [0, 1]))
    if len(evaluation.curves) == 1:
        share = evaluation.curves[0].precision[-1]  # At the last threshold, every sample is taken for it.
        precision.append(_guide("baseline", [0, 1], [share, share]))
    return [
        LineChart(title=title, lines=lines, x_title=x, y_title=y, x_is_step=False, y_include=[0, 1])
        for title, lines, x, y in (
            ("ROC curve", roc, "false positive rate", "recall"),
            ("Precision against recall", precision, "recall", "precision"),
        )
    ]


def _predicted_against_true(evaluation: Evaluation, style: Style) -> LineChart:
    span = [min(evaluation.true), max(evaluation.true)]
    samples = Line(name="samples", style=style, x=evaluation.true, y=evaluation.predicted, dots=True)
    return LineChart(
        title="Predicted against true",
        lines=[samples, _guide("perfect", span, span)],
        x_title="true",
        y_title="predicted",
        x_is_step=False,
    )


def _forecast(example: ForecastExample, style: Style) -> LineChart:
    def line(name: str, style: Style, values: list[float | None], first: int) -> Line:
        y = [np.nan if value is None else value for value in values]
        return Line(name=name, style=style, x=list(range(first, first + len(y))), y=y)

    truth = line("true", NEUTRAL, [*example.history, *example.true], 1 - len(example.history))
    return LineChart(
        title=example.name,
        lines=[truth, line("forecast", style, example.predicted, 1)],
        x_title="steps ahead",
    )


def _guide(name: str, x: list[float], y: list[float]) -> Line:
    return Line(name=name, style=NEUTRAL, x=x, y=y, faint=True)
