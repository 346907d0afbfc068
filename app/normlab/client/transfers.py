"""Files on their way to the service and back."""

import hashlib
import io
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from normlab.datasets.packing import zip_folder
from normlab.errors import Conflict
from normlab.files import replacing

OnProgress = Callable[[int, int], None]
"""Called with the bytes done so far, and with their total."""


class _ReportingFile(io.FileIO):
    """A file that says how far it has been read."""

    def __init__(self, path: Path, on_progress: OnProgress | None) -> None:
        super().__init__(path)
        self._total = os.fstat(self.fileno()).st_size
        self._on_progress = on_progress

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        if self._on_progress:
            self._on_progress(self.tell(), self._total)
        return chunk


@contextmanager
def open_upload(path: Path, on_progress: OnProgress | None) -> Iterator[tuple[str, io.FileIO]]:
    """A file's name and content. A folder is zipped first."""
    with tempfile.TemporaryDirectory() as scratch:
        if path.is_dir():
            folder, path = path, Path(scratch, "folder.zip")
            zip_folder(folder, path, lambda _done, _total: None)
        with _ReportingFile(path, on_progress) as file:
            yield path.name.encode(errors="replace").decode(), file


def save_verified(
    chunks: Iterable[bytes], target: Path, size: int, sha256: str, on_progress: OnProgress | None
) -> None:
    """`target` appears, or is replaced, only once all of it has arrived with the right checksum."""
    digest = hashlib.sha256()
    with replacing(target) as partial:
        with partial.open("xb") as file:
            for chunk in chunks:
                file.write(chunk)
                digest.update(chunk)
                if on_progress:
                    on_progress(file.tell(), size)
            file.flush()
            os.fsync(file.fileno())
        if digest.hexdigest() != sha256:
            raise Conflict(
                f"{target.name} arrived with the wrong SHA-256, and was not saved. Download it again: "
                "it is damaged, or has just been replaced."
            )
