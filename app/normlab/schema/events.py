"""What a run reports while it trains: to its worker's supervisor or, for a tracked run, over REST."""

import json
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, AwareDatetime, Field, JsonValue, model_validator

from normlab.diagnosis import Diagnosis, Finding, Measurements
from normlab.diagnosis.rules.stability import Activations
from normlab.records import Backend, LayerStatistics, Record, RunError, Series
from normlab.schema.tags import Name, Notes, Request, Tags

LARGEST_STEP = 2**53 - 1  # A browser counts exactly up to here.
MAX_PARAMETERS_BYTES = 64_000
LONGEST_COMMAND = 4000
MOST_REASONS, LONGEST_REASON = 10, 1000

Step = Annotated[int, Field(ge=0, le=LARGEST_STEP)]
Moment = Annotated[
    AwareDatetime, Field(gt=datetime(1970, 1, 1, tzinfo=UTC), lt=datetime(3000, 1, 1, tzinfo=UTC))
]


def _storable(parameters: dict[str, JsonValue]) -> dict[str, JsonValue]:
    try:
        size = len(json.dumps(parameters, allow_nan=False))
    except ValueError:
        raise ValueError('JSON has no NaN or infinity: send one as text, such as "inf"') from None
    if size > MAX_PARAMETERS_BYTES:
        raise ValueError(f"they take {size:,} bytes as JSON, and the limit is {MAX_PARAMETERS_BYTES:,}")
    return dict(sorted(parameters.items()))


class TrackingRequest(Request):
    """A run that its user trains, and reports on."""

    name: Name
    """Tracked runs with the same name form one experiment."""
    parameters: Annotated[dict[Name, JsonValue], AfterValidator(_storable)] = Field(default_factory=dict)
    """Runs with the same parameters are ranked together, as seeds of one variant."""
    seed: int = Field(default=0, ge=-(2**63), lt=2**63)
    total_steps: Step | None = None
    """For the progress bar, where it is known."""
    rank_by: Name | None = None
    """The series whose best value is the run's score. By default a validation series, chosen by name."""
    higher_is_better: bool | None = None
    """Of `rank_by`. By default true, unless its name says that it is a loss or an error."""
    run_name: Name | None = None
    tags: Tags = Field(default_factory=list)
    notes: Notes = ""
    started_at: Moment | None = None
    """For a run that is reported later. By default now."""

    @model_validator(mode="after")
    def _direction_needs_a_series(self) -> Self:
        if self.higher_is_better is not None and self.rank_by is None:
            raise ValueError("`higher_is_better` needs `rank_by`, the series that it is about")
        return self


class Provenance(Record, frozen=True):
    """Where a tracked run came from. Secrets are left out."""

    host: Name
    command: str = Field(max_length=LONGEST_COMMAND)
    git_commit: Name | None = None
    """Null if its script is in no git repository."""
    git_dirty: bool | None = None
    """Whether files that git tracks differed from that commit."""


class Started(Record, frozen=True):
    kind: Literal["started"] = "started"
    device: Name
    backend: Backend | None = None
    versions: dict[Name, Name] = Field(default_factory=dict, max_length=50)
    provenance: Provenance | None = None


class Progress(Record, frozen=True):
    """Points of any series. A point replaces an earlier one of its series at the same step."""

    kind: Literal["progress"] = "progress"
    step: Step
    """How far the run has come."""
    series: dict[Name, Series]
    seconds_left: float | None = Field(default=None, ge=0, le=1e10)


class StatisticsRecorded(Record, frozen=True):
    """Every normalization layer at one step. It replaces an earlier record of that step."""

    kind: Literal["statistics"] = "statistics"
    step: Step
    layers: list[LayerStatistics]


class ActivationsRecorded(Record, frozen=True):
    """What flowed through the layers in one step. It replaces an earlier record of that step."""

    kind: Literal["activations"] = "activations"
    step: Step
    layers: Activations


class Logged(Record, frozen=True):
    kind: Literal["log"] = "log"
    message: str


class Noticed(Record, frozen=True):
    """Something that only training shows. A run keeps the first finding with each code."""

    kind: Literal["finding"] = "finding"
    finding: Finding


class Diagnosed(Record, frozen=True):
    kind: Literal["diagnosis"] = "diagnosis"
    diagnosis: Diagnosis
    measurements: Measurements | None = None
    """They give each layer's true mean and variance."""


class Ended(Record, frozen=True):
    """Only a run's first counts."""

    kind: Literal["end"] = "end"
    status: Literal["succeeded", "failed", "cancelled"]
    error: RunError | None = None
    at: Moment | None = None

    @model_validator(mode="after")
    def _failures_have_a_cause(self) -> Self:
        if (self.status == "failed") != (self.error is not None):
            raise ValueError("a run that failed needs an `error`, and no other may have one")
        return self


class Missing(Record, frozen=True):
    """What the run has recorded and the service has not got. It replaces the earlier list."""

    kind: Literal["missing"] = "missing"
    reasons: list[Annotated[str, Field(max_length=LONGEST_REASON)]] = Field(max_length=MOST_REASONS)


class Unfinished(Record, frozen=True):
    """Its records stop short of its end, which may still arrive. They were sent by another process."""

    kind: Literal["unfinished"] = "unfinished"
    running_until: Moment | None = None
    """How long it counts as running without further news. Null if its process is known to be gone."""


TrackedEvent = (
    Started
    | Progress
    | StatisticsRecorded
    | ActivationsRecorded
    | Noticed
    | Diagnosed
    | Ended
    | Missing
    | Unfinished
)


class Events(Request):
    events: list[Annotated[TrackedEvent, Field(discriminator="kind")]] = Field(
        default_factory=list, max_length=1000
    )
    """In the order in which they happened. With none, the request only says that the run is alive."""
    skip_full_series: bool = False
    """Whether to leave out the series that are past a limit, and store the rest, rather than refuse all."""
