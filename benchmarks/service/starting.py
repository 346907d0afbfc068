"""From a command to its first answer, and the memory that an idle server holds."""

import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.service import mlflow, servers
from benchmarks.timing import interleaved_medians
from tests.support.live import NORMLAB

SETTLING_SECONDS = 2


def measure(scratch: Path, program: Path, trials: int) -> Iterator[str]:
    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    for trial in range(trials):
        folder = scratch / f"trial-{trial}"
        folder.mkdir()
        for start in ("First start, in an empty folder", "A later start"):
            figures[start, "normlab"].append(_seconds(servers.normlab(folder, workers=1)))
            with mlflow.server(program, folder) as peer:
                figures[start, "MLflow"].append(peer.seconds_to_answer)
                figures["memory", "MLflow"].append(_idle_memory(peer))
        with servers.normlab(folder) as api:
            figures["memory", "normlab"].append(_idle_memory(api))

    commands = {"normlab": [NORMLAB, "--help"], "MLflow": mlflow.help_command(program)}
    run = partial(subprocess.run, check=True, capture_output=True)
    for name, seconds in interleaved_medians(
        {k: partial(run, v) for k, v in commands.items()}, trials
    ).items():
        figures["`--help`", name].append(seconds)

    yield "| | normlab | MLflow | normlab ÷ MLflow |\n| --- | --- | --- | --- |"
    for measure in dict.fromkeys(measure for measure, _ in figures):
        ours, theirs = (statistics.median(figures[measure, name]) for name in commands)
        title, form = (
            ("The API's idle memory", "{:.0f} MiB") if measure == "memory" else (measure, "{:.2f} s")
        )
        yield f"| {title} | {form.format(ours)} | {form.format(theirs)} | {ours / theirs:.2f} |"


def _seconds(server: servers.Server) -> float:
    with server:
        return server.seconds_to_answer


def _idle_memory(server: servers.Server) -> float:
    time.sleep(SETTLING_SECONDS)
    return server.mebibytes()
