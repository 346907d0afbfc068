"""Size on disk and peak resident memory of a dataset of 28×28 images, as it grows tenfold.

The peer loads the same file with NumPy. Run: python -m benchmarks.datasets [IMAGES ...]
"""

import multiprocessing
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from normlab.datasets.format import open_dataset
from normlab.datasets.prepare import prepare_file

SIDE = 28


def prepare(folder: Path) -> None:
    prepare_file(folder / "images.npz", folder / "prepared")


def read_an_epoch(folder: Path) -> None:
    train = open_dataset(folder / "prepared").train
    for rows in np.array_split(np.random.default_rng(0).permutation(len(train)), 1 + len(train) // 64):
        train.take(rows)


def load_with_numpy(folder: Path) -> None:
    np.load(folder / "images.npz")["x"]


def _peak_after(job: Callable[[Path], None], folder: Path) -> float:
    job(folder)
    # Unlike getrusage, this mark does not start at the parent's.
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def peak_megabytes(job: Callable[[Path], None], folder: Path) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        return fresh_process.submit(_peak_after, job, folder).result()


def main(counts: list[int]) -> None:
    print("| Images | Raw | On disk | Peak, preparing | Peak, reading an epoch | Peak, `np.load` |")
    print("| ---: " * 6 + "|")
    for count in counts:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            image = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE), np.uint8)
            np.savez(
                folder / "images.npz", x=np.broadcast_to(image, (count, SIDE, SIDE)), y=np.arange(count) % 10
            )
            peaks = [peak_megabytes(job, folder) for job in (prepare, read_an_epoch, load_with_numpy)]
            on_disk = sum(path.stat().st_size for path in (folder / "prepared").iterdir())
        cells = " | ".join(f"{size:.0f} MB" for size in (count * SIDE**2 / 1e6, on_disk / 1e6, *peaks))
        print(f"| {count:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [60_000, 600_000])
