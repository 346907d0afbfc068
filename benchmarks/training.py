"""Training through a real `normlab serve`, logging included, beside the scripts that it replaces.

    python -m benchmarks.training [--cases convnet-8 mlp-128] [--trials 5]

The plain loop is what PyTorch's tutorials teach, with the data already scaled and in memory. The tuned loop
adds channels-last, the fused optimizer and a malloc that keeps its pages. Both read the loss at each step.
The plain loop takes all the cores, as PyTorch does; normlab chooses its own threads; the tuned loop takes one
or all, whichever is faster. Each has a process of its own, and they take turns.
All train on Fashion-MNIST, in float32, with AdamW.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.fashion_mnist import DEBIAN_FOLDER, train_split, upload
from benchmarks.timing import CORES
from normlab import Client
from normlab_workers.runtime.memory import keep_freed_pages
from tests.support.live import LiveService

WARM_UP_STEPS = 5


def convnet() -> nn.Module:
    return nn.Sequential(
        *(*convolution(1, 32), nn.ReLU(), nn.MaxPool2d(2)),
        *(*convolution(32, 64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), *dense(64 * 7 * 7, 128), nn.Linear(128, 10)),
    )


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), *dense(784, 128), *dense(128, 128), nn.Linear(128, 10))


def resnet() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(BasicBlock, widths, widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*convolution(1, 16), nn.ReLU(), *blocks, *head)


def convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


def dense(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *convolution(inputs, outputs, stride=stride), nn.ReLU(), *convolution(outputs, outputs)
        )
        self.shortcut = nn.Sequential(*(convolution(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    """Named as the preset that gives the same network."""
    batch_size: int
    steps: int
    threads: int = CORES
    """Of the tuned loop."""


CASES = {
    "convnet-8": Case(convnet, 8, 1500),
    "convnet-128": Case(convnet, 128, 150),
    "mlp-8": Case(mlp, 8, 4000),
    "mlp-128": Case(mlp, 128, 2500),
    "resnet-8": Case(resnet, 8, 300),
    "resnet-128": Case(resnet, 128, 40),
}


@cache
def standardized(folder: Path) -> tuple[Tensor, Tensor]:
    pixels, labels = train_split(folder)
    images = torch.tensor(pixels).float()
    return (images - images.mean()) / images.std(), torch.tensor(labels).long()


def script(case: Case, folder: Path, tuned: bool) -> float:
    """Samples a second."""
    torch.set_num_threads(case.threads if tuned else CORES)
    torch.manual_seed(0)
    (images, labels), model = standardized(folder), case.build()
    if tuned:
        keep_freed_pages()
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=tuned or None)
    losses = []
    started = time.perf_counter()
    while len(losses) < case.steps:
        order = torch.randperm(len(labels))[: len(labels) // case.batch_size * case.batch_size]
        for rows in order.split(case.batch_size)[: case.steps - len(losses)]:
            loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return case.steps * case.batch_size / (time.perf_counter() - started)


def service(client: Client, case: Case) -> float:
    """Samples a second, as the run reports them: its steps with their data loading and logging."""
    spec = {
        "dataset": "fashion-mnist",
        "network": {"preset": {"type": case.build.__name__}},
        "training": {
            "steps": case.steps,
            "batch_size": case.batch_size,
            "optimizer": {"type": "adamw"},
            "schedule": "constant",
        },
        "resources": {"device": "cpu"},
    }
    (run,) = client.wait(client.submit(spec).id).runs
    assert run.results is not None, run.error
    assert run.backend == "cpu", f"the run used the {run.backend} back end"
    parameters = sum(parameter.numel() for parameter in case.build().parameters())
    assert f"Training {parameters:,} parameters" in client.logs(run.id), "the scripts train another network"
    return run.results.samples_per_second


def with_faster_threads(train: Callable[[Case], float], case: Case) -> Case:
    short = [replace(case, steps=max(case.steps // 20, 2), threads=threads) for threads in (1, CORES)]
    speeds = {trial.threads: [train(trial) for _ in range(3)] for trial in short}
    return replace(case, threads=max(speeds, key=lambda threads: statistics.median(speeds[threads])))


def compare(
    contenders: dict[str, Callable[[Case], float]], case: Case, trials: int
) -> dict[str, list[float]]:
    for train in contenders.values():
        train(replace(case, steps=WARM_UP_STEPS))
    case, names = with_faster_threads(contenders["tuned"], case), list(contenders)
    speeds: dict[str, list[float]] = {name: [] for name in names}
    for trial in range(trials):
        first = trial % len(names)
        for name in names[first:] + names[:first]:
            speeds[name].append(contenders[name](case))
    return speeds


def row(name: str, speeds: dict[str, list[float]]) -> str:
    cells = [f"{statistics.median(trials):,.0f}" for trials in speeds.values()]
    for peer in ("plain", "tuned"):
        ratios = [ours / theirs for ours, theirs in zip(speeds["normlab"], speeds[peer], strict=True)]
        cells.append(f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})")
    return f"| {name} | {' | '.join(cells)} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--steps", type=int, help="in place of each case's own")
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    own_process = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with (
        tempfile.TemporaryDirectory() as scratch,
        LiveService(Path(scratch)) as live,
        Client(live.url) as client,
        own_process() as plain,
        own_process() as tuned,
    ):
        upload(client, options.data)
        contenders: dict[str, Callable[[Case], float]] = {
            "plain": lambda case: plain.submit(script, case, options.data, False).result(),
            "tuned": lambda case: tuned.submit(script, case, options.data, True).result(),
            "normlab": partial(service, client),
        }
        print(f"Samples a second on {CORES} cores: medians of {options.trials} trials, and ranges\n")
        print("| Network and batch | Plain | Tuned | normlab | ÷ plain | ÷ tuned |\n" + "| --- " * 6 + "|")
        for name in options.cases:
            case = replace(CASES[name], steps=options.steps or CASES[name].steps)
            print(row(name, compare(contenders, case, options.trials)), flush=True)


if __name__ == "__main__":
    main()
