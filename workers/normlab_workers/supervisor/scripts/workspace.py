"""The folders in which a script runs, and the user as whom it does."""

import fcntl
import hashlib
import importlib.util
import os
import pwd
import random
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import psutil
from uv import find_uv_bin

from normlab.errors import CannotStart
from normlab.service.scratch import temporary_folder
from normlab.settings import Settings

# Above the ids that distributions give to people, and within the 65,536 that a container has.
USERS = range(61_000, 65_000)
PACKAGES = ("normlab", "normlab_kernels", "normlab_workers")
PASSABLE = 0o711


def package_folders() -> list[Path]:
    specs = (importlib.util.find_spec(name) for name in PACKAGES)
    return [Path(spec.origin).resolve().parent for spec in specs if spec and spec.origin]


def needed_folders() -> list[Path]:
    """What a script's user must be able to read of the worker's installation."""
    return [
        Path(sys.prefix).resolve(),
        Path(sys.base_prefix).resolve(),
        Path(find_uv_bin()).resolve().parent,
        *package_folders(),
    ]


def prepare_root(settings: Settings) -> Path:
    """Not in the data folder, which no other user may enter."""
    root = (settings.script_dir or Path(f"/var/tmp/normlab-{os.geteuid()}")).absolute()
    root.mkdir(PASSABLE, parents=True, exist_ok=True)
    if (status := root.lstat()).st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise CannotStart(f"{root} is a link, or another user can write to it. Set NORMLAB_SCRIPT_DIR.")
    root.chmod(status.st_mode | PASSABLE)
    for name in ("work", "users", "environments"):
        passable(root / name)
    return root.resolve()


def passable(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    folder.chmod(PASSABLE)
    return folder


@dataclass(frozen=True)
class Workspace:
    root: Path
    folder: Path
    """The worker's. The script owns only the folders within it that are named below."""
    user: int | None
    """None where the script runs as the worker's own user."""

    @property
    def code(self) -> Path:
        return self.folder / "code"

    @property
    def output(self) -> Path:
        return self.folder / "output"

    @property
    def dataset(self) -> Path:
        return self.folder / "dataset"

    @property
    def home(self) -> Path:
        return self.folder / "home"

    @property
    def temporary(self) -> Path:
        return self.folder / "tmp"

    @property
    def spool(self) -> Path:
        return self.folder / "spool"

    @property
    def own_folders(self) -> list[Path]:
        return [self.code, self.output, self.dataset, self.home, self.temporary, self.spool]

    def give(self, *folders: Path) -> None:
        if self.user is not None:
            for folder in folders:
                _change_owner(folder, self.user, self.user)

    def take_back(self, folder: Path, mode: int) -> None:
        if self.user is not None:
            _change_owner(folder, os.geteuid(), os.getegid())
        folder.chmod(mode)

    def open(self, path: Path) -> BinaryIO:
        """Only a plain file of the script's own. It could link to any that the worker can read."""
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or self.user not in (None, status.st_uid):
            os.close(descriptor)
            raise PermissionError(f"{path.name} is no plain file of the script's own")
        return os.fdopen(descriptor, "rb")

    def kill_strays(self) -> None:
        """By their user or, without one, by the home folder that they were started with."""

        def is_stray(process: psutil.Process) -> bool:
            with suppress(psutil.Error):
                if self.user is None:
                    return bool(process.environ().get("HOME") == str(self.home))
                return bool(process.uids().real == self.user and process.status() != psutil.STATUS_ZOMBIE)
            return False

        while strays := list(filter(is_stray, psutil.process_iter())):
            for process in strays:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def new_workspace(root: Path, *, as_other_user: bool) -> Iterator[Workspace]:
    with ExitStack() as held:
        user = held.enter_context(_unused_user(root)) if as_other_user else None
        space = Workspace(root, held.enter_context(temporary_folder(root / "work")), user)
        space.folder.chmod(PASSABLE)
        for folder in space.own_folders:
            folder.mkdir(0o700)
        yield space


def folder_name(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@contextmanager
def _unused_user(root: Path) -> Iterator[int]:
    """Each script has its own, with no account, so that two scripts cannot reach each other."""
    busy = {process.info["uids"].real for process in psutil.process_iter(["uids"]) if process.info["uids"]}
    for user in random.sample(USERS, len(USERS)):
        if user in busy or _has_account(user):
            continue
        with (root / "users" / str(user)).open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield user
            return
    raise OSError(f"Every user id from {USERS[0]} to {USERS[-1]} is taken.")


def _has_account(user: int) -> bool:
    with suppress(KeyError):
        return bool(pwd.getpwuid(user))
    return False


def _change_owner(folder: Path, user: int, group: int) -> None:
    """It follows no link, since a script may have made them."""
    for _, folders, files, handle in os.fwalk(folder):
        for name in (*folders, *files):
            status = os.stat(name, dir_fd=handle, follow_symlinks=False)
            if stat.S_ISDIR(status.st_mode) or status.st_nlink == 1:
                os.chown(name, user, group, dir_fd=handle, follow_symlinks=False)
    os.chown(folder, user, group)
