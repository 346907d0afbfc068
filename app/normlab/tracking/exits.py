"""Why the script is ending. Python tells exit handlers of an uncaught exception, but not of a SystemExit."""

import builtins
import dis
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, NoReturn

UNSEEN_EXIT = (
    "The script raised SystemExit before it finished the run. Python does not reveal that exception's code: "
    "to have it count, use the run in a `with` block."
)

_exits: list[SystemExit] = []


class ScriptExit:
    """Made while the script runs, and asked once it has ended."""

    def __init__(self, is_library: Callable[[FrameType], bool]) -> None:
        _note_exit_calls()
        self._earlier_error, self._earlier_exits = getattr(sys, "last_value", None), _exits[:]
        innermost = sys._current_frames()[threading.main_thread().ident or 0]
        stack = [frame for frame, _ in traceback.walk_stack(innermost)]
        callers = [frame for frame in stack[:-1] if not is_library(frame)]
        # Not the function that trains: its frame would keep its tensors alive after it has returned.
        self._calls = [(frame, frame.f_lineno, frame.f_lasti) for frame in (*callers[1:], stack[-1])]

    def error(self) -> BaseException | None:
        if hasattr(sys, "ps1"):  # At a prompt, an error ends a statement and not the run.
            return None
        if (uncaught := getattr(sys, "last_value", None)) is not self._earlier_error:
            return uncaught
        if _has_returned(self._calls[-1][0]):
            return None
        if _exits != self._earlier_exits:
            return _exits[0]
        # In `sys.exit(main())`, the script looked up `exit` before any run began. Did `main` return?
        frame, line, instruction = next(call for call in self._calls if not _has_returned(call[0]))
        return None if frame.f_lineno == line and frame.f_lasti != instruction else SystemExit(UNSEEN_EXIT)


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


@cache
def _note_exit_calls() -> None:
    def noting(original: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        def exit(*args: Any, **kwargs: Any) -> NoReturn:
            try:
                original(*args, **kwargs)
            except SystemExit as error:
                if threading.current_thread() is threading.main_thread():
                    _exits[:] = [SystemExit(error.code)]
                raise

        return exit

    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name) and not hasattr(sys, "ps1"):
            setattr(module, name, noting(getattr(module, name)))
