"""What the service refuses of a tracked run: events that make no sense, and more than its limits allow."""

import re
from collections.abc import Collection, Sequence

from sqlalchemy.orm import Session

from normlab.errors import Invalid, TooLarge
from normlab.limits import Limits, setting_name
from normlab.records import LayerStatistics, Series
from normlab.schema.events import (
    LARGEST_STEP,
    ActivationsRecorded,
    Diagnosed,
    Ended,
    Noticed,
    Progress,
    StatisticsRecorded,
    TrackedEvent,
)
from normlab.schema.tags import MAX_NAME_LENGTH, one_line
from normlab.service.store import activations, metrics, statistics
from normlab.service.store.tables import Run, Tracking
from normlab.service.tracked.ranking import default_series

MAX_MESSAGE_LENGTH = 10_000
MAX_FINDINGS = 100
MAX_CHANNELS = 1_000_000
MAX_SERIES_PER_LAYER = 16
SPARE_SERIES = 10
LAYER_SERIES_NAME = re.compile(r"[a-z][a-z0-9_]{0,49}")


def check_events(events: Sequence[TrackedEvent], limits: Limits) -> None:
    for index, event in enumerate(events):
        try:
            _check_event(event, limits)
        except ValueError as error:
            raise Invalid.at(f"events.{index}", str(error)) from None


def series_past_limits(
    session: Session, run: Run, tracking: Tracking, event: Progress, limits: Limits
) -> dict[str, str]:
    """Those of the event that the run has no room for, each with the reason."""
    known = set(tracking.series)
    new = [name for name in event.series if name not in known]
    room = limits.max_series_per_run - len(tracking.series)
    late = new[max(room, 0) :]
    # The series that ranks a run is often the last to begin, so it may go a little past the limit.
    ranked = tracking.rank_by or default_series([*tracking.series, *new])
    if ranked in late and room > -SPARE_SERIES:
        late.remove(ranked)
    refused = dict.fromkeys(late, _limit_on("series", "max_series_per_run", limits))

    for name, count in metrics.count_points(session, run.id, event.series).items():
        if count + len(event.series[name].steps) > limits.max_points_per_series:
            refused[name] = _limit_on("points in one series", "max_points_per_series", limits)
    return refused


def check_series_count(names: Collection[str], limits: Limits) -> None:
    _require_within(len(names), "series", "max_series_per_run", limits)


def check_totals(session: Session, run: Run, events: Sequence[TrackedEvent], limits: Limits) -> None:
    """After the events are written, since a repeated one adds nothing. A refusal rolls them back."""
    logged = {name for event in events if isinstance(event, Progress) for name in event.series}
    if logged:
        longest = max(metrics.count_points(session, run.id, logged).values())
        _require_within(longest, "points in one series", "max_points_per_series", limits)
    if any(isinstance(event, StatisticsRecorded) for event in events):
        steps = statistics.count_steps(session, run.id)
        _require_within(steps, "records of its layers", "max_statistics_per_run", limits)
    if any(isinstance(event, ActivationsRecorded) for event in events):
        steps = activations.count_steps(session, run.id)
        _require_within(steps, "records of its activations", "max_statistics_per_run", limits)


def _require_within(count: int, what: str, limit: str, limits: Limits) -> None:
    if count > (most := getattr(limits, limit)):
        raise TooLarge(f"The run would have {count:,} {what}; the limit is {most:,} ({setting_name(limit)}).")


def _limit_on(what: str, limit: str, limits: Limits) -> str:
    return f"A run may have {getattr(limits, limit):,} {what} ({setting_name(limit)})."


def _check_event(event: TrackedEvent, limits: Limits) -> None:
    match event:
        case Progress():
            for name, series in event.series.items():
                _check_series(name, series)
        case StatisticsRecorded():
            _require_within(len(event.layers), "normalization layers", "max_layers", limits)
            if len({layer.layer for layer in event.layers}) < len(event.layers):
                raise ValueError("Two layers have the same name.")
            for layer in event.layers:
                _check_layer(layer)
        case ActivationsRecorded():
            _require_within(len(event.layers), "measured layers", "max_layers", limits)
            if any(len(one_line(layer)) > MAX_NAME_LENGTH for layer in event.layers):
                raise ValueError(f"A layer's name may have {MAX_NAME_LENGTH} characters.")
        case Noticed():
            _check_message(event.finding.model_dump_json())
        case Diagnosed():
            if len(event.diagnosis.findings) > MAX_FINDINGS:
                raise ValueError(f"A diagnosis may have {MAX_FINDINGS} findings.")
            for finding in event.diagnosis.findings:
                _check_message(finding.message)
        case Ended() if event.error:
            _check_message(event.error.message)


def _check_series(name: str, series: Series) -> None:
    if not 0 < len(series.steps) == len(series.values):
        raise ValueError(f"The series {name!r} needs at least one step, and one value for each.")
    if min(series.steps) < 0 or max(series.steps) > LARGEST_STEP:
        raise ValueError(f"The steps of {name!r} must lie between 0 and {LARGEST_STEP:,}.")


def _check_layer(layer: LayerStatistics) -> None:
    if max(len(one_line(layer.layer)), len(one_line(layer.type))) > MAX_NAME_LENGTH:
        raise ValueError(f"A layer's name and type may have {MAX_NAME_LENGTH} characters each.")
    if not 0 < layer.channels <= MAX_CHANNELS or len(layer.series) > MAX_SERIES_PER_LAYER:
        raise ValueError(
            f"The layer {layer.layer!r} may have 1 to {MAX_CHANNELS:,} channels, "
            f"and {MAX_SERIES_PER_LAYER} series."
        )
    for name, row in layer.series.items():
        if not LAYER_SERIES_NAME.fullmatch(name) or len(row) not in (1, layer.channels):
            raise ValueError(
                f"Each series of the layer {layer.layer!r} needs a name like `running_mean`, "
                "and a value for each channel or one for the layer."
            )


def _check_message(message: str) -> None:
    if len(message) > MAX_MESSAGE_LENGTH:
        raise ValueError(f"A finding or an error may have {MAX_MESSAGE_LENGTH:,} characters.")
