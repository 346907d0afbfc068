"""Comparisons in words."""

from collections.abc import Sequence

from normlab.metrics import Metric
from normlab.spec import label_point
from normlab.summary.comparisons import Comparison, Contender
from normlab.summary.points import SummaryItem

_MOST_NAMED = 8
_MOST_CONDITIONS = 6


def overall_verdict(comparisons: Sequence[Comparison], items: Sequence[SummaryItem]) -> str:
    if all(item.rank is None for item in items):
        sentences = [
            "No run has a score." if any(item.succeeded for item in items) else "No run has succeeded."
        ]
    else:
        sentences = [
            f"At {each.label}: {each.verdict}" if each.label else each.verdict
            for each in comparisons[:_MOST_CONDITIONS]
        ]
        if more := len(comparisons[_MOST_CONDITIONS:]):
            sentences.append(f"The comparisons have the other {more:,}.")
    return " ".join([*sentences, *caveats(comparisons, items)])


def caveats(comparisons: Sequence[Comparison], items: Sequence[SummaryItem]) -> list[str]:
    sentences = []
    if any(not each.covers_samples and any(rival.ci95 for rival in each.contenders) for each in comparisons):
        sentences.append("The intervals cover the luck of the seeds, but not of the validation samples.")
    counts = {
        name: sum(getattr(item, name) for item in items) for name in ("failed", "cancelled", "unfinished")
    }
    if missing := ", ".join(f"{count} {name}" for name, count in counts.items() if count):
        sentences.append(f"Runs left out of the means: {missing}.")
    return sentences


def verdict_on(comparison: Comparison, items: Sequence[SummaryItem], metric: Metric) -> str:
    leader, *others = comparison.contenders
    if leader.standing == "unscored":
        return "No score."
    score = f"{metric.show(items[leader.item].val_score.mean)} {metric.on('validation')}"
    if not others:
        return f"The mean is {score}{_at(leader)}."
    if leader.standing == "alone":
        return f"Only {leader.label} has a score: {score}."

    tied, behind, unclear = (
        [each for each in others if each.standing == standing] for standing in ("tied", "behind", "unclear")
    )
    if tied:
        names = _listed([each.label for each in (leader, *tied)])
        sentences = [f"{names} are tied for best; the first has {score}."]
    else:
        sentences = [f"{leader.label} {'is best' if leader.standing == 'best' else 'leads'}, with {score}."]
    if behind:
        sentences.append(f"{_trailing(behind, metric)}.")
    if one_seed := [each for each in unclear if each.ci95 is None]:
        sentences.append(
            f"{_trailing(one_seed, metric)}, but it takes two seeds of each to tell that from luck."
        )
    if erratic := [each for each in unclear if each.ci95]:
        sentences.append(f"{_trailing(erratic, metric)}, with seeds too few or too far apart to be sure.")
    if (choice := comparison.choice) and choice is not leader:
        problem = "failed in some seeds" if items[leader.item].failed else "has a problem in its diagnosis"
        sentences.append(f"Prefer {choice.label}, since {leader.label} {problem}.")
    return " ".join(sentences)


def _at(contender: Contender) -> str:
    return f", at {label_point(contender.chosen)}" if contender.chosen else ""


def _trailing(contenders: Sequence[Contender], metric: Metric) -> str:
    def gap(contender: Contender) -> str:
        assert contender.behind is not None
        return metric.show_difference(contender.behind)

    first, *rest = contenders
    return _listed(
        [f"{first.label} trails by {gap(first)}", *(f"{each.label} by {gap(each)}" for each in rest)]
    )


def _listed(parts: list[str]) -> str:
    if len(parts) > _MOST_NAMED + 1:
        parts = [*parts[:_MOST_NAMED], f"{len(parts) - _MOST_NAMED:,} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
