"""What a run's results say beyond its own scores, where its task has naive models or forecasts to show."""

import math

import torch
from torch import Tensor, nn

from normlab.datasets.preview import show_sample
from normlab.records import ForecastExample, Results, SplitScores
from normlab_workers.training.data.samples import DeviceSplit
from normlab_workers.training.ranks.group import Ranks
from normlab_workers.training.setup import ScoredSplit, Setup

SHOWN_FORECASTS = 6


def with_naive_models(results: Results, setup: Setup, test_split: DeviceSplit, test: ScoredSplit) -> Results:
    """The one that validates best becomes the baseline, since beating a series' mean proves nothing."""
    scored = {
        name: [setup.score(model, split, Ranks(), lambda: None) for split in (setup.val, test_split)]
        for name, model in setup.task.naive_models().items()
    }
    if not scored:
        return results.model_copy(update={"baseline_name": setup.task.baseline_name})
    scores = {name: SplitScores(val=val.scores, test=test.scores) for name, (val, test) in scored.items()}
    scores["the mean"], metric = results.baseline, setup.task.metric
    best = min(scores, key=lambda name: metric.sort_key(scores[name].val[metric.name]))
    naive = scored[best][1].outputs if best in scored else None
    update = {
        "baseline": scores.pop(best),
        "baseline_name": best,
        "other_baselines": results.other_baselines | scores,
        "test_gain_error": test.task.gain_error(test.outputs, test.targets, naive),
    }
    return results.model_copy(update=update)


@torch.no_grad()
def forecast_examples(setup: Setup, model: nn.Module, test_split: DeviceSplit) -> list[ForecastExample]:
    if setup.plan.kind != "series":
        return []
    rows = torch.linspace(0, len(test_split) - 1, SHOWN_FORECASTS).long().unique()
    windows, targets = test_split.take(rows)
    shown = max(3 * targets.shape[1], 50)
    return [
        ForecastExample(
            index=row,
            name=str(show_sample(setup.dataset.manifest, setup.dataset.test, row).label),
            history=_values(window[0, -shown:]),
            true=_values(true),
            predicted=_values(own),
        )
        for row, window, true, own in zip(rows.tolist(), windows, targets, model.eval()(windows), strict=True)
    ]


def _values(values: Tensor) -> list[float | None]:
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in values.tolist()]
