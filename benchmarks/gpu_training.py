"""One spec through a real `normlab serve` on a GPU, beside a plain PyTorch loop over the same network.

    python -m benchmarks.gpu_training
    python -m benchmarks.gpu_training --rehearse    # a few steps on the CPU; its figures mean nothing

Both train the `resnet` preset with AdamW on the built-in digits, enlarged to 32×32, so nothing is downloaded.
Each trains twice, and the second time counts. The plain loop has its data on the card, and reads no loss.
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.nn import functional

from benchmarks.training import resnet
from normlab import Client
from normlab.schema.answers import Run

LEAST_ACCURACY = 0.9


class Workload(NamedTuple):
    device: str
    steps: int
    batch_size: int


ON_GPU, REHEARSAL = Workload("cuda", 500, 256), Workload("cpu", 2, 4)


def enlarged_digits() -> tuple[np.ndarray, np.ndarray]:
    digits = load_digits()
    return digits.images.repeat(4, 1).repeat(4, 2)[:, None].astype(np.float32), digits.target


@contextmanager
def serving(folder: Path, device: str) -> Iterator[Client]:
    options = ["--port", "0", "--data-dir", str(folder), "--device", device]
    command = [sys.executable, "-c", "from normlab.cli import main; main()", "serve", *options]
    token = secrets.token_hex()  # A sandbox's kernel may not tell the service who connects.
    environment = os.environ | {"NORMLAB_TOKEN": token}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stdout is not None
            if not (url := server.stdout.readline().removeprefix("Dashboard:").strip()):
                sys.exit("normlab serve did not start.")
            with Client(url, token) as client:
                yield client
        finally:
            server.terminate()


def train_in_service(work: Workload, deadline: float) -> Run:
    spec = {
        "dataset": "large-digits",
        "network": {"preset": "resnet"},
        "training": {"steps": work.steps, "batch_size": work.batch_size, "optimizer": {"type": "adamw"}},
        "resources": {"device": work.device},
    }
    with tempfile.TemporaryDirectory() as scratch, serving(Path(scratch, "data"), work.device) as client:
        images, labels = enlarged_digits()
        np.savez(Path(scratch, "digits.npz"), x=images, y=labels)
        client.add_dataset(Path(scratch, "digits.npz"), "large-digits")
        for _ in range(2):
            (run,) = client.wait(client.submit(spec).id, timeout=deadline - time.monotonic()).runs
        log = client.logs(run.id)
    if run.results is None:
        sys.exit(f"The run {run.status}:\n{log}")
    parameters = sum(parameter.numel() for parameter in resnet().parameters())
    assert f"Training {parameters:,} parameters" in log, "the plain loop trains another network"
    return run


def plain_loop(work: Workload) -> float:
    """Samples a second."""
    images, labels = (torch.tensor(array, device=work.device) for array in enlarged_digits())
    images = (images - images.mean()) / images.std()
    model = resnet().to(work.device)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = torch.randint(len(labels), (work.steps, work.batch_size), device=work.device)
    started = time.perf_counter()
    for rows in batches:
        loss = functional.cross_entropy(model(images[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    loss.item()  # Waits for the card.
    return work.steps * work.batch_size / (time.perf_counter() - started)


def shortfall(work: Workload, backend: str | None, accuracy: float) -> str | None:
    if backend != work.device:
        return f"The run used the {backend} back end, and not the {work.device} kernels."
    if work != REHEARSAL and not accuracy >= LEAST_ACCURACY:
        return f"The run scored {accuracy:.1%}, and should reach {LEAST_ACCURACY:.0%}."
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU")
    parser.add_argument("--seconds", type=float, default=600, help="give up on the service after this long")
    arguments = parser.parse_args()
    work = REHEARSAL if arguments.rehearse else ON_GPU

    run = train_in_service(work, time.monotonic() + arguments.seconds)
    assert run.results is not None
    torch.backends.cudnn.benchmark = True
    _, plain = plain_loop(work), plain_loop(work)

    ours, accuracy = run.results.samples_per_second, run.results.test_accuracy
    print("| Device | Back end | Test accuracy | Samples a second | Plain PyTorch | Ours ÷ plain |")
    print("| --- " * 6 + "|")
    print(
        f"| {run.device} | {run.backend} | {accuracy:.1%} | {ours:,.0f} | {plain:,.0f} | {ours / plain:.2f} |"
    )
    sys.exit(shortfall(work, run.backend, accuracy))


if __name__ == "__main__":
    main()
