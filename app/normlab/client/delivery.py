"""Sends a spool to the service. The service takes any record twice, so a failure only means trying again."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import ValidationError

from normlab.client.connection import Connection
from normlab.client.redaction import Redactor
from normlab.client.spool import Spool, read_events, ref_and_step
from normlab.errors import Deleted, Invalid, NormlabError, NotFound, TooLarge, Unavailable
from normlab.records import Series
from normlab.schema.answers import Receipt
from normlab.schema.events import LONGEST_REASON, MOST_REASONS, Missing, Progress, Unfinished
from normlab.text import counted

SEND_SECONDS = 1.0
# For a file that fails although the service answers.
MOST_ATTEMPTS = 3
# A run on a machine that cannot be asked counts as running for this long after its last record.
UNHEARD_PATIENCE = timedelta(days=1)

_CHUNK_BYTES = 1 << 20
_HEARTBEATS_PER_LEASE = 4
_PROGRESS, _END = b'{"kind":"progress"', b'{"kind":"end"'


class Delivery:
    def __init__(self, spool: Spool, connection: Connection) -> None:
        self._spool = spool
        self._connection = connection
        self._path = f"/tracking/{spool.key}"
        self._heartbeat_due = self._events_due = 0.0
        self._receipt: Receipt | None = None
        self._attempts: Counter[Path] = Counter()
        # What the service will not take stays in the spool, for `normlab sync`.
        self._refused: set[Path] = set()
        self._refused_weights: dict[str, str] = {}
        self._refused_series: dict[str, set[str]] = {}
        self._refused_events: set[str] = set()
        self.last_progress = time.monotonic()
        """When the service last took some of the spool. A heartbeat does not count."""

    def start(self, **request: Any) -> None:
        """A run that has an id is not started again."""
        header = self._spool.header
        if header is None or header.run_id is not None:
            return
        # An older release's spool may hold credentials.
        content = Redactor().request(header.request).model_dump_json()
        try:
            run_id = self._connection.ask(Receipt, "PUT", self._path, content=content, **request).run_id
        except Deleted:
            raise
        except NotFound:
            url = self._connection.url
            raise NormlabError(
                f"{url} cannot track runs. Check the address, or upgrade normlab there."
            ) from None
        self._spool.write_header(header.model_copy(update={"run_id": run_id}))

    def send_waiting(self) -> bool:
        """Whether nothing is left to try again. Weights come after the curves, and before the run's end."""
        self.start()
        try:
            self._beat_if_due()  # So that an outage shows before the spool closes a file for sending.
            segments = self._spool.segments()
            is_settled = self._send_segments(segments, hold_end=True)
            for path in self._spool.weights():
                is_settled &= self._send_weights(path)
            self._report_missing(self.missing())  # Whoever waits for the end learns of this with it.
            is_settled = is_settled and self._send_segments(segments, hold_end=False)
            self._report_missing(self.missing())
        except NormlabError:
            self._heartbeat_due = 0
            raise
        return is_settled

    def missing(self) -> list[str]:
        """What the service has refused, in sentences."""
        series = [
            f"Points of {counted(len(names), 'series', 'series')}, such as {min(names)}, were not stored. "
            + limit
            for limit, names in self._refused_series.items()
        ]
        events = [f"Some records were not stored. {reason}" for reason in sorted(self._refused_events)]
        reasons = [*self._refused_weights.values(), *series, *events]
        return [reason[:LONGEST_REASON] for reason in reasons[: MOST_REASONS - 1]]

    def send_for_its_writer(self) -> Receipt:
        """Sends all of another process's spool, and says what is known of that process."""
        is_running, last_record = self._spool.is_writer_running(), self._spool.last_written()
        while not self.send_waiting():
            time.sleep(SEND_SECONDS)
        if (receipt := self._post(b"")).status != "running":
            return receipt
        if is_running is False:
            return self._post(Unfinished().model_dump_json().encode())
        rest = (
            f"Its spool was copied before it ended, and reaches {last_record:%Y-%m-%d %H:%M} UTC. "
            "Copy and sync it again for the rest."
        )
        self._report_missing([*self.missing(), rest])
        return self._post(Unfinished(running_until=last_record + UNHEARD_PATIENCE).model_dump_json().encode())

    def _beat_if_due(self) -> None:
        if time.monotonic() >= self._heartbeat_due:
            self._post(b"")

    def _report_missing(self, reasons: list[str]) -> None:
        if self._receipt and self._receipt.missing != reasons:
            self._post(Missing(reasons=reasons).model_dump_json().encode())

    def _send_segments(self, segments: Sequence[Path], *, hold_end: bool) -> bool:
        """Whether all are done with, apart from the one that holds the run's end."""
        self._events_due = time.monotonic() + SEND_SECONDS
        for segment in (each for each in segments if each not in self._refused):
            self._spool.close_segment(segment)
            try:
                events = read_events(segment)
            except FileNotFoundError:  # It has been sent, or moved away.
                continue
            if hold_end and any(event.startswith(_END) for event in events):
                break
            try:
                refused = [
                    kept for event in _with_progress_merged(events) if (kept := self._send_event(event))
                ]
            except NormlabError as error:
                if isinstance(error, Unavailable):
                    raise
                if not self._gives_up(segment, error):
                    return False
                self._refused_events.add(str(error))
                continue
            if refused:
                self._refused.add(self._spool.set_aside(refused, segment))
            segment.unlink(missing_ok=True)
        return True

    def _send_event(self, event: bytes) -> bytes | None:
        """What was refused of it. Each is sent by itself, so that it holds back no other."""
        try:
            skipped = self._post(event).skipped
        except (Invalid, TooLarge) as refusal:
            self._refused_events.add(str(refusal))
            return event
        self.last_progress = time.monotonic()
        if not skipped:
            return None
        for name, limit in skipped.items():
            self._refused_series.setdefault(limit, set()).add(name)
        progress = Progress.model_validate_json(event)
        progress = progress.model_copy(update={"series": {name: progress.series[name] for name in skipped}})
        return progress.model_dump_json().encode()

    def _send_weights(self, path: Path) -> bool:
        """Whether they are done with."""
        if path in self._refused:
            return True
        ref, step = ref_and_step(path)
        try:
            with path.open("rb") as file:
                self._connection.send(
                    "PUT",
                    f"{self._path}/checkpoints/{ref}",
                    params={"step": step},
                    content=self._chunks(file),
                    headers={"Content-Length": str(path.stat().st_size)},
                )
        except FileNotFoundError:  # Newer weights have replaced them.
            return True
        except NormlabError as error:
            if not self._gives_up(path, error):
                return False
            self._refused_weights[ref] = f"The weights `{ref}` of step {step:,} were not stored. {error}"
        else:
            self._refused_weights.pop(ref, None)
            path.unlink(missing_ok=True)
        self.last_progress = time.monotonic()
        return True

    def _gives_up(self, path: Path, error: NormlabError) -> bool:
        """Raises if the fault is not this file's."""
        self._post(b"")
        self._attempts[path] += 1
        if isinstance(error, Invalid | TooLarge) or self._attempts[path] >= MOST_ATTEMPTS:
            self._refused.add(path)
        return path in self._refused

    def _chunks(self, file: BinaryIO) -> Iterator[bytes]:
        """The curves go on while a large file is on its way."""
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
            self.last_progress = time.monotonic()
            if time.monotonic() >= self._events_due:
                self._beat_if_due()
                self._send_segments(self._spool.segments(), hold_end=True)

    def _post(self, event: bytes) -> Receipt:
        content = b'{"events":[%s],"skip_full_series":true}' % event
        self._receipt = receipt = self._connection.ask(
            Receipt, "POST", f"{self._path}/events", content=content
        )
        self._heartbeat_due = time.monotonic() + receipt.lease_seconds / _HEARTBEATS_PER_LEASE
        return receipt


def _with_progress_merged(events: list[bytes]) -> list[bytes]:
    """A backlog has thousands of small ones, each of which would cost the service a write to every series."""
    series: dict[str, Series] = {}
    latest, others = None, []
    for event in events:
        progress = _as_progress(event)
        if progress is None:
            others.append(event)
            continue
        latest = progress
        for name, points in progress.series.items():
            merged = series.setdefault(name, Series(steps=[], values=[]))
            merged.steps += points.steps
            merged.values += points.values
    if latest is None:
        return others
    return [latest.model_copy(update={"series": series}).model_dump_json().encode(), *others]


def _as_progress(event: bytes) -> Progress | None:
    try:
        return Progress.model_validate_json(event) if event.startswith(_PROGRESS) else None
    except ValidationError:
        return None  # The service will say what is wrong with it.
