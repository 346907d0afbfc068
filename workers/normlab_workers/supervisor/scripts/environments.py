"""Virtual environments that uv builds for scripts.

Installing runs code, so it is done as the script's user, and nobody gets an environment or a download that
another person's install has made.
"""

import fcntl
import importlib.metadata
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from uv import find_uv_bin

from normlab.spec.script import Script
from normlab.version import __version__
from normlab_workers.supervisor.scripts.variables import base_variables
from normlab_workers.supervisor.scripts.workspace import Workspace, folder_name, passable

KEPT_FOR_EACH_PERSON = 5
# What normlab-skinny needs, apart from PyTorch, which is the script's to choose.
FOR_NORMLAB = re.compile(
    r"(cuda-\w+|filelock|httpx|jinja2|numba|numpy|pillow|psutil|pydantic|python-calamine|pyyaml|rich"
    r"|safetensors|scipy|typer)\b"
)

_IMPORTS_NORMLAB = re.compile(rb"^\s*(import|from)\s[^#\n]*\bnormlab", re.MULTILINE)
# Then more of the folder than the one file decides what is installed.
_NAMES_LOCAL_FILES = re.compile(
    r"source = \{ (editable|directory|path) ="
    r"|^\s*(-[rcef]|--(req|con|edi|find)|\.)|file:|^[^-#:\s]*(/|\.whl)",
    re.MULTILINE,
)


class CannotInstall(Exception):
    pass


Execute = Callable[[Sequence[str], Mapping[str, str]], None]


def installed_versions(environment: Path | None) -> dict[str, str]:
    """From the names of the packages' folders. Reading each one's metadata takes a third of a second."""
    folders = (
        list(environment.glob("lib/python*/site-packages")) if environment else map(Path, sys.path[::-1])
    )
    stems = (found.stem.partition("-") for folder in folders for found in folder.glob("*.dist-info"))
    return dict(sorted({name.lower().replace("_", "-"): version for name, _, version in stems}.items()))


@contextmanager
def provide(
    space: Workspace, script: Script, owner: str, execute: Execute, wait: Callable[[], None]
) -> Iterator[Path | None]:
    """None stands for the worker's own. `wait` is called while another of the owner's runs installs."""
    source = space.code / (script.requirements or "uv.lock")
    if not (source.resolve().is_relative_to(space.code) and source.is_file()):
        if script.requirements:
            raise CannotInstall(f"The code has no file {script.requirements}.")
        yield None
        return

    listed = source.read_text(errors="replace")
    files = [file for file in space.code.rglob("*.py") if file.is_file()]
    with_normlab = any(_IMPORTS_NORMLAB.search(file.read_bytes()) for file in files)
    beside = [space.code / name for name in ("pyproject.toml", "uv.toml", ".python-version")]
    deciding = [listed, [file.read_bytes() for file in beside if file.is_file()], sys.version]
    deciding += [script.code * bool(_NAMES_LOCAL_FILES.search(listed)), __version__ * with_normlab]
    theirs = passable(space.root / "environments" / folder_name(owner))
    home = theirs / folder_name(repr(deciding))

    with home.with_suffix(".lock").open("w") as in_use:
        _lock(in_use, fcntl.LOCK_SH, wait)
        if not (ready := home.with_suffix(".ready")).exists():
            with (theirs / "installing").open("w") as installing:
                _lock(installing, fcntl.LOCK_EX, wait)
                if not ready.exists():
                    _remove_oldest(theirs)
                    _build(space, home, script.requirements, with_normlab, execute)
                    ready.touch()
        ready.touch()
        yield home / "venv"


def _build(
    space: Workspace, home: Path, requirements: str | None, with_normlab: bool, execute: Execute
) -> None:
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    (cache := home.with_name("cache")).mkdir(0o700, exist_ok=True)
    venv = home / "venv"
    variables = base_variables(space, None) | {
        "PYTHONPATH": "",
        "VIRTUAL_ENV": str(venv),
        "UV_PROJECT_ENVIRONMENT": str(venv),
        "UV_PYTHON_INSTALL_DIR": str(home / "python"),
        "UV_CACHE_DIR": str(cache),
        "UV_LINK_MODE": "copy",
        "UV_COMPILE_BYTECODE": "1",  # A script cannot write here.
        "UV_NO_EDITABLE": "1",  # The code's folder goes with its run.
    }

    def uv(*arguments: str) -> None:
        execute([find_uv_bin(), *arguments], variables)

    space.give(home, cache)
    try:
        if requirements:
            uv("venv", "--quiet", "--no-project", str(venv))
            uv("pip", "install", f"--requirements={requirements}")
        else:
            uv("sync", "--locked")
        if with_normlab:
            pins = space.folder / "installed.txt"
            pins.write_text(
                "".join(f"{name}=={version}\n" for name, version in installed_versions(venv).items())
            )
            pins.chmod(0o644)
            needed = filter(FOR_NORMLAB.match, importlib.metadata.requires("normlab") or ())
            uv("pip", "install", f"--constraints={pins}", *needed)
    except BaseException:
        shutil.rmtree(home, ignore_errors=True)
        raise
    finally:
        space.take_back(cache, 0o700)
    space.take_back(home, 0o755)


def _lock(file: IO[str], kind: int, wait: Callable[[], None]) -> None:
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(file, kind | fcntl.LOCK_NB)
        wait()


def _remove_oldest(theirs: Path) -> None:
    newest_first = sorted(theirs.glob("*.ready"), key=lambda ready: -ready.stat().st_mtime)
    for ready in newest_first[KEPT_FOR_EACH_PERSON - 1 :]:
        with ready.with_suffix(".lock").open("w") as in_use, suppress(BlockingIOError):
            fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ready.unlink()
            shutil.rmtree(ready.with_suffix(""), ignore_errors=True)
