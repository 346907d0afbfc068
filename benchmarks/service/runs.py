"""What a run costs beyond its steps, beside a script that trains one step and exports the model."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.service.servers import resident_mebibytes
from benchmarks.timing import CORES
from normlab import Client
from tests.support.live import LiveService

RUNS_IN_A_SWEEP = 20
SCRIPT = """
import io, sys, torch
from torch import nn
model = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))
optimizer, x = torch.optim.SGD(model.parameters(), 0.05), torch.randn(64, 64)
loss = nn.functional.cross_entropy(model(x), torch.randint(10, (64,)))
loss.backward()
optimizer.step()
print(loss.item(), flush=True)
torch.export.save(torch.export.export(model.eval(), (x,)), io.BytesIO())
"""


def latency(scratch: Path, trials: int) -> Iterator[str]:
    with _warm_service(scratch) as (_, client):
        scripts = [_script() for _ in range(trials)]
        first_loss, whole_script = map(statistics.median, zip(*scripts, strict=True))
        first_metric, cancel = zip(*(_start_and_cancel(client) for _ in range(2 * trials)), strict=True)

        def row(title: str, seconds: float, peer: float) -> str:
            return f"| {title} | {seconds:.2f} s | {peer:.2f} s | {seconds / peer:.2f} |"

        yield "| | normlab | Script | normlab ÷ script |\n| --- | --- | --- | --- |"
        yield row("Submit to first metric", statistics.median(first_metric), first_loss)
        for preset in ("mlp", "convnet", "resnet"):
            # With all the cores each, the runs follow one another.
            seconds = _sweep_seconds(client, _spec(preset, 1, RUNS_IN_A_SWEEP, threads=CORES))
            yield row(f"A one-step run in a sweep, `{preset}`", seconds / RUNS_IN_A_SWEEP, whole_script)
        yield f"\nCancel takes {statistics.median(cancel):.2f} s, at most {max(cancel):.2f} s."


def growth(scratch: Path) -> Iterator[str]:
    with _warm_service(scratch) as (service, client):
        yield "| Runs so far | Supervisor | Training processes |\n| --- | --- | --- |"
        for done in range(40, 241, 40):
            _sweep_seconds(client, _spec("convnet", 20, 40))
            supervisor, training = (
                resident_mebibytes(service.family(f"normlab_workers.{part}"))
                for part in ("supervisor", "training")
            )
            yield f"| {done} | {supervisor:.0f} MiB | {training:.0f} MiB |"
        short, long = (_sweep_seconds(client, _spec("mlp", steps, 1)) for steps in (2000, 20_000))
        yield f"\n2,000 steps take {short:.1f} s, and 20,000 take {long:.1f} s ({long / short:.1f}×)."


def sharing(scratch: Path) -> Iterator[str]:
    """One thread for each run and as many runs at once, against one run at a time on all the cores."""
    with _warm_service(scratch) as (_, client):
        yield "| Network and batch | One at a time | Side by side | As fast |\n| --- | --- | --- | --- |"
        for preset, batch_size, steps in (("mlp", 64, 2000), ("convnet", 64, 400), ("resnet", 256, 30)):
            alone, together = (
                _sweep_seconds(client, _spec(preset, steps, 2 * CORES, batch_size, threads))
                for threads in (CORES, 1)
            )
            yield f"| {preset}-{batch_size} | {alone:.1f} s | {together:.1f} s | {alone / together:.2f}× |"


@contextmanager
def _warm_service(scratch: Path) -> Iterator[tuple[LiveService, Client]]:
    with LiveService(scratch) as service, Client(service.url) as client:
        for preset in ("convnet", "resnet"):
            _sweep_seconds(client, _spec(preset, 20, 2 * CORES, threads=1))
        time.sleep(5)  # Idle processes finish their warm-up.
        yield service, client


def _spec(preset: str, steps: int, runs: int, batch_size: int = 64, threads: int | None = None) -> Any:
    return {
        "dataset": "digits",
        "network": {"preset": preset},
        "training": {"steps": steps, "batch_size": batch_size},
        "resources": {"device": "cpu", "threads": threads},
        "seeds": list(range(runs)),
    }


def _sweep_seconds(client: Client, spec: Any) -> float:
    """From the submission to the end of the last run, by the service's clock."""
    experiment = client.wait(client.submit(spec).id)
    assert experiment.status == "succeeded", [run.error for run in experiment.runs]
    return (max(run.finished_at for run in experiment.runs) - experiment.created_at).total_seconds()


def _start_and_cancel(client: Client) -> tuple[float, float]:
    time.sleep(0.5)
    started = time.perf_counter()
    (run,) = client.submit(_spec("convnet", 1_000_000, 1)).runs
    first_metric = _until(lambda: client.metrics(run.id, "train/loss")) - started
    started = time.perf_counter()
    client.cancel_run(run.id)
    return first_metric, _until(lambda: client.run(run.id).status == "cancelled") - started


def _until(condition: Callable[[], object]) -> float:
    while not condition():
        time.sleep(0.02)
    return time.perf_counter()


def _script() -> tuple[float, float]:
    """Seconds to its first loss, and to its end."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE) as script:
        float(script.stdout.readline())
        first_loss = time.perf_counter() - started
    assert script.returncode == 0
    return first_loss, time.perf_counter() - started
