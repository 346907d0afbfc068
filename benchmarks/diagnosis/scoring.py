"""Judges the rules over stored measurements, and reruns their patches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import median

from benchmarks.diagnosis.cases import Case
from benchmarks.diagnosis.runs import Lab
from normlab.diagnosis import Finding, diagnose
from normlab.diagnosis.rules.running import gains_by_recalibrating
from normlab.spec import Document, apply_patch

# A planted fault makes a run sick if it diverges, or scores this much below its twin.
SICK_LOSS = 0.05


@dataclass(frozen=True)
class Run:
    accuracy: float
    """Of the final weights in eval mode. A diverged run has none to offer: 0."""
    alarms: list[Finding]
    """The findings above `info`."""
    lags: bool
    """Whether fresh statistics score notably better, be that a warning or not."""


@dataclass(frozen=True)
class Verdict:
    case: Case
    healthy: Run
    twin: Run
    planted: Run
    patched: Run | None

    @property
    def lost(self) -> float:
        return self.twin.accuracy - self.planted.accuracy

    @property
    def is_sick(self) -> bool:
        return round(self.lost, 6) >= SICK_LOSS

    @property
    def is_named(self) -> bool:
        """The first finding above `info` is the planted cause."""
        return bool(self.planted.alarms) and self.planted.alarms[0].code in self.case.causes

    @property
    def is_curable(self) -> bool:
        return self.is_sick and self.case.causes != ("validation_shift",)

    @property
    def recovered(self) -> float:
        """The share of the loss that the patch brings back: 0 without a patch, and at most 1."""
        if self.patched is None:
            return 0
        return min((self.patched.accuracy - self.planted.accuracy) / self.lost, 1)


def judge(lab: Lab, case: Case, rerun: bool) -> Verdict:
    healthy, twin, planted = (_run(lab, document) for document in (case.healthy, case.twin, case.planted))
    verdict = Verdict(case, healthy, twin, planted, None)
    if rerun and verdict.is_curable and planted.alarms and (fix := planted.alarms[0].fix):
        canonical = lab.spec(case.planted).model_dump(mode="json")
        return Verdict(case, healthy, twin, planted, _run(lab, apply_patch(canonical, fix)))
    return verdict


def _run(lab: Lab, document: Document) -> Run:
    spec = lab.spec(document)
    measured = lab.measurements(spec)
    diagnosis = diagnose(spec, measured)
    alarms = [finding for finding in diagnosis.findings if finding.severity != "info"]
    accuracy = measured.scores["running"].accuracy if "running" in measured.scores else 0
    return Run(accuracy, alarms, gains_by_recalibrating(measured))


def report(verdicts: list[Verdict], rerun: bool) -> Iterator[str]:
    by_fault = defaultdict(list)
    for verdict in verdicts:
        by_fault[verdict.case.fault].append(verdict)
    yield "| Fault | Planted | Sick | Cause named first | Patch recovers 80% | Mean share recovered |"
    yield "| --- | --- | --- | --- | --- | --- |"
    for fault, group in [*by_fault.items(), ("**All**", verdicts)]:
        yield f"| {fault} | {len(group)} | {' | '.join(_columns(group, rerun))} |"
    yield ""
    yield f"Healthy runs with a warning: {share(bool(each.healthy.alarms) for each in verdicts)}"
    told = (each.healthy.lags and not each.healthy.alarms for each in verdicts)
    yield f"Healthy runs whose statistics lag, with only an info finding: {share(told)}"
    mild = [each for each in verdicts if not each.is_sick]
    yield f"Planted but not sick, with a warning: {share(bool(each.planted.alarms) for each in mild)}"
    typical_loss = median(each.lost for each in verdicts if each.is_sick)
    yield f"Median loss of a sick run: {100 * typical_loss:.0f} points"
    yield ""
    yield from _misses(verdicts, rerun)


def _columns(verdicts: list[Verdict], rerun: bool) -> list[str]:
    sick = [each for each in verdicts if each.is_sick]
    shares = [each.recovered for each in verdicts if each.is_curable and rerun]
    return [
        str(len(sick)),
        share(each.is_named for each in sick),
        share(share >= 0.8 for share in shares),
        f"{sum(shares) / len(shares):.0%}" if shares else "–",
    ]


def share(outcomes: Iterable[bool]) -> str:
    counted = list(outcomes)
    return f"{sum(counted)} of {len(counted)} ({sum(counted) / len(counted):.0%})" if counted else "–"


def _misses(verdicts: list[Verdict], rerun: bool) -> Iterator[str]:
    for each in verdicts:
        where = f"{each.case.setup}, {each.case.fault}"
        scores = f"{each.planted.accuracy:.1%} against its twin's {each.twin.accuracy:.1%}"
        if each.healthy.alarms:
            yield f"False alarm: healthy run of {where}: {_codes(each.healthy)}"
        if each.is_sick and not each.is_named:
            yield f"Not named: {where}, {scores}: {_codes(each.planted)}"
        elif rerun and each.is_curable and each.recovered < 0.8:
            yield f"Not cured: {where}, {scores}: recovered {each.recovered:.0%}"


def _codes(run: Run) -> str:
    return ", ".join(finding.code for finding in run.alarms) or "no warning"
