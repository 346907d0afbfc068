"""From `normlab run` to the script's first line on an idle worker: `python -m benchmarks.scripts`."""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.live import NORMLAB, LiveService
from tests.support.waiting import eventually

ROUNDS = 9
WARM_UP_SECONDS = 15


def seconds_to_start(folder: Path, url: str) -> tuple[float, float]:
    """Through the service, and for `normlab runs`, which is what any command costs."""
    options = {"cwd": folder, "env": os.environ | {"NORMLAB_URL": url}, "check": True, "text": True}
    began = time.time()
    log = subprocess.run(
        [NORMLAB, "run", "--wait", "--", "python", "first.py"], stdout=subprocess.PIPE, **options
    )
    first_line, listed = float(log.stdout.partition("began ")[2].split()[0]), time.time()
    subprocess.run([NORMLAB, "runs"], stdout=subprocess.DEVNULL, **options)
    return first_line - began, time.time() - listed


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as script_dir:
        (code := Path(scratch, "code")).mkdir()
        (code / "first.py").write_text("import time; print('began', time.time())")
        with LiveService(Path(scratch), run_code=1, script_dir=script_dir) as service:
            eventually(lambda: service.get("/workers")["items"], service.log)
            time.sleep(WARM_UP_SECONDS)
            starts, commands = zip(*(seconds_to_start(code, service.url) for _ in range(ROUNDS)), strict=True)
    print(f"To the first line: median {statistics.median(starts):.2f} s, slowest {max(starts):.2f} s")
    print(f"`normlab runs`: median {statistics.median(commands):.2f} s")


if __name__ == "__main__":
    main()
