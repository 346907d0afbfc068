"""How a script ends that never finishes its run."""

import subprocess
import sys

import pytest

from normlab.tracking import exits

# The module by itself, since its package takes seconds to import.
PRELUDE = f"""
import atexit, runpy, sys
from sys import exit as bound_early
ScriptExit = runpy.run_path({exits.__file__!r})["ScriptExit"]

def track():
    ending = ScriptExit(lambda frame: frame.f_code.co_name in ("track", "__init__"))
    atexit.register(lambda: print(repr(ending.error())))

def main(then=lambda: None):
    track()
    then()

def launch(main):
    sys.exit(main())
"""
UNSEEN = repr(SystemExit(exits.UNSEEN_EXIT))


@pytest.mark.parametrize(
    ("script", "seen"),
    [
        ("track()", "None"),
        ("track(); 1 / 0", "ZeroDivisionError('division by zero')"),
        ("track(); sys.exit('loss is NaN')", "SystemExit('loss is NaN')"),
        ("track(); exit(3)", "SystemExit(3)"),
        ("track(); sys.exit(0)", "SystemExit(0)"),
        ("track()\ntry: sys.exit(2)\nexcept SystemExit: pass", "None"),
        ("track()\nraise SystemExit(1)", UNSEEN),
        ("main(lambda: bound_early(1))", UNSEEN),
        ("sys.exit(main())", "None"),
        ("raise SystemExit(main())", "None"),
        ("launch(main)", "None"),
        ("launch(lambda: main(lambda: sys.exit(4)))", "SystemExit(4)"),
    ],
)
def test_the_cause_of_the_exit_is_known(script, seen):
    ended = subprocess.run(
        [sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=60
    )

    assert ended.stdout.strip() == seen, ended.stderr
