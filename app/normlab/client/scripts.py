"""Sending a script's code, and fetching what it has left."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from normlab.client.base import BaseClient, FilePath, segment
from normlab.client.snapshot import Snapshot, take_snapshot
from normlab.client.transfers import OnProgress, save_verified
from normlab.errors import NormlabError, NotFound
from normlab.files import replacing
from normlab.records import StoredFile
from normlab.schema.answers import Page
from normlab.schema.scripts import Code


class Scripts(BaseClient):
    def upload_code(self, folder: FilePath | Snapshot = ".") -> str:
        """Store a snapshot of a folder, and return the hash that a spec names as `script.code`."""
        snapshot = folder if isinstance(folder, Snapshot) else take_snapshot(Path(folder))
        with tempfile.TemporaryDirectory() as scratch:
            snapshot.write(archive := Path(scratch, "code.zip"))
            with archive.open("rb") as file:
                return self._connection.ask(Code, "POST", "/code", content=file).hash

    def download_code(self, run_id: int, target: FilePath) -> Path:
        """Save the zip from which a script ran."""
        with replacing(Path(target)) as partial:
            partial.write_bytes(self._connection.send("GET", f"/runs/{run_id}/code"))
        return Path(target)

    def outputs(self, run_id: int) -> list[StoredFile]:
        """The files of a script's output folder, each named by its path there."""
        return self._get(Page[StoredFile], f"/runs/{run_id}/outputs").items

    def download_outputs(
        self,
        run_id: int,
        folder: FilePath,
        *,
        files: Sequence[str] = (),
        on_progress: OnProgress | None = None,
    ) -> list[Path]:
        """Save a script's `files`, or all of its outputs, each checked against its SHA-256."""
        stored = {file.name: file for file in self.outputs(run_id)}
        if missing := [name for name in files if name not in stored]:
            raise NotFound(f"Run {run_id} has no output {missing[0]}. `normlab outputs {run_id}` lists them.")
        saved = []
        for file in (stored[name] for name in files or stored):
            if not (target := Path(folder, file.name)).resolve().is_relative_to(Path(folder).resolve()):
                raise NormlabError(f"The output {file.name!r} would be saved outside {folder}.")
            with self._connection.stream("GET", f"/runs/{run_id}/outputs/{segment(file.name)}") as response:
                save_verified(response.iter_bytes(), target, file.size, file.sha256, on_progress)
            saved.append(target)
        return saved
