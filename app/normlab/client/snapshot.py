"""A folder as a zip, without its environments, its secrets and what git ignores."""

import os
import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from normlab.errors import Invalid
from normlab.schema.scripts import MAX_CODE_FILES, check_code_size

_CLUTTER = re.compile(
    r"\.(git|hg|svn|tox|nox|DS_Store|ipynb_checkpoints|(mypy|pytest|ruff)_cache)|__pycache__|node_modules"
)
# What marks a folder as a virtual environment, a conda environment or the service's data.
_MARKS = ("pyvenv.cfg", "conda-meta", "normlab.sqlite", "normlab.token")
_SECRET_NAME = re.compile(
    r"\.env(rc|[._-].*)?|.*\.(env|key|p12|pfx|ppk|jks|keystore)|id_(rsa|dsa|ecdsa|ed25519)(_sk)?"
    r"|\.(ssh|aws|gnupg|kube|kaggle|netrc|pypirc|npmrc|pgpass|git-credentials)|(kaggle|credentials)\.json"
    r"|secrets\.(json|toml|ya?ml)|normlab\.token",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\\n|\s)+[A-Za-z0-9+/: ,-]{20}")
_LARGEST_KEY_BYTES = 100_000


@dataclass
class Snapshot:
    folder: Path
    files: dict[str, int] = field(default_factory=dict)
    """Their sizes, by their paths within the folder."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why, for those that its user might miss: secrets and broken links."""

    def write(self, target: Path) -> None:
        """The same files give the same bytes, so the service stores them once."""
        with zipfile.ZipFile(target, "w") as archive:
            for name in sorted(self.files):
                entry, path = zipfile.ZipInfo(name), self.folder / name
                entry.external_attr = (0o100755 if path.stat().st_mode & 0o100 else 0o100644) << 16
                archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, 1)


def take_snapshot(folder: Path) -> Snapshot:
    """Raises `TooLarge` past the limits. A link counts as what it points to."""
    snapshot = Snapshot(folder := folder.resolve())
    for path in _walk(snapshot, folder, _ignored_by_git(folder), frozenset()):
        snapshot.files[path.relative_to(folder).as_posix()] = path.stat().st_size
        if len(snapshot.files) > MAX_CODE_FILES:
            break
    check_code_size(snapshot.files)
    return snapshot


def _walk(
    snapshot: Snapshot, folder: Path, ignored: set[Path] | None, around: frozenset[Path]
) -> Iterator[Path]:
    """`ignored` is None until git has been asked."""
    if around and ((folder / ".git").exists() or ignored is None or folder.is_symlink()):
        ignored = _ignored_by_git(folder)
    around |= {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if path in (ignored or ()) or _CLUTTER.fullmatch(path.name):
            continue
        if path.is_dir() and any((path / mark).exists() for mark in _MARKS):
            continue
        if reason := _reason_to_leave_out(path, around):
            snapshot.left_out[path.relative_to(snapshot.folder).as_posix()] = reason
        elif path.is_dir():
            yield from _walk(snapshot, path, ignored, around)
        else:
            yield path


def _reason_to_leave_out(path: Path, around: frozenset[Path]) -> str | None:
    if not (path.is_dir() or path.is_file()):
        return "it is a broken link, or no plain file"
    if not path.name.isprintable():
        return "its name cannot be stored"
    if any(each.is_relative_to(path.resolve()) for each in around):
        return "it links to a folder that contains it"
    if _SECRET_NAME.fullmatch(path.name) or _SECRET_NAME.fullmatch(path.resolve().name):
        return "it may hold secrets"
    if path.is_file() and path.stat().st_size < _LARGEST_KEY_BYTES and _PRIVATE_KEY.search(path.read_bytes()):
        return "it holds a private key"
    return None


def _ignored_by_git(folder: Path) -> set[Path] | None:
    """None if git has no say here. A .gitignore counts outside a repository too."""
    is_in_repository = any((each / ".git").exists() for each in (folder, *folder.parents))
    is_own = (folder / ".git").exists()
    # One that its repository ignores as a whole, such as a scratch folder, is meant all the same.
    if is_own or (
        is_in_repository and not folder.is_symlink() and not _git(folder, "check-ignore", ".", may_fail=True)
    ):
        return _list_ignored(folder)
    if not (folder / ".gitignore").exists():
        return None
    with tempfile.TemporaryDirectory() as empty:
        _git(folder, "init", "--quiet", "--bare", empty)
        return _list_ignored(folder, f"--git-dir={empty}", "--work-tree=.")


def _list_ignored(folder: Path, *options: str) -> set[Path]:
    listing = _git(
        folder, *options, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
    )
    return {folder / os.fsdecode(name) for name in listing.split(b"\0") if name}


def _git(folder: Path, *arguments: str, may_fail: bool = False) -> bytes:
    try:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=not may_fail).stdout
    except FileNotFoundError:
        raise Invalid.at("", f"Install git, which has to tell what is ignored in {folder}.") from None
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip()
        raise Invalid.at("", f"git cannot tell what is ignored in {folder}: {said}") from None
