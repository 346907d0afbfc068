"""What tracking costs a training loop: a `log` call beside MLflow's, and a ResNet-18's step.

python -m venv /tmp/mlflow && /tmp/mlflow/bin/pip install mlflow
python -m benchmarks.tracking --mlflow /tmp/mlflow/bin/mlflow

Each tool reports to its own server on loopback. Training has one thread, which leaves the server a core.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torchvision

from benchmarks.service import mlflow, servers
from normlab.tracking import TrackedRun, track

Track = Callable[..., TrackedRun]

_RULE = "| --- | --- | --- | --- |"

# For MLflow's own Python. It prints the seconds of one call, and those of the wait at the end.
_MLFLOW_SCRIPT = """
import json, sys, time, mlflow
mlflow.set_tracking_uri(sys.argv[1])
calls, synchronous = int(sys.argv[2]), sys.argv[3] == "True"
with mlflow.start_run():
    mlflow.log_metrics({"warm-up": 0}, synchronous=synchronous)
    began = time.perf_counter()
    for step in range(1, calls + 1):
        mlflow.log_metrics({"loss": 1 / step, "lr": 0.1}, step=step, synchronous=synchronous)
    logged = time.perf_counter()
    mlflow.flush_async_logging()
print(json.dumps([(logged - began) / calls, time.perf_counter() - logged]))
"""


def log_calls(start: Track, program: Path, folder: Path, calls: int) -> Iterator[str]:
    with start(torchvision.models.resnet18(), total_steps=100_000) as run:
        run.log({"warm-up": 0}, step=1)
        began = time.perf_counter()
        for step in range(1, calls + 1):
            run.log({"loss": 1 / step, "lr": 0.1}, step=step)
        logged = time.perf_counter()
    results = {"normlab": [(logged - began) / calls, time.perf_counter() - logged]}

    with mlflow.server(program, folder) as server:
        for name, synchronous in [("MLflow", True), ("MLflow, `synchronous=False`", False)]:
            arguments = map(str, (server.http.base_url, calls, synchronous))
            command = [program.with_name("python"), "-c", _MLFLOW_SCRIPT, *arguments]
            printed = subprocess.run(
                command, env=mlflow.environment(), cwd=folder, check=True, stdout=subprocess.PIPE
            )
            results[name] = json.loads(printed.stdout.splitlines()[-1])

    yield f"| {calls:,} calls with two numbers | One call | Against normlab | Wait at the end |"
    yield _RULE
    for name, (call, wait) in results.items():
        yield f"| {name} | {call * 1e6:,.1f} µs | {call / results['normlab'][0]:,.1f}× | {wait:.2f} s |"


def resnet_steps(start: Track, rounds: int, turn_seconds: float) -> Iterator[str]:
    """Whole turns are timed, so that the work of the background threads counts."""
    yield "| ResNet-18 on 32×32 | Plain step | Tracked, logging each step | Quartiles |"
    yield _RULE
    for batch_size in (32, 2):
        model = torchvision.models.resnet18(num_classes=10)
        step = _training_step(model, batch_size)
        _seconds_per_step(step, None, turn_seconds / 2)
        plain, tracked = [], []
        for turn in range(2 * rounds):
            if turn % 4 in (0, 3):  # Each goes first in every other round.
                plain.append(_seconds_per_step(step, None, turn_seconds))
            else:
                with start(model, total_steps=10_000) as run:
                    tracked.append(_seconds_per_step(step, run, turn_seconds))
        low, median, high = statistics.quantiles(
            ours / base - 1 for ours, base in zip(tracked, plain, strict=True)
        )
        base = f"{statistics.median(plain) * 1e3:.1f} ms"
        yield f"| Batch {batch_size} | {base} | {median:+.1%} | {low:+.1%} to {high:+.1%} |"


def _training_step(model: torch.nn.Module, batch_size: int) -> Callable[[], torch.Tensor]:
    # At a rate of 0 the work is the same, and no turn differs from another by what was learnt before it.
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    x, y = torch.randn(batch_size, 3, 32, 32), torch.randint(10, (batch_size,))

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def _seconds_per_step(step: Callable[[], torch.Tensor], run: TrackedRun | None, seconds: float) -> float:
    began, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        loss, steps = step(), steps + 1
        if run is not None:
            run.log({"train/loss": loss}, step=steps)
    return elapsed / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mlflow", type=Path, help="its program; without it, only the ResNet is timed")
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--turn-seconds", type=float, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as scratch, servers.normlab(Path(scratch, "data")) as server:
        start = partial(track, url=str(server.http.base_url), offline=False, spool_dir=Path(scratch, "spool"))
        if options.mlflow:
            print(*log_calls(start, options.mlflow, Path(scratch), options.calls), "", sep="\n", flush=True)
        print(*resnet_steps(start, options.rounds, options.turn_seconds), sep="\n")


if __name__ == "__main__":
    main()
