"""Sends a spool to the service. The service takes any record twice, so a failure only means trying again."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import ValidationError

from normlab.answers import Receipt
from normlab.client.connection import Connection
from normlab.client.spool import Spool, holds_weights, read_events, ref_and_step
from normlab.errors import Invalid, NormlabError, NotFound, TooLarge
from normlab.events import Ended, Progress
from normlab.records import RunError, Series

_CHUNK_BYTES = 1 << 20
_HEARTBEATS_PER_LEASE = 4
_PROGRESS = b'{"kind":"progress"'


class Delivery:
    def __init__(self, spool: Spool, connection: Connection) -> None:
        self._spool = spool
        self._connection = connection
        self._path = f"/tracking/{spool.key}"
        self._heartbeat_due = 0.0
        self.last_success = time.monotonic()
        self.refusals: dict[Path, NormlabError] = {}
        """Files that the service will not take, such as those past a limit. They stay in the spool."""

    def start(self, **request: Any) -> int:
        """The run's id. A run that has one is not started again: it may have been deleted since."""
        header = self._spool.header
        if header.run_id is not None:
            return header.run_id
        content = header.request.model_dump_json()
        try:
            run_id = self._connection.ask(Receipt, "PUT", self._path, content=content, **request).run_id
        except NotFound:
            url = self._connection.url
            raise NormlabError(
                f"{url} cannot track runs. Check the address, or upgrade normlab there."
            ) from None
        self._spool.write_header(header.model_copy(update={"run_id": run_id}))
        return run_id

    def send_waiting(self) -> None:
        self.start()
        self.beat_if_due()  # So that an outage shows before the spool closes a file for sending.
        for path in self._spool.waiting():
            if path in self.refusals:
                continue
            try:
                self._send_weights(path) if holds_weights(path) else self._send_events(path)
            except (Invalid, TooLarge) as refusal:
                self.refusals[path] = refusal
            except FileNotFoundError:
                pass  # Newer weights have replaced them.
            except NormlabError:
                self._heartbeat_due = 0
                raise
            else:
                path.unlink(missing_ok=True)

    def beat_if_due(self) -> None:
        if time.monotonic() >= self._heartbeat_due:
            self._post(b"")

    def end_if_abandoned(self) -> Receipt:
        """For a spool whose process is gone. If that process did report its end, this changes nothing."""
        error = RunError(code="crashed", message="Its process was killed before the run ended.")
        return self._post(Ended(status="failed", error=error).model_dump_json().encode())

    def _send_events(self, segment: Path) -> None:
        """Each by itself, so that one that is refused does not hold back the others."""
        refusal = None
        for event in _with_progress_merged(read_events(segment)):
            try:
                self._post(event)
            except (Invalid, TooLarge) as error:
                refusal = error
        if refusal:
            raise refusal

    def _post(self, event: bytes) -> Receipt:
        receipt = self._connection.ask(
            Receipt, "POST", f"{self._path}/events", content=b'{"events":[%s]}' % event
        )
        self.last_success = time.monotonic()
        self._heartbeat_due = self.last_success + receipt.lease_seconds / _HEARTBEATS_PER_LEASE
        return receipt

    def _send_weights(self, path: Path) -> None:
        ref, step = ref_and_step(path)
        with path.open("rb") as file:
            self._connection.send(
                "PUT",
                f"{self._path}/checkpoints/{ref}",
                params={"step": step},
                content=self._chunks(file),
                headers={"Content-Length": str(path.stat().st_size)},
            )

    def _chunks(self, file: BinaryIO) -> Iterator[bytes]:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
            self.last_success = time.monotonic()
            self.beat_if_due()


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
