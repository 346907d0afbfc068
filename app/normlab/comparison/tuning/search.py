"""Which values to try next.

Trials go in rounds, and each round is chosen from the rounds before it alone. So the outcome does not depend
on how many workers there are, on which is quicker, or on a crash. Optuna's study is rebuilt for each round.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import JsonValue

from normlab.comparison.tuning.range_edges import edge_of
from normlab.comparison.tuning.trials import Trial, Values, best_first
from normlab.scores.metrics import Metric
from normlab.spec.tuning import Range

optuna.logging.set_verbosity(optuna.logging.WARNING)

# For a sampler that keeps proposing what has been tried, as it will where few values are left.
_ASKS = 10, 1000
# Past the end of a range that may widen: so many more trials at most, each further out by this factor.
MOST_WIDENINGS, _WIDENING_FACTOR = 4, 3
_FEWEST_ON_A_PLATEAU = 3


@dataclass(frozen=True)
class Search:
    space: Mapping[str, Range | list[JsonValue]]
    whole: Collection[str]
    """The paths whose ranges hold only whole numbers."""
    budget: int
    metric: Metric

    def next_round(self, earlier: Sequence[Trial]) -> list[Values]:
        """Empty once the search is over. All of `earlier` have ended."""
        left = self.budget - len(earlier)
        if not earlier:
            return self._grid() or self._spread(min(left, max(3, self.budget // 3)))
        if left <= 0:
            return self._further_out(earlier) if -left < MOST_WIDENINGS else []
        study, tried = self._study(earlier), [trial.values for trial in earlier]
        for _ in range(min(left, max(2, self.budget // 5))):
            tried.append(self._ask(study, tried))
        return tried[len(earlier) :]

    def ranked(self, trials: Sequence[Trial]) -> list[Trial]:
        """The one to take first. Where several share the best score, as on a small split, that is the middle
        one: the lowest loss tends to lie at the plateau's edge, where training is about to break."""
        ranked = best_first(trials, self.metric)
        best = ranked[0].score
        plateau = [trial for trial in ranked if best is not None and trial.score == best]
        if len(plateau) < _FEWEST_ON_A_PLATEAU:
            return ranked
        offsets = [0.0] * len(plateau)
        for path, dimension in self.space.items():
            if isinstance(dimension, Range):
                places = [dimension.position_of(cast(float, trial.values[path])) for trial in plateau]
                middle = (min(places) + max(places)) / 2
                offsets = [
                    offset + abs(place - middle) for offset, place in zip(offsets, places, strict=True)
                ]
        chosen = plateau[offsets.index(min(offsets))]
        return [chosen, *(trial for trial in ranked if trial is not chosen)]

    def _further_out(self, earlier: Sequence[Trial]) -> list[Values]:
        """One more trial, if the best lies at the edge of a range that may widen, with none beyond it."""
        best, *others = self.ranked(earlier)
        for path, dimension in self.space.items():
            if best.score is None or isinstance(dimension, list) or not dimension.widen:
                continue
            value, *tried = (cast(float, trial.values[path]) for trial in (best, *others))
            side = edge_of(dimension, value, list(tried))
            further = value * _WIDENING_FACTOR if side == "high" else value / _WIDENING_FACTOR
            if side and not any((each - value) * (further - value) > 0 for each in tried):
                further = max(round(further), 1) if path in self.whole else float(f"{further:.3g}")
                return [best.values | {path: further}] if further != value else []
        return []

    def _grid(self) -> list[Values]:
        """The whole budget, if the one range is a grid."""
        (path, dimension), *_ = self.space.items()
        if isinstance(dimension, list) or not dimension.grid:
            return []
        values = (dimension.at(index / max(self.budget - 1, 1)) for index in range(self.budget))
        return [{path: value} for value in dict.fromkeys(self._tidy(path, each) for each in values)]

    def _spread(self, count: int) -> list[Values]:
        """Evenly over each range and list. So few random draws could all miss the part that trains at all."""
        spread: list[Values] = []
        for index in range(count):
            # Each path starts at another place, or large values would only ever meet large values.
            places = {path: (index + shift) % count for shift, path in enumerate(self.space)}
            values = {
                path: self._tidy(path, dimension.at((places[path] + 1) / (count + 1)))
                if isinstance(dimension, Range)
                else dimension[index % len(dimension)]
                for path, dimension in self.space.items()
            }
            if values not in spread:
                spread.append(values)
        return spread

    def _study(self, earlier: Sequence[Trial]) -> optuna.Study:
        """The sampler reads only the order of the trials, so it gets ranks, which divergence has too."""
        sampler = optuna.samplers.TPESampler(seed=len(earlier), n_startup_trials=1, multivariate=True)
        study = optuna.create_study(sampler=sampler)
        for rank, trial in enumerate(best_first(earlier, self.metric)):
            params = {
                path: dimension.index(trial.values[path])
                if isinstance(dimension, list)
                else trial.values[path]
                for path, dimension in self.space.items()
            }
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=self._distributions(), value=rank)
            )
        return study

    def _ask(self, study: optuna.Study, tried: Sequence[Values]) -> Values:
        """The study counts what it was asked for as running, and keeps its next proposal away from that."""
        at_random = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=len(tried)))
        for source, asks in zip((study, at_random), _ASKS, strict=True):
            for _ in range(asks):
                values = self._values(source.ask(self._distributions()).params)
                if values not in tried:
                    return values
        return values

    def _distributions(self) -> dict[str, BaseDistribution]:
        return {path: self._distribution(path) for path in self.space}

    def _distribution(self, path: str) -> BaseDistribution:
        """A list is searched by index, since Optuna takes no mappings as values."""
        dimension = self.space[path]
        if isinstance(dimension, list):
            return CategoricalDistribution(range(len(dimension)))
        if path in self.whole:
            return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
        return FloatDistribution(dimension.low, dimension.high, log=dimension.log)

    def _values(self, params: Mapping[str, Any]) -> Values:
        return {
            path: dimension[params[path]] if isinstance(dimension, list) else self._tidy(path, params[path])
            for path, dimension in self.space.items()
        }

    def _tidy(self, path: str, value: float) -> float:
        """Three digits, which a reader can copy. A narrow range, such as 0.99 to 0.999, gets more."""
        dimension = self.space[path]
        assert isinstance(dimension, Range)
        if path in self.whole:
            return round(value)
        width = dimension.high - dimension.low
        digits = 2 - math.floor(math.log10(min(abs(value) or width, width)))
        return min(max(round(value, digits), dimension.low), dimension.high)
