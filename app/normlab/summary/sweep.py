"""Groups an experiment's runs by sweep point, and ranks the points on validation accuracy."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from pydantic import JsonValue

from normlab.frames import Row, Tabular, flatten, html_table
from normlab.records import FINISHED, Record
from normlab.spec import label_point, label_value
from normlab.summary.estimates import Estimate, difference_interval, estimate


class RunOutcome(Protocol):
    """What a summary reads of a run. The store's rows have it."""

    @property
    def id(self) -> int: ...
    @property
    def status(self) -> str: ...
    @property
    def parameters(self) -> Mapping[str, JsonValue]: ...
    @property
    def val_accuracy(self) -> float | None: ...
    @property
    def test_accuracy(self) -> float | None: ...


class SummaryItem(Record):
    parameters: dict[str, JsonValue]
    """This point's value of each swept path."""
    labels: dict[str, str]
    """The same values as short text, such as "group_norm(groups=4)"."""
    label: str
    """The whole point as short text, such as "norm=group_norm(groups=4), batch_size=8"."""
    run_ids: list[int]
    runs: int
    """How many there are, whatever their status. The accuracies are over those that succeeded."""
    succeeded: int
    failed: int
    cancelled: int
    unfinished: int
    val_accuracy: Estimate
    test_accuracy: Estimate
    rank: int | None = None
    """By mean validation accuracy: 1 is the best, and ties share a rank. Null until a run has succeeded."""


class Lead(Record):
    leader: int
    """An index into `items`."""
    runner_up: int
    difference: float
    """Between their mean validation accuracies."""
    ci95: tuple[float, float] | None
    """Welch's 95% interval for the difference. Null unless both have two runs that succeeded."""
    within_noise: bool | None
    """Whether that interval includes zero."""


class Summary(Record, Tabular):
    items: list[SummaryItem]
    """One for each sweep point. Numbers are in ascending order, and other values in the sweep's."""
    ranking: list[int]
    """Indices into `items`, the best mean validation accuracy first. The test split never picks."""
    lead: Lead | None
    """Null until two points have a score."""
    verdict: str
    """All of that in a sentence or two."""

    def to_rows(self) -> list[Row]:
        """One for each point, the best first."""
        not_figures = {"parameters", "labels", "label", "run_ids", "rank"}
        return [
            {"rank": item.rank}
            | {
                path: value if isinstance(value, int | float | None) else item.labels[path]
                for path, value in item.parameters.items()
            }
            | flatten(item.model_dump(exclude=not_figures))
            for item in sorted(self.items, key=lambda item: item.rank or len(self.items) + 1)
        ]

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        return iter({"points": len(self.items), "verdict": self.verdict}.items())

    def _repr_html_(self) -> str:
        hidden = ("ci95", "cancelled", "unfinished", "failed")
        rows = [
            {name: cell for name, cell in row.items() if not name.endswith(hidden)} for row in self.to_rows()
        ]
        return html_table(rows, self.verdict)


def summarize(runs: Iterable[RunOutcome]) -> Summary:
    runs = list(runs)
    paths = _paths(runs)
    groups = _by_point(runs, paths)
    items = [_item(group, paths) for group in groups]
    means = {index: mean for index, item in enumerate(items) if (mean := item.val_accuracy.mean) is not None}
    # Rounded, so that equal numbers of right answers tie however they were summed.
    scores = {index: round(mean, 12) for index, mean in means.items()}
    ranking = sorted(scores, key=lambda index: -scores[index])
    ranks: dict[float, int] = {}
    for position, index in enumerate(ranking, start=1):
        items[index].rank = ranks.setdefault(scores[index], position)
    lead = _lead(groups, scores, *ranking[:2]) if len(ranking) > 1 else None
    verdict = " ".join(filter(None, [_outcome(items, ranking, lead), _caveat(items)]))
    return Summary(items=items, ranking=ranking, lead=lead, verdict=verdict)


def _paths(runs: Iterable[RunOutcome]) -> list[str]:
    """Tracked runs need not all state the same parameters. One that a run leaves out counts as null."""
    return list(dict.fromkeys(path for run in runs for path in run.parameters))


def _by_point(runs: Iterable[RunOutcome], paths: list[str]) -> list[list[RunOutcome]]:
    first_seen: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def position(path: str, value: JsonValue) -> tuple[int, float]:
        if isinstance(value, int | float) and not isinstance(value, bool):
            return 0, value
        return 1, first_seen[path].setdefault(json.dumps(value, sort_keys=True), len(first_seen[path]))

    groups = defaultdict(list)
    for run in runs:
        groups[tuple(position(path, run.parameters.get(path)) for path in paths)].append(run)
    return [groups[point] for point in sorted(groups)]


def _accuracies(runs: list[RunOutcome], name: str) -> list[float]:
    values = (getattr(run, name) for run in runs if run.status == "succeeded")
    return [value for value in values if value is not None]  # A tracked run may have logged none.


def _item(runs: list[RunOutcome], paths: list[str]) -> SummaryItem:
    parameters = {path: runs[0].parameters.get(path) for path in paths}
    ended = Counter(run.status for run in runs if run.status in FINISHED)
    return SummaryItem(
        parameters=parameters,
        labels={path: label_value(value) for path, value in parameters.items()},
        label=label_point(parameters),
        run_ids=[run.id for run in runs],
        runs=len(runs),
        succeeded=ended["succeeded"],
        failed=ended["failed"],
        cancelled=ended["cancelled"],
        unfinished=len(runs) - ended.total(),
        val_accuracy=estimate(_accuracies(runs, "val_accuracy")),
        test_accuracy=estimate(_accuracies(runs, "test_accuracy")),
    )


def _lead(groups: list[list[RunOutcome]], scores: dict[int, float], leader: int, runner_up: int) -> Lead:
    interval = difference_interval(
        *(_accuracies(groups[each], "val_accuracy") for each in (leader, runner_up))
    )
    difference = scores[leader] - scores[runner_up]
    within_noise = None if interval is None else interval[0] <= 0 or difference == 0
    return Lead(
        leader=leader, runner_up=runner_up, difference=difference, ci95=interval, within_noise=within_noise
    )


def _outcome(items: list[SummaryItem], ranking: list[int], lead: Lead | None) -> str:
    if not ranking:
        return "No run has a score." if any(item.succeeded for item in items) else "No run has succeeded."
    best = items[ranking[0]]
    score = f"{best.val_accuracy.mean:.2%} validation accuracy"
    if lead is None:
        return f"Only {best.label} has a score: {score}." if len(items) > 1 else f"The mean is {score}."
    rival = items[lead.runner_up].label
    if lead.difference == 0:
        return f"{best.label} ties with {rival} at {score}."
    noise = {
        None: "it takes two seeds of each to tell that from noise",
        True: "that is within the noise between seeds",
        False: "that is more than the noise between seeds",
    }[lead.within_noise]
    return f"{best.label} leads with {score}, {lead.difference * 100:.2f} points above {rival}; {noise}."


def _caveat(items: list[SummaryItem]) -> str:
    counts = {
        name: sum(getattr(item, name) for item in items) for name in ("failed", "cancelled", "unfinished")
    }
    missing = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    return f"Runs left out of the means: {missing}." if missing else ""
