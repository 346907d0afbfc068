"""Keeps a script's output folder in storage, and brings it back for the next attempt."""

import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from normlab.service.context import Service
from normlab.service.store import checkpoints, logs
from normlab.service.store.files import CHUNK_BYTES, sha256_of
from normlab.service.store.tables import Output, Run
from normlab.text import counted, show_bytes
from normlab_workers.supervisor.journal import Journal
from normlab_workers.supervisor.scripts.workspace import Workspace

MOST_FILES, LONGEST_NAME_BYTES = 10_000, 1000
# While the script runs, a small file is stored at every look, and a large one less often.
LOOK_SECONDS, LARGE_FILE_SECONDS, LARGE_BYTES = 2, 30, 1_000_000
# A large file that changed this lately may be half written.
SETTLED_SECONDS = 1

Stamp = tuple[int, int, int]


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_ctime_ns


class Outputs:
    def __init__(self, service: Service, journal: Journal[Run], run: Run, space: Workspace) -> None:
        self.left_out: list[str] = []
        """Why, for the files that the last look did not store."""
        self._service, self._journal, self._run, self._space = service, journal, run, space
        self._stored: dict[str, Stamp] = {}
        self._stored_at: dict[str, float] = {}
        self._serials = itertools.count(1)
        self._look_at = time.monotonic() + LOOK_SECONDS

    def restore(self) -> None:
        rows = self._journal.write(
            lambda session, run: session.scalars(select(Output).filter_by(run_id=run.id)).all()
        )
        (self._space.folder / "in").mkdir(0o700)
        for row in rows:
            self._restore(row)
        self._space.give(self._space.output)
        self._stored = {name: _stamp(status) for name, status in self._files()}

    def keep_if_due(self) -> None:
        if time.monotonic() >= self._look_at:
            self.keep(is_final=False)
            self._look_at = time.monotonic() + LOOK_SECONDS

    def keep(self, *, is_final: bool) -> None:
        room = most = self._service.settings.max_output_bytes
        self.left_out, present = [], set[str]()
        too_much, changed = [], []
        for name, status in self._files():
            if status.st_size > room or len(present) == MOST_FILES:
                too_much.append(name)
                continue
            room -= status.st_size
            present.add(name)
            if self._stored.get(name) != _stamp(status) and (is_final or self._is_due(name, status)):
                changed.append((name, status))
        if too_much:
            self.left_out.append(
                f"{counted(len(too_much), 'file')} of its output, such as {too_much[0]}, could not be kept. "
                f"A run may leave {MOST_FILES:,} files, with {show_bytes(most)} "
                "in all (NORMLAB_MAX_OUTPUT_BYTES)."
            )
        is_superseding = any(name in self._stored for name, _ in changed)
        is_complete = all([self._store(name, status) for name, status in changed])  # noqa: C419
        # A script removes its old checkpoint once it has written a new one, which may not be stored yet.
        gone = self._stored.keys() - present - set(too_much)
        if gone and is_complete and not too_much and present <= self._stored.keys():
            removal = delete(Output).filter_by(run_id=self._run.id).where(Output.name.in_(gone))
            self._journal.write(lambda session, _: session.execute(removal))
            self._stored = {name: stamp for name, stamp in self._stored.items() if name in present}
        if gone or is_superseding:
            database, storage, run = self._service.database, self._service.storage, self._run
            self._journal.patiently(
                lambda: checkpoints.remove_unused_folders(database, storage, run.id, run.attempt)
            )

    def _is_due(self, name: str, status: os.stat_result) -> bool:
        is_settled = time.time() - status.st_ctime > SETTLED_SECONDS
        has_waited = time.monotonic() - self._stored_at.get(name, -LARGE_FILE_SECONDS) >= LARGE_FILE_SECONDS
        return status.st_size < LARGE_BYTES or (is_settled and has_waited)

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        """The oldest first, so that a limit leaves out the newest."""
        found = []
        for folder, folders, files in os.walk(self._space.output):
            for path in (Path(folder, name) for name in (*folders, *files)):
                name = str(path.relative_to(self._space.output))
                with suppress(OSError):  # It has just been removed.
                    if path.is_symlink() or not (path.is_file() or path.is_dir()):
                        self.left_out.append(f"Its output {name!r:.200} is no plain file, and is not kept.")
                    elif not name.isprintable() or len(name.encode()) > LONGEST_NAME_BYTES:
                        self.left_out.append(f"Its output {name!r:.200} has a name that cannot be stored.")
                    elif path.is_file():
                        found.append((name, path.lstat()))
        return iter(sorted(found, key=lambda each: (each[0] not in self._stored, each[1].st_mtime_ns)))

    def _store(self, name: str, status: os.stat_result) -> bool:
        """False if the file changed meanwhile, or is not the script's."""
        with tempfile.TemporaryDirectory(dir=self._space.folder) as scratch:
            copy = Path(scratch, "copy", "output")
            if not self._journal.patiently(
                lambda: copy_unchanged(self._space, self._space.output / name, copy)
            ):
                return False
            folder = checkpoints.attempt_folder(self._run.id, self._run.attempt, next(self._serials))
            row = Output(
                run_id=self._run.id,
                name=name,
                size=copy.stat().st_size,
                sha256=sha256_of(copy),
                folder=folder,
            )
            self._journal.patiently(lambda: self._service.storage.put(copy.parent, folder))
        self._journal.write(lambda session, _: session.merge(row))
        self._stored[name], self._stored_at[name] = _stamp(status), time.monotonic()
        return True

    def _restore(self, row: Output) -> None:
        def report_damage(session: Session, run: Run) -> None:
            logs.write(
                session, run.id, f"The stored output {row.name} is corrupt or missing, so it is not used."
            )
            session.execute(delete(Output).filter_by(run_id=run.id, name=row.name))

        folder, target = self._space.folder, self._space.output / row.name
        if not self._journal.patiently(
            lambda: self._service.storage.get_whole(row.folder, row.file, folder / "in")
        ):
            self._journal.write(report_damage)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / "in" / row.file.name, target)


def copy_unchanged(space: Workspace, source: Path, target: Path) -> bool:
    try:
        file = space.open(source)
    except OSError:
        return False
    target.parent.mkdir(exist_ok=True)
    with file, target.open("wb") as copy:
        before = os.fstat(file.fileno())
        while copy.tell() < before.st_size and (chunk := file.read(CHUNK_BYTES)):
            copy.write(chunk)
        return _stamp(os.fstat(file.fileno())) == _stamp(before)
