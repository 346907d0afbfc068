"""What `normlab.diagnose` returns."""

import textwrap
from functools import partial
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from normlab.diagnosis import Diagnosis, Finding, Health, Measurements, TrialScores
from normlab.diagnosis.advice.code import advise
from normlab.diagnosis.costs import NOTABLE, Cost
from normlab.diagnosis.measurements import Trial
from normlab.diagnosis.measuring.copies import copy_of
from normlab.diagnosis.measuring.examination import Examination
from normlab.diagnosis.rules.causes import explain, find_causes

_WIDTH = 100
_CURES: dict[Trial, str] = {
    "precise": "statistics measured afresh",
    "per_call": "statistics for each call of the shared layers",
    "per_sample": "each sample normalized by itself",
    "one_kind": "the statistics of one kind of training batch",
}


class Report:
    """Why a model is worse in eval mode. Print it, show it in a notebook, or `save` it."""

    def __init__(self, model: nn.Module, examination: Examination) -> None:
        self.measurements: Measurements = examination.measurements
        """Every number that the findings rest on, with each layer's running and true statistics."""
        self.diagnosis: Diagnosis = explain(self.measurements, partial(advise, self.measurements))
        self._model, self._edits = model, examination.edits
        self._fingerprint = _fingerprint(model)
        self._cure = _best_cure(self.measurements)

    @property
    def health(self) -> Health:
        return self.diagnosis.health

    @property
    def findings(self) -> list[Finding]:
        """The root cause comes first."""
        return self.diagnosis.findings

    @property
    def scores(self) -> TrialScores:
        return self.diagnosis.scores

    @property
    def repair(self) -> str | None:
        """What `repaired` changes and what the model then scores; null if there is nothing to cure."""
        return self._cure and f"{_CURES[self._cure]}, and scores {self.measurements.show(self._cure)}"

    def repaired(self, *, adapt: bool = False) -> nn.Module:
        """A copy in eval mode, with the best cure that needs no training, or none if none helps.

        With `adapt`, it takes the validation data's statistics instead. That suits a model that will be
        given such data, and the validation score is then no longer an independent one.
        """
        if adapt and "adapted" not in self._edits:
            raise ValueError("There is nothing to adapt: that takes a val_loader, and norms with statistics.")
        if _fingerprint(self._model) != self._fingerprint:
            raise ValueError("The model's weights have changed since this report. Diagnose it again.")
        model, cure = copy_of(self._model), "adapted" if adapt else self._cure
        if cure is not None:
            with torch.no_grad():
                self._edits[cure](model)
        return model

    def save(self, path: str | PathLike[str]) -> None:
        """As one HTML file with its plots, which needs neither scripts nor a network."""
        from normlab.diagnosis.report.page import render

        Path(path).write_text(render(self, whole_page=True), encoding="utf-8")

    def _repr_html_(self) -> str:
        from normlab.diagnosis.report.page import render

        return render(self, whole_page=False)

    def __repr__(self) -> str:
        wrap = partial(textwrap.fill, width=_WIDTH, break_on_hyphens=False, break_long_words=False)
        parts = ["healthy"] if self.health == "healthy" else []
        for finding in self.findings:
            heading = f"{finding.severity}: {finding.code}" + (
                f" at layer {finding.layer}" if finding.layer else ""
            )
            parts.append(f"{heading}\n{wrap(finding.message, initial_indent='  ', subsequent_indent='  ')}")
        if rows := self.scores.labelled():
            metric = self.scores.metric
            lines = [f"  {label:<32}{metric.show(value, 1):>9}" for _, label, value in rows]
            parts.append("\n".join([f"{metric.title}, normalized with", *lines]))
        parts.append(wrap(self.diagnosis.summary))
        if self.repair:
            parts.append(wrap(f"report.repaired() gives a copy with {self.repair}."))
        return "\n\n".join(filter(None, parts))


def _best_cure(measured: Measurements) -> Trial | None:
    causes = [cause for cause in find_causes(measured) if cause.severity != "info"]
    if not causes or "precise" not in measured.scores:
        return None
    # A model that reads its batch is judged by what it scores without one, unless batches serve it better.
    is_needed = "alone" in measured.scores and not Cost(measured, "precise", "running").exceeds(NOTABLE)
    cures = dict.fromkeys(["precise", *(cause.cure for cause in causes if cause.cure)])
    gains = {cure: Cost(measured, "running", cure).gain for cure in cures}
    best = max(gains, key=gains.__getitem__)
    is_broken = causes[0].code == "statistics_not_finite"
    return best if gains[best] > 0 or is_needed or (is_broken and gains[best] >= 0) else None


def _fingerprint(model: nn.Module) -> list[str]:
    """Enough to notice further training, without a second copy of the weights."""
    return [repr(each.detach().flatten()[:64].tolist()) for each in model.parameters()]
