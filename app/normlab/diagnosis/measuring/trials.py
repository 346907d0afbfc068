"""What every probe works with: the model, its samples, and the scores so far."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from normlab.diagnosis.measurements import HalfPrecision, Measurements, Trial
from normlab.diagnosis.measuring import edits
from normlab.diagnosis.measuring.copies import light_copy
from normlab.diagnosis.measuring.edits import Edit, Statistics, in_turn
from normlab.diagnosis.measuring.passes import Passes, score_of
from normlab.diagnosis.measuring.splits import Regime, Scorer, Split
from normlab.diagnosis.measuring.survey import Survey


@dataclass
class Trials:
    passes: Passes
    train: Split
    val: Split
    regime: Regime
    measured: Measurements
    deploy: HalfPrecision | None = None
    edits: dict[Trial, Edit] = field(default_factory=dict)
    statistics: dict[Trial, Statistics] = field(default_factory=dict)
    conversion: Edit | None = None
    rows: dict[Trial, Tensor] = field(default_factory=dict)
    """What the scorer kept of each validation sample."""
    reference: Tensor | None = None
    """Without labels: the rows that all others are compared with."""

    @property
    def survey(self) -> Survey:
        return self.passes.survey

    @property
    def scorer(self) -> Scorer:
        assert self.val.scorer is not None
        return self.val.scorer

    def run(
        self, trial: Trial, description: str, edit: Edit, multiple_of: int = 1, passes: Passes | None = None
    ) -> None:
        """Scores an edited copy of the model on the validation data."""
        self.record(trial, (passes or self.passes).rows(description, self.val, edit, multiple_of))
        self.edits[trial] = edit

    def record(self, trial: Trial, rows: Tensor) -> None:
        self.rows[trial] = rows
        if self.scorer.against_train_mode:
            self.reference = rows if self.reference is None else self.reference
            rows = torch.cat([rows, self.reference], 1)
        self.measured.scores[trial] = score_of(rows, self.val)

    def rank_by(self, scorer: Scorer) -> None:
        """From now on, and for the trials so far. It must read the same rows."""
        self.val = replace(self.val, scorer=scorer)
        self.train = replace(self.train, scorer=self.train.scorer and scorer)
        self.measured.metric, self.measured.is_ranked = scorer.metric, True
        for trial, rows in self.rows.items():
            self.record(trial, rows)

    def copy(self, trial: Trial | None = None) -> nn.Module:
        """In eval mode, as that trial had it."""
        model = light_copy(self.passes.model)
        if trial in self.edits:
            self.edits[trial](model)
        return model

    def loading(self, statistics: Statistics) -> Edit:
        return self._with_statistics(partial(edits.load_statistics, statistics))

    def in_groups(self, sizes: Mapping[str, int | None]) -> Edit:
        """These norms take their statistics from so many samples at a time."""
        rows = {name: size and size * self.survey.rows_per_sample[name] for name, size in sizes.items()}
        return self._with_statistics(partial(edits.use_batch_statistics, rows))

    def training_groups(self) -> tuple[Edit, int]:
        """The norms take groups as large as training's. A batch must be a multiple of the number given."""
        size, ranks = self.regime.batch_size, self.regime.ranks
        sizes = {norm.name: norm.normalized_together(size, ranks) for norm in self.survey.learning}
        return self.in_groups(sizes), math.lcm(*(size or 1 for size in sizes.values()))

    @contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """For a check that some models cannot take. The report says whether it was made, or why not."""
        try:
            yield
        except Exception as error:
            reason = next(iter(str(error).splitlines()), "")
            self.measured.unchecked[what] = f"{type(error).__name__}: {reason[:200]}"
        else:
            self.measured.checked.append(what)

    def _with_statistics(self, edit: Edit) -> Edit:
        return in_turn(partial(edits.give_statistics, self.survey.stateless), edit)
