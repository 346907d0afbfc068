"""A sweep of small runs through a real `normlab serve`, beside a script that trains them in turn.

    python -m benchmarks.sweeps [--cases mlp-32 convnet-4 compare] [--steps 2000] [--seeds 8] [--one-by-one]

Each sweep has four learning rates of AdamW, on `digits`. The service is timed from the submission to the last
result, with validation, statistics, diagnosis and export; `--one-by-one` also times it without stacking. The
script is the plain loop of PyTorch's tutorials: it only trains, with the data already scaled and in memory.
Its runs all take as long, so a few are timed and the sum is scaled up.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.training import convolution, dense
from normlab import Client
from tests.support.live import LiveService

RATES = [0.0003, 0.001, 0.003, 0.01]


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), *dense(64, width), *dense(width, width), nn.Linear(width, 10))


def convnet(width: int) -> nn.Module:
    return nn.Sequential(
        *(*convolution(1, width), nn.ReLU(), nn.MaxPool2d(2)),
        *(*convolution(width, 2 * width), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), *dense(8 * width, 4 * width), nn.Linear(4 * width, 10)),
    )


@dataclass(frozen=True)
class Case:
    build: Callable[[int], nn.Module]
    width: int
    batch_size: int

    @property
    def preset(self) -> dict[str, Any]:
        if self.build is mlp:
            return {"type": "mlp", "hidden_channels": [self.width] * 2}
        return {
            "type": "convnet",
            "channels": [self.width, 2 * self.width],
            "hidden_channels": [4 * self.width],
        }


CASES = {
    "mlp-32": Case(mlp, 64, 32),
    "convnet-4": Case(convnet, 16, 4),
    "wide-mlp-64": Case(mlp, 192, 64),
    "convnet-32": Case(convnet, 16, 32),
}


def script(case: Case, steps: int, runs: int) -> float:
    """Seconds for each run."""
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None]).float(), torch.tensor(digits.target)
    images = (images - images.mean()) / images.std()
    whole = len(labels) // case.batch_size * case.batch_size
    started = time.perf_counter()
    for seed, rate in zip(range(runs), itertools.cycle(RATES)):
        torch.manual_seed(seed)
        model = case.build(case.width)
        optimizer = torch.optim.AdamW(model.parameters(), rate)
        epochs = (torch.randperm(len(labels))[:whole].split(case.batch_size) for _ in itertools.count())
        for rows in itertools.islice(itertools.chain.from_iterable(epochs), steps):
            loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
    return (time.perf_counter() - started) / runs


def service(client: Client, case: Case, steps: int, seeds: int, stack: bool) -> float:
    spec = {
        "dataset": "digits",
        "network": {"preset": case.preset},
        "training": {"steps": steps, "batch_size": case.batch_size, "optimizer": "adamw"},
        "resources": {"stack": stack},
        "seeds": list(range(seeds)),
        "sweep": {"training.optimizer.lr": RATES},
    }
    started = time.perf_counter()
    runs = client.wait(client.submit(spec).id).runs
    seconds = time.perf_counter() - started
    assert {run.status for run in runs} == {"succeeded"}
    return seconds


def compare(client: Client) -> float:
    started = time.perf_counter()
    runs = client.wait(client.compare("digits").id).runs
    assert {run.status for run in runs} == {"succeeded"}
    return time.perf_counter() - started


def timed(live: LiveService, work: Callable[[], float]) -> tuple[float, str]:
    """Its seconds, and those beside the CPU time of all the service's processes."""

    def core_seconds() -> float:
        return sum(sum(process.cpu_times()[:4]) for process in live.family())

    before, seconds = core_seconds(), work()
    return seconds, f"{seconds:.1f} s ({core_seconds() - before:.0f} core-s)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "compare"], default=["mlp-32", "convnet-4"])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--script-runs", type=int, default=4, help="how many of its runs are timed")
    parser.add_argument("--one-by-one", action="store_true")
    options = parser.parse_args()
    print("| Network and batch | Script | One by one | Stacked | Sooner than the script |")
    print("| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch, LiveService(Path(scratch)) as live:
        client = Client(live.url)
        for name in options.cases:
            if name == "compare":
                print(
                    f"| normlab compare digits | | | {timed(live, partial(compare, client))[1]} | |",
                    flush=True,
                )
                continue
            case = CASES[name]
            service(
                client, case, steps=10, seeds=2, stack=False
            )  # Compiles the kernels, and traces the export.
            script(case, steps=10, runs=1)
            plain = script(case, options.steps, options.script_runs) * len(RATES) * options.seeds
            sweep = partial(service, client, case, options.steps, options.seeds)
            alone = timed(live, partial(sweep, stack=False))[1] if options.one_by_one else ""
            seconds, stacked = timed(live, partial(sweep, stack=True))
            print(f"| {name} | {plain:.1f} s | {alone} | {stacked} | {plain / seconds:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
