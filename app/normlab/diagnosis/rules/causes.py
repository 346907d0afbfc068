"""From measurements to a diagnosis: the root cause first, and without its echoes."""

from collections.abc import Callable, Sequence
from typing import get_args

from normlab.diagnosis.costs import NOTABLE, Cost
from normlab.diagnosis.findings import Diagnosis, Finding, Health, TrialScores
from normlab.diagnosis.measurements import Code, Measurements, Trial
from normlab.diagnosis.rules import (
    batches,
    channels,
    coverage,
    modes,
    precision,
    running,
    shift,
    structure,
    training,
)
from normlab.diagnosis.rules.remedies import STATISTICS, Advice, Cause, Remedy
from normlab.diagnosis.rules.summary import summarize

Rule = Callable[[Measurements], Cause | None]

_GROUPS = (batches, channels, coverage, modes, precision, running, shift, structure, training)
_AFTER_TRAINING: list[Rule] = [rule for group in _GROUPS for rule in group.RULES]
_AFTER_DIVERGENCE: list[Rule] = [channels.variance_collapse, training.diverged]

_BAD_BATCHES: set[Code] = {"batches_not_shuffled", "batch_too_small"}
_GRAVEST_FIRST = ("error", "warning", "info")


def find_causes(measured: Measurements) -> list[Cause]:
    rules = _AFTER_TRAINING if measured.divergence is None else _AFTER_DIVERGENCE
    found, causes = filter(None, (rule(measured) for rule in rules)), list[Cause]()
    for cause in sorted(found, key=lambda cause: get_args(Code).index(cause.code)):
        if not any(_explains(earlier, cause) for earlier in causes):
            causes.append(cause)
    return sorted(causes, key=_precedence)


def explain(measured: Measurements, advise: Callable[[Remedy], Advice]) -> Diagnosis:
    """The measurements decide what is found. `advise` only puts each remedy in the user's terms."""
    causes = find_causes(measured)
    facts = {"metric": measured.metric, "samples": measured.val_samples}
    values = {trial: score.value for trial, score in measured.scores.items()}
    dtype = measured.precision and measured.precision.dtype
    return Diagnosis(
        scores=TrialScores.model_validate({**facts, **values, "dtype": dtype}),
        summary=summarize(measured, causes),
        findings=[
            _finding(cause, [advise(each) if isinstance(each, Remedy) else each for each in cause.remedies])
            for cause in causes
        ],
    )


def health_of(measured: Measurements) -> Health:
    return explain(measured, lambda _: Advice("")).health


def best_cure(measured: Measurements) -> Trial | None:
    """The trial to hand out as the repair. A change of precision comes on top of it."""
    causes = [cause for cause in find_causes(measured) if cause.severity != "info"]
    if causes and measured.precision:
        return measured.precision.after
    tried: list[Trial | None] = ["precise", *(cause.cure for cause in causes)]
    gains = {cure: Cost(measured, "running", cure).gain for cure in tried if cure and cure in measured.scores}
    if not causes or not gains:
        return None
    best = max(gains, key=gains.__getitem__)
    # A model that reads its batch is judged by what it scores without one, unless batches serve it better.
    is_needed = "alone" in measured.scores and not Cost(measured, "precise", "running").exceeds(NOTABLE)
    is_broken = causes[0].code == "statistics_not_finite"
    return best if gains[best] > 0 or is_needed or (is_broken and gains[best] >= 0) else None


def _precedence(cause: Cause) -> tuple[int, bool]:
    """The gravest first. Batches that are merely on the small side give way to a fault with a proven cost."""
    is_mild_noise = (cause.code, cause.severity, cause.cure) == ("batch_too_small", "warning", "precise")
    return _GRAVEST_FIRST.index(cause.severity), is_mild_noise


def _explains(cause: Cause, effect: Cause) -> bool:
    is_second_fault = (
        cause.code in _BAD_BATCHES and effect.code in STATISTICS and running.has_own_cause(effect)
    )
    return cause.severity != "info" and effect.code in cause.echoes and not is_second_fault


def _finding(cause: Cause, advice: Sequence[Advice]) -> Finding:
    return Finding(
        code=cause.code,
        severity=cause.severity,
        layer=cause.layer,
        message=" ".join(filter(None, [cause.explanation.strip(), *(each.words for each in advice)])),
        evidence=cause.evidence,
        fix={path: value for each in advice for path, value in each.fix.items()} or None,
    )
