"""The parent of a script. It starts it, as another user if so ordered, and ends every process that it made.

It runs by its path and imports only the standard library, so that it starts in milliseconds. Its input has
the orders as a line of JSON, and then any number of these lines. When the input closes, it kills the script.

    until SECONDS    the time on the monotonic clock at which the script's lease may run out
    stop SECONDS     send SIGTERM, and kill whatever is left after so long

It prints the script's exit status, or `expired`. The script writes to its standard error.
"""

import ctypes
import json
import math
import os
import resource
import select
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

# From <linux/prctl.h>, <linux/sched.h> and <linux/mount.h>.
SET_PDEATHSIG, SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVS, CAP_AMBIENT, CLEAR_ALL = 1, 36, 38, 47, 4
CLONE_NEWNS, MS_BIND, MS_REC, MS_SLAVE = 0x20000, 0x1000, 0x4000, 0x80000

POLL_SECONDS = 0.05
MOST_THREADS = 16_384
CANNOT_START = 127  # As in a shell.

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes | None) -> None:
    longs = (ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments)
    if getattr(_libc, function)(*longs):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _reveal(folders: list[Path]) -> None:
    """Python may be installed in a closed folder, such as /root. The script sees nothing else there."""
    closed = {
        folder: parent
        for folder in folders
        for parent in folder.parents  # The outermost comes last, and counts.
        if not parent.stat().st_mode & stat.S_IXOTH
    }
    if not closed:
        return
    try:
        _call("unshare", CLONE_NEWNS)
    except PermissionError:
        folder, parent = closed.popitem()
        raise OSError(f"{folder} lies in {parent}, which other users cannot enter") from None
    _call("mount", None, b"/", None, MS_REC | MS_SLAVE, None)
    handles = {folder: os.open(folder, os.O_PATH) for folder in sorted(closed)}
    for parent in set(closed.values()):
        _call("mount", b"tmpfs", bytes(parent), b"tmpfs", 0, b"mode=755")
    for folder, handle in handles.items():
        folder.mkdir(parents=True, exist_ok=True)
        _call("mount", f"/proc/self/fd/{handle}".encode(), bytes(folder), None, MS_BIND | MS_REC, None)


def _start(orders: dict[str, Any]) -> subprocess.Popen[bytes]:
    def confine() -> None:
        _call("prctl", SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if user is not None:
            _call("prctl", CAP_AMBIENT, CLEAR_ALL, 0, 0, 0)
            _call("prctl", SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            most = min(MOST_THREADS, resource.getrlimit(resource.RLIMIT_NPROC)[1] % 2**63)
            resource.setrlimit(resource.RLIMIT_NPROC, (most, most))

    os.umask(0o022)
    if (user := orders["user"]) is not None:
        _reveal([Path(folder) for folder in orders["needed"]])
    return subprocess.Popen(
        orders["command"],
        cwd=orders["folder"],
        env=orders["environment"],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        start_new_session=True,
        user=user,
        group=user,
        extra_groups=None if user is None else [],
        preexec_fn=confine,
    )


def _children() -> Iterator[int]:
    """Every orphan becomes one, however it has detached itself."""
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(file.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(file.parent.name)


def _reap(statuses: dict[int, int]) -> bool:
    """Whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses.setdefault(ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def _keep(script: int, until: float, statuses: dict[int, int]) -> bool:
    """Returns when it is time to kill what is left, and whether that is because the lease has run out."""
    stop_by, asked, unread = math.inf, set[int](), b""
    while _reap(statuses) and time.monotonic() < stop_by:
        if stop_by < math.inf:
            # Not the whole group: a DataLoader raises when its workers die, and the script could not save.
            # If the script was a shell, the program that it started is a child by now.
            for child in set(_children() if script in statuses else [script]) - asked:
                asked.add(child)
                os.kill(child, signal.SIGTERM)
        elif script in statuses:
            break
        if select.select([0], [], [], POLL_SECONDS)[0]:
            if not (received := os.read(0, 65536)):
                break
            *lines, unread = (unread + received).split(b"\n")
            for word, seconds in map(bytes.split, lines):
                if word == b"until":
                    until = float(seconds)
                else:
                    stop_by = min(stop_by, time.monotonic() + float(seconds))
        if time.monotonic() > until:
            return True
    return False


def _kill_all(statuses: dict[int, int]) -> None:
    while _reap(statuses):
        for child in _children():
            with suppress(ProcessLookupError):  # Its group first, or one that keeps forking could stay ahead.
                if (group := os.getpgid(child)) != os.getpgrp():
                    os.killpg(group, signal.SIGKILL)
                os.kill(child, signal.SIGKILL)
        time.sleep(0.005)


def main() -> int | str:
    for number in (
        signal.SIGTERM,
        signal.SIGINT,
        signal.SIGHUP,
    ):  # Its supervisor gets them too, and decides.
        signal.signal(number, lambda *_: None)
    _call("prctl", SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    orders = json.loads(open(0, "rb", buffering=0, closefd=False).readline())  # noqa: SIM115
    try:
        script = _start(orders)
    except (OSError, subprocess.SubprocessError) as error:
        print(f"Cannot start the command: {error}", file=sys.stderr)
        return CANNOT_START
    statuses: dict[int, int] = {}
    try:
        has_expired = _keep(script.pid, orders["until"], statuses)
    finally:
        _kill_all(statuses)
    return "expired" if has_expired else statuses[script.pid]


if __name__ == "__main__":
    print(main())
