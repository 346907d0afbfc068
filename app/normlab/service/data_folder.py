"""The data folder, which only the user who runs the service may enter."""

import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path

from normlab.errors import CannotStart
from normlab.files import replacing
from normlab.settings import SHORTEST_TOKEN, Settings

FOLDERS = ("cache", "files", "scratch")
DATABASES = ("normlab.sqlite", "broker.sqlite")
TOKEN_FILE = "normlab.token"
OTHER_FILES = ("broker.lock", TOKEN_FILE)
GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_private(settings: Settings) -> None:
    """Create it, or close an existing one to other users."""
    folder = settings.data_dir
    folder.mkdir(0o700, parents=True, exist_ok=True)
    is_public = folder.stat().st_mode & stat.S_ISVTX
    if _is_mine(folder) and not is_public and all(map(_is_the_services, folder.iterdir())):
        _close(folder)
        return
    # It serves something else too, as a home folder or /tmp does. So only the service's parts are closed.
    for name in FOLDERS:
        (folder / name).mkdir(0o700, exist_ok=True)
    for name in DATABASES:
        (folder / name).touch(0o600)  # SQLite gives its other files the same mode.
    for path in filter(_is_the_services, folder.iterdir()):
        _close(path)


def token_file(settings: Settings) -> Path:
    return settings.data_dir / TOKEN_FILE


def token_of(settings: Settings) -> str:
    """NORMLAB_TOKEN, or else one that is made at the first start and kept in the data folder."""
    if settings.token is not None:
        return settings.token.get_secret_value()
    file = token_file(settings)
    if not file.exists():
        with replacing(file) as partial:
            partial.touch(0o600)
            partial.write_text(f"{secrets.token_hex(24)}\n")
    token = file.read_text().strip()
    if len(token) < SHORTEST_TOKEN or file.stat().st_uid not in (os.geteuid(), file.parent.stat().st_uid):
        raise CannotStart(f"{file} is damaged, or another user's. Remove it, and a new one is made.")
    return token


def _is_the_services(path: Path) -> bool:
    return path.name in (*FOLDERS, *OTHER_FILES) or path.name.startswith(DATABASES)


def _is_mine(path: Path) -> bool:
    return os.geteuid() in (0, path.stat().st_uid)


def _close(path: Path) -> None:
    # SQLite's files come and go. Another user's cannot be changed, as on a volume that a cluster mounts.
    with suppress(FileNotFoundError):
        if (mode := path.stat().st_mode) & GROUP_AND_OTHERS and _is_mine(path):
            path.chmod(mode & ~GROUP_AND_OTHERS)
