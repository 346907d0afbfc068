"""Stores what `normlab.track` writes in a script. It goes through the spool, so it needs no API."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from pydantic import ValidationError
from sqlalchemy.orm import Session

from normlab.client.spool import Header, ref_and_step
from normlab.errors import Forbidden, Invalid, NotFound, TooLarge
from normlab.records import WEIGHTS_FILE, CheckpointRef
from normlab.schema.events import LARGEST_STEP, Events
from normlab.service.accounts import script_caller
from normlab.service.context import Service
from normlab.service.queue.leases import LeaseLost
from normlab.service.store.tables import Run
from normlab.service.tracked import reports
from normlab_workers.supervisor.journal import Journal
from normlab_workers.supervisor.scripts.outputs import copy_unchanged
from normlab_workers.supervisor.scripts.workspace import Workspace

LARGEST_HEADER_BYTES = 1_000_000


class Records:
    def __init__(self, service: Service, journal: Journal[Run], run: Run, key: str, space: Workspace) -> None:
        self.left_out: dict[str, None] = {}
        """Why, for whatever was refused."""
        self._service = replace(service, caller=script_caller(run))
        self._journal, self._key, self._space = journal, key, space
        self._read: dict[Path, int] = {}
        """The bytes of each file that are done with."""

    def keep_new(self) -> bool:
        """Whether there were any events."""
        has_news = False
        for spool in sorted(self._space.spool.glob("*/")):
            self._begin(spool / "run.json")
            for segment in sorted(spool.glob("*.jsonl")):
                has_news |= self._keep_events(segment)
            for weights in sorted(set(spool.glob("*.weights")) - self._read.keys()):
                self._keep_weights(weights)
        return has_news

    def _begin(self, path: Path) -> None:
        def change(_: Session, run: Run) -> None:
            assert run.tracking is not None
            run.tracking.rank_by, run.tracking.higher_is_better = request.rank_by, request.higher_is_better
            run.total_steps, run.name = request.total_steps or 0, run.name or request.run_name
            run.tags, run.notes = sorted({*run.tags, *request.tags}), run.notes or request.notes

        if path in self._read:
            return
        try:
            with self._space.open(path) as file:
                request = Header.model_validate_json(file.read(LARGEST_HEADER_BYTES)).request
        except (OSError, ValidationError):
            return
        self._journal.write(change)
        self._read[path] = 0

    def _keep_events(self, segment: Path) -> bool:
        start = self._read.get(segment, 0)
        try:
            with self._space.open(segment) as file:
                file.seek(start)
                whole, end, _ = file.read(self._service.settings.max_events_bytes).rpartition(b"\n")
        except OSError:
            return False
        if not end:
            return False
        for line in whole.split(b"\n"):
            self._keep_event(line)
        self._read[segment] = start + len(whole) + 1
        return True

    def _keep_event(self, line: bytes) -> None:
        def report() -> None:
            events = Events.model_validate_json(b'{"events":[%s]}' % line).events
            for limit in reports.report(self._service, self._key, events, skip_full_series=True)[1].values():
                self.left_out[f"Points of some series were not stored. {limit}"] = None

        self._store("Some records", report)

    def _keep_weights(self, path: Path) -> None:
        self._read[path] = 0
        with (
            suppress(ValueError, FileNotFoundError),
            tempfile.TemporaryDirectory(dir=self._space.folder) as scratch,
        ):
            (ref, step), upload = ref_and_step(path), Path(scratch, "upload")

            def keep() -> None:
                if path.lstat().st_size > (most := self._service.settings.max_upload_bytes):
                    raise TooLarge(f"They may have {most:,} bytes (NORMLAB_MAX_UPLOAD_BYTES).")
                if copy_unchanged(
                    self._space, path, upload / WEIGHTS_FILE
                ):  # Or newer ones have replaced them.
                    reports.keep_weights(self._service, self._key, cast(CheckpointRef, ref), step, upload)

            if ref in ("last", "best") and step <= LARGEST_STEP:
                self._store(f"The weights `{ref}`", keep)

    def _store(self, what: str, action: Callable[[], None]) -> None:
        try:
            self._journal.patiently(action)
        except (Forbidden, NotFound):
            raise LeaseLost from None
        except (Invalid, TooLarge) as refusal:
            self.left_out[f"{what} were not stored. {refusal}"] = None
        except ValidationError:
            self.left_out[f"{what} were not stored, since they could not be read."] = None
