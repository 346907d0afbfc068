"""Fine-tuning through a real `normlab serve`, beside the plain timm script that it replaces.

    python -m benchmarks.fine_tuning [--seeds 0 1 2] [--steps 60]

Both fine-tune timm/resnet18.a1_in1k with AdamW at batch 32, on 500 Fashion-MNIST images at 64 pixels, once
with live statistics and once with frozen ones. The same function scores both final models on 1,000 other
images. Speeds are of the training steps. normlab's include resizing, logging and recording statistics; the
script's images are resized and scaled beforehand.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from torch import Tensor, nn

from benchmarks.fashion_mnist import DEBIAN_FOLDER, train_split
from benchmarks.timing import CORES
from normlab import Client
from normlab_workers.training import load_checkpoint
from tests.support.live import LiveService

REPOSITORY = "timm/resnet18.a1_in1k"
IMAGE_SIZE, BATCH_SIZE, LEARNING_RATE, WARM_UP_STEPS = 64, 32, 1e-3, 2
SPLITS = {"train": slice(0, 500), "val": slice(500, 550), "test": slice(550, 600)}
HELD_OUT = slice(1000, 2000)


@dataclass(frozen=True)
class Trial:
    frozen: bool
    seed: int
    steps: int
    threads: int
    data: Path


class Result(NamedTuple):
    accuracy: float
    samples_per_second: float


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    outputs = torch.cat([model.eval()(batch) for batch in images.split(100)])
    return (outputs.argmax(1) == labels).float().mean().item()


def script(trial: Trial) -> Result:
    torch.set_num_threads(trial.threads)
    torch.manual_seed(trial.seed)
    model = timm.create_model(f"hf-hub:{REPOSITORY}", pretrained=True, num_classes=10).train()
    mean, std = (torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    pixels, labels = (torch.tensor(each[: HELD_OUT.stop]) for each in train_split(trial.data))
    images = (nn.functional.interpolate(pixels / 255, IMAGE_SIZE, mode="bilinear") - mean) / std
    for module in model.modules():
        if trial.frozen and isinstance(module, nn.BatchNorm2d):
            module.eval()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, trial.steps)
    count, batches = SPLITS["train"].stop, list[Tensor]()
    while len(batches) < trial.steps:
        batches += torch.randperm(count)[: count - count % BATCH_SIZE].split(BATCH_SIZE)

    started = time.perf_counter()
    for rows in batches[: trial.steps]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows].long()).backward()
        optimizer.step()
        schedule.step()
    speed = trial.steps * BATCH_SIZE / (time.perf_counter() - started)
    return Result(accuracy(model, images[HELD_OUT], labels[HELD_OUT]), speed)


def service(client: Client, trial: Trial, scratch: Path) -> Result:
    spec = {
        "dataset": "clothes",
        "network": {"pretrained": "resnet18", "image_size": IMAGE_SIZE, "norm": {"frozen": trial.frozen}},
        "training": {
            "steps": trial.steps,
            "batch_size": BATCH_SIZE,
            "optimizer": {"type": "adamw", "lr": LEARNING_RATE},
        },
        "resources": {"device": "cpu", "threads": trial.threads},
        "seeds": [trial.seed],
    }
    (run,) = client.wait(client.submit(spec).id).runs
    assert run.results is not None, run.error
    assert run.backend == "cpu", f"the run used the {run.backend} back end"
    (weights,) = client.download(run.id, scratch, ref="last", files=["model.safetensors"])
    pixels, labels = (torch.tensor(each[HELD_OUT]) for each in train_split(trial.data))
    return Result(accuracy(load_checkpoint(weights), pixels, labels), run.results.samples_per_second)


def upload(client: Client, data: Path, scratch: Path) -> None:
    arrays = dict(zip("xy", train_split(data), strict=True))
    parts = {
        f"{name}_{split}": array[rows] for name, array in arrays.items() for split, rows in SPLITS.items()
    }
    np.savez(scratch / "clothes.npz", **parts)
    client.add_dataset(scratch / "clothes.npz", "clothes")
    client.fetch_model(REPOSITORY, "resnet18")


def row(frozen: bool, pairs: list[tuple[Result, Result]]) -> str:
    contenders = list(zip(*pairs, strict=True))
    accuracies = [", ".join(f"{each.accuracy:.1%}" for each in results) for results in contenders]
    speeds = [
        f"{statistics.median(each.samples_per_second for each in results):.0f}" for results in contenders
    ]
    ratio = statistics.median(ours.samples_per_second / theirs.samples_per_second for theirs, ours in pairs)
    return f"| {' | '.join(['frozen' if frozen else 'live', *accuracies, *speeds])} | {ratio:.2f}× |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--threads", type=int, default=CORES)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        LiveService(scratch := Path(folder)) as live,
        Client(live.url) as client,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as own_process,
    ):

        def compare(frozen: bool, seed: int, steps: int) -> tuple[Result, Result]:
            trial = Trial(frozen, seed, steps, options.threads, options.data)
            return own_process.submit(script, trial).result(), service(client, trial, scratch)

        upload(client, options.data, scratch)
        print(f"Accuracy for each seed, and median samples a second on {options.threads} threads\n")
        print("| Statistics | Script | normlab | Script's speed | normlab's | Ratio |\n" + "| --- " * 6 + "|")
        for frozen in (False, True):
            compare(frozen, 0, WARM_UP_STEPS)
            print(row(frozen, [compare(frozen, seed, options.steps) for seed in options.seeds]), flush=True)


if __name__ == "__main__":
    main()
