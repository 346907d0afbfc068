"""Scratch folders that do not pile up when their owners are killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from normlab.settings import Settings


def scratch_folder(settings: Settings) -> AbstractContextManager[Path]:
    return temporary_folder(settings.scratch_dir)


@contextmanager
def temporary_folder(root: Path) -> Iterator[Path]:
    """An empty folder, removed when the block ends or, if this process dies first, by the next caller."""
    with ExitStack() as held:
        with _locked(root, fcntl.LOCK_EX):
            _remove_orphans(root)
            folder = Path(tempfile.mkdtemp(dir=root))
            held.enter_context(_locked(folder, fcntl.LOCK_EX))
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def remove_orphans(root: Path) -> None:
    with _locked(root, fcntl.LOCK_EX):
        _remove_orphans(root)


def _remove_orphans(root: Path) -> None:
    for folder in root.iterdir():
        with suppress(BlockingIOError, FileNotFoundError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
