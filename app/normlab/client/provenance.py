"""Where this process runs, how it was started, and from what code."""

import shlex
import socket
import subprocess
import sys
from pathlib import Path

from normlab.client.redaction import Redactor
from normlab.schema.events import LONGEST_COMMAND, Provenance
from normlab.text import printable

GIT_SECONDS = 5


def describe_provenance(redactor: Redactor) -> Provenance:
    words = redactor.value(list(sys.orig_argv))
    assert isinstance(words, list)
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "notebook")
    is_installed = "site-packages" in script.parts  # Such as pytest or a notebook's kernel.
    commit, is_dirty = _git_state(Path() if is_installed else script.parent)
    return Provenance(
        host=printable(socket.gethostname()) or "unknown",
        command=printable(shlex.join(map(str, words)))[:LONGEST_COMMAND],
        git_commit=commit,
        git_dirty=is_dirty,
    )


def _git_state(folder: Path) -> tuple[str | None, bool | None]:
    # Without locks, so that it never gets in the way of the user's own git.
    status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(
            status, cwd=folder, capture_output=True, check=True, timeout=GIT_SECONDS
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None, None
    commit = next((line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid")), "")
    return (commit, any(not line.startswith(b"#") for line in lines)) if commit.isalnum() else (None, None)
