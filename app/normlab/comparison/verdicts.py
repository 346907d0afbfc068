"""Comparisons in words."""

from collections.abc import Iterator, Sequence

from normlab.comparison.contenders import Comparison, Contender, is_settled, unit_of
from normlab.comparison.points import SummaryItem
from normlab.comparison.ties import Reason
from normlab.scores.metrics import Metric
from normlab.spec import label_point
from normlab.text import counted

_MOST_NAMED, _MOST_NAMED_OF_ALL = 8, 4
_MOST_CONDITIONS = 6
# Where it left several to choose from, and where it decided.
_REASONS: dict[Reason, tuple[str, str]] = {
    "health": ("is among the healthiest", "is the healthiest"),
    "closeness": ("is among the likeliest to be best", "is the likeliest to be best"),
    "learning_rates": (
        "trains at a wide range of learning rates",
        "trains at the widest range of learning rates",
    ),
    "simplicity": ("is among the simplest", "is the simplest"),
    "memory": ("needs as little memory as any", "needs the least memory"),
    "score": ("scores as well as any", "has the best mean, if only by luck"),
}


def overall_verdict(comparisons: Sequence[Comparison], items: Sequence[SummaryItem], metric: Metric) -> str:
    if all(item.rank is None for item in items):
        sentences = [why_no_score(items, metric)]
    else:
        sentences = [
            f"At {each.label}: {each.verdict}" if each.label else each.verdict
            for each in comparisons[:_MOST_CONDITIONS]
        ]
        if more := len(comparisons[_MOST_CONDITIONS:]):
            sentences.append(f"The comparisons have the other {more:,}.")
    return " ".join([*sentences, *caveats(comparisons, items)])


def why_no_score(items: Sequence[SummaryItem], metric: Metric) -> str:
    if any(item.succeeded for item in items):
        return "No run has a score."
    if any(item.cancelled < item.runs for item in items):
        return "No run has succeeded."
    trials = [(trial, item) for item in items for trial in item.finished_trials]
    if not trials:
        return "It was cancelled before anything had finished."
    sentence = (
        f"It was cancelled after {counted(len(trials), 'trial')} of tuning, before any model was ready."
    )
    trial, item = min(trials, key=lambda pair: metric.sort_key(pair[0].score))
    if trial.score is None:
        return sentence
    values = label_point(item.parameters | trial.values)
    return f"{sentence} The best trial, with {values}, reached {_validated(trial.score, metric)}."


def caveats(comparisons: Sequence[Comparison], items: Sequence[SummaryItem]) -> list[str]:
    sentences = []
    if any(not each.covers_samples and any(one.ci95 for one in each.contenders) for each in comparisons):
        sentences.append("The intervals cover the luck of the seeds, but not of the validation samples.")
    if repeats := sum(item.repeats for item in items):
        sentences.append(
            f"{counted(repeats, 'run repeats', 'runs repeat')} another's seed, and the runs of one seed "
            "count as one. Give each run a seed of its own."
        )
    if lacking := sum(item.lacking_data for item in items):
        sentences.append(f"{counted(lacking, 'run lacks', 'runs lack')} data, so a score may still change.")
    counts = {
        name: sum(getattr(item, name) for item in items) for name in ("failed", "cancelled", "unfinished")
    }
    missing = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    if missing and any(item.rank for item in items):
        sentences.append(f"Runs left out of the means: {missing}.")
    return sentences


def put_in_words(comparison: Comparison, items: Sequence[SummaryItem], metric: Metric) -> None:
    headline, *sentences = _sentences(comparison, items, metric)
    comparison.headline, comparison.explanation = headline, " ".join(sentences)
    comparison.verdict = " ".join([f"{headline}.", *sentences])


def _sentences(comparison: Comparison, items: Sequence[SummaryItem], metric: Metric) -> Iterator[str]:
    """The headline, and then its explanation."""
    leader, choice = comparison.contenders[0], comparison.choice
    item = items[leader.item]
    score = _validated(item.val_score.mean, metric)
    if not comparison.scored:
        yield "No score"
    elif item.beats_baseline is False:
        yield "Nothing to recommend" if comparison.complete else "Nothing beats the baseline so far"
        yield _against_baseline(leader, item, metric)
    elif not leader.label:
        yield f"The mean is {score}" + (f", at {label_point(leader.chosen)}" if leader.chosen else "")
    elif leader.standing == "alone":
        yield f"Only {leader.name} has a score"
        yield f"That is {score}."
    else:
        if choice is None:
            yield f"So far, {leader.name} leads"
        else:
            yield f"The best guess is {choice.name}" if leader.standing == "unclear" else f"Use {choice.name}"
        yield from _evidence(comparison, items, metric)
    if comparison.scored:
        yield from _coverage(comparison, items)


def _evidence(comparison: Comparison, items: Sequence[SummaryItem], metric: Metric) -> Iterator[str]:
    leader, *others = comparison.scored
    featured = comparison.choice or leader
    item = items[featured.item]
    values = f" with {label_point(featured.chosen)}" if featured.chosen else ""
    is_best = "is best: it " if leader.standing == "best" else ""
    yield f"It {is_best}reaches {_validated(item.val_score.mean, metric)}{values}."

    tied, behind, unclear = (
        [each for each in others if each.standing == standing] for standing in ("tied", "behind", "unclear")
    )
    if tied:
        names = [each.name for each in (leader, *tied) if each is not featured]
        is_everyone = len(tied) == len(others) > _MOST_NAMED_OF_ALL
        equals = f"all {len(names):,} others" if is_everyone else _listed(names)
        samples = f"{item.val_samples:,} validation samples" if item.val_samples else "these runs"
        yield f"It is tied for best with {equals}: {samples} cannot tell them apart."
    if comparison.reasons:
        *narrowing, deciding = comparison.reasons
        reasons = _listed([*(_REASONS[each][0] for each in narrowing), _REASONS[deciding][1]])
        yield f"Of these, it {reasons}."
    if behind:
        yield f"Behind the leader: {_gaps(behind, metric)}."
    if unsure := [each for each in unclear if each.ci95]:
        yield f"Perhaps behind, but the seeds do not prove it: {_gaps(unsure, metric)}."
    if one_seed := [each for each in unclear if each.ci95 is None]:
        yield (
            f"Perhaps behind: {_gaps(one_seed, metric)}. "
            "It takes two seeds of each, with different results, to tell that from luck."
        )
    if item.failed or item.health in ("warning", "error"):
        problem = "failed in some seeds" if item.failed else "has a problem in its diagnosis"
        yield f"Note that {featured.name} {problem}."


def _against_baseline(leader: Contender, item: SummaryItem, metric: Metric) -> str:
    subject = f"Even the leader, {leader.name}," if leader.label else "The model"
    val, test = item.val_score.mean, item.test_score.mean
    assert val is not None
    assert item.val_baseline is not None
    if metric.gain(item.val_baseline, val) <= 0:
        evidence = f"It has {_validated(val, metric)}, and the baseline {metric.show(item.val_baseline)}."
    else:
        samples = f" on {item.test_samples:,} samples" if item.test_samples else ""
        evidence = (
            f"It has {metric.show(test)} {metric.on('test')}{samples}, and the baseline "
            f"{metric.show(item.test_baseline)}. The validation score is no proof, since it chose the model."
        )
    guess = f" ({item.baseline_name})" if item.baseline_name else ", a guess that ignores the input"
    return (
        f"{subject} does not clearly beat the baseline{guess}. {evidence} "
        "The inputs may not predict the label, or it needs more data or training."
    )


def _coverage(comparison: Comparison, items: Sequence[SummaryItem]) -> Iterator[str]:
    unscored = [each for each in comparison.contenders if each.standing == "unscored"]
    if failed := [each.name for each in unscored if is_settled(items[each.item])]:
        yield f"Every run failed with {_listed(failed)}."
    if missing := [each.name for each in unscored if not is_settled(items[each.item])]:
        yield (
            f"This covers only {len(comparison.scored):,} of {len(comparison.contenders):,} variants: "
            f"there is no score for {_listed(missing)}."
        )
    elif not comparison.complete:
        yield f"This does not cover every value of {_listed(comparison.chosen_paths)}: some have no score."


def _validated(score: float | None, metric: Metric) -> str:
    return f"{metric.show(score)} {metric.on('validation')}"


def _gaps(contenders: Sequence[Contender], metric: Metric) -> str:
    return _listed(
        [f"{each.name} by {metric.show_spread(each.behind or 0)} {unit_of(metric)}" for each in contenders]
    )


def _listed(parts: list[str]) -> str:
    if len(parts) > _MOST_NAMED + 1:
        parts = [*parts[:_MOST_NAMED], f"{len(parts) - _MOST_NAMED:,} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
