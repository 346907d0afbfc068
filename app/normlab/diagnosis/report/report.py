"""What `normlab.diagnose` returns."""

import textwrap
from functools import partial
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from normlab.diagnosis import Diagnosis, Finding, Health, Measurements, TrialScores
from normlab.diagnosis.advice.code import advise
from normlab.diagnosis.measurements import CURES
from normlab.diagnosis.measuring.casting import widen
from normlab.diagnosis.measuring.copies import copy_of
from normlab.diagnosis.measuring.examination import Examination
from normlab.diagnosis.report.page import render
from normlab.diagnosis.rules.causes import best_cure, explain
from normlab.diagnosis.rules.remedies import layers_named

_WIDTH = 100


class Report:
    """Why a model is worse in eval mode. Print it, show it in a notebook, or `save` it."""

    def __init__(self, model: nn.Module, examination: Examination) -> None:
        self.measurements: Measurements = examination.measurements
        """Every number that the findings rest on, with each layer's running and true statistics."""
        self.diagnosis: Diagnosis = explain(self.measurements, partial(advise, self.measurements))
        self._model, self._edits, self._conversion = model, examination.edits, examination.conversion
        self._fingerprint = _fingerprint(model)
        self._cure = best_cure(self.measurements)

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
        measured, changes = self.measurements, [CURES[self._cure]] if self._cure else []
        trial = self._cure
        if self._conversion and (precision := measured.precision):
            changes.append(f"its weights in {precision.dtype}")
            if kept := precision.kept:
                changes[-1] = f"{layers_named(kept) if any(kept) else 'every layer'} kept in float32"
            trial = "mixed" if precision.kept else "half"
        return trial and f"{' and '.join(changes)}, and scores {measured.show(trial)}"

    def repaired(self, *, adapt: bool = False) -> nn.Module:
        """A copy in eval mode, with the best cure that needs no training, or none if none helps.

        It is in the precision that was asked for, or that the model came in, and takes inputs in that.
        With `adapt`, it takes the validation data's statistics instead. That suits a model that will be
        given such data, and the validation score is then no longer an independent one.
        """
        if adapt and "adapted" not in self._edits:
            raise ValueError("There is nothing to adapt: that takes a val_loader, and norms with statistics.")
        if _fingerprint(self._model) != self._fingerprint:
            raise ValueError("The model's weights have changed since this report. Diagnose it again.")
        model, cure = copy_of(self._model), "adapted" if adapt else self._cure
        with torch.no_grad():
            if self._conversion:
                widen(model)
            if cure:
                self._edits[cure](model)
            if self._conversion:
                self._conversion(model)
        return model

    def save(self, path: str | PathLike[str]) -> None:
        """As one HTML file with its plots, which needs neither scripts nor a network."""
        Path(path).write_text(
            render(self.diagnosis, self.measurements, self.repair, whole_page=True), encoding="utf-8"
        )

    def _repr_html_(self) -> str:
        return render(self.diagnosis, self.measurements, self.repair, whole_page=False)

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
            lines = [f"  {label:<36}{metric.show(value, 1):>9}" for _, label, value in rows]
            parts.append("\n".join([metric.title, *lines]))
        parts.append(wrap(self.diagnosis.summary))
        if self.repair:
            parts.append(wrap(f"report.repaired() gives a copy with {self.repair}."))
        return "\n\n".join(filter(None, parts))


def _fingerprint(model: nn.Module) -> list[str]:
    """Enough to notice further training, without a second copy of the weights."""
    return [repr(each.detach().flatten()[:64].tolist()) for each in model.parameters()]
