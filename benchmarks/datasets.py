"""Peak resident memory of 28×28 images, a CSV table, text, signals and a series, as each grows tenfold.

The peers load the same files with NumPy and pandas.
Run: python -m benchmarks.datasets [IMAGES ROWS | sequences]
"""

import itertools
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from normlab.datasets.format import Tokens, open_dataset, read_manifest
from normlab.datasets.new_data import encode
from normlab.datasets.options import DatasetOptions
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


def prepare_table(folder: Path) -> None:
    prepare_file(folder / "table.csv", folder / "prepared")


def encode_table(folder: Path) -> None:
    with encode(read_manifest(folder / "prepared"), folder / "table.csv") as encoded:
        for _ in encoded:
            pass


def load_with_pandas(folder: Path) -> None:
    import pandas as pd

    pd.read_csv(folder / "table.csv", parse_dates=["day"])


def _cost(job: Callable[[Path], None], folder: Path) -> tuple[float, float]:
    start = time.process_time()
    job(folder)
    # Unlike getrusage, this mark does not start at the parent's.
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6, time.process_time() - start


def cost(job: Callable[[Path], None], folder: Path) -> tuple[float, float]:
    """Peak megabytes and CPU seconds."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        return fresh_process.submit(_cost, job, folder).result()


def measure_images(counts: list[int]) -> None:
    print("| Images | Raw | On disk | Peak, preparing | Peak, reading an epoch | Peak, `np.load` |")
    print("| ---: " * 6 + "|")
    for count in counts:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            image = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE), np.uint8)
            np.savez(
                folder / "images.npz", x=np.broadcast_to(image, (count, SIDE, SIDE)), y=np.arange(count) % 10
            )
            peaks = [cost(job, folder)[0] for job in (prepare, read_an_epoch, load_with_numpy)]
            on_disk = sum(path.stat().st_size for path in (folder / "prepared").iterdir())
        cells = " | ".join(f"{size:.0f} MB" for size in (count * SIDE**2 / 1e6, on_disk / 1e6, *peaks))
        print(f"| {count:,} | {cells} |", flush=True)


def write_table(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("length,mass,count,price,day,town,label\n")
        for _ in range(rows):
            length, mass, share = random.random(3).tolist()
            n = int(share * 1e6)
            numbers = f"{length:.6f},{mass:.3f},{n},${n % 5000}.99"
            file.write(f"{numbers},2024-{1 + n % 12:02}-{1 + n % 23:02},town{n % 50},{int(length > mass)}\n")


def measure_tables(counts: list[int]) -> None:
    print("| Rows | File | Preparing | Encoding as new data | `pandas.read_csv` |")
    print("| ---: " * 5 + "|")
    for count in counts:
        with tempfile.TemporaryDirectory() as name:
            write_table(path := Path(name, "table.csv"), count)
            costs = [cost(job, Path(name)) for job in (prepare_table, encode_table, load_with_pandas)]
            cells = " | ".join(f"{megabytes:.0f} MB, {seconds:.1f} s" for megabytes, seconds in costs)
            print(f"| {count:,} | {path.stat().st_size / 1e6:.0f} MB | {cells} |", flush=True)


def text_lines(random: np.random.Generator) -> Iterator[str]:
    words = ["".join(map(chr, random.integers(97, 123, size))) for size in random.integers(1, 9, 5000)]
    while True:
        yield " ".join(words[index] for index in random.integers(0, len(words), 1000)) + "\n"


def signal_lines(random: np.random.Generator) -> Iterator[str]:
    yield "@classLabel true 0 1\n@data\n"
    while True:
        channels = random.normal(size=(3, random.integers(100, 200))).round(4).tolist()
        yield ":".join(",".join(map(str, channel)) for channel in channels) + f":{random.integers(2)}\n"


def series_lines(random: np.random.Generator) -> Iterator[str]:
    yield "time,shop,label,heat\n"
    for hour in itertools.count():
        for shop, (label, heat) in enumerate(random.random((20, 2)).tolist()):
            yield f"{np.datetime64('2000-01-01T00:00') + 60 * hour},shop{shop},{label:.4f},{heat:.4f}\n"


SEQUENCES = {
    "Text": (text_lines, DatasetOptions(task="text")),
    "Signals": (signal_lines, DatasetOptions()),
    "20 series": (series_lines, DatasetOptions(task="forecast", group="shop", horizon=24, lookback=168)),
}


def prepare_sequences(options: DatasetOptions, folder: Path) -> None:
    prepare_file(folder / "upload", folder / "prepared", options)


def read_batches(folder: Path) -> None:
    train, random = open_dataset(folder / "prepared").train, np.random.default_rng(0)
    for _ in range(2000):
        if isinstance(train, Tokens):
            train.stretches(random.integers(len(train) - 65, size=32), 65)
        else:
            train.take(random.integers(len(train), size=32))


def measure_sequences(sizes: list[int]) -> None:
    print("| Data | File | Preparing | Reading 2,000 batches |")
    print("| --- " + "| ---: " * 3 + "|")
    for (kind, (lines, options)), size in itertools.product(SEQUENCES.items(), sizes):
        with tempfile.TemporaryDirectory() as name:
            with Path(name, "upload").open("w") as file:
                written = 0
                for line in lines(np.random.default_rng(0)):
                    if (written := written + file.write(line)) >= size:
                        break
            costs = [cost(job, Path(name)) for job in (partial(prepare_sequences, options), read_batches)]
            cells = " | ".join(f"{megabytes:.0f} MB, {seconds:.1f} s" for megabytes, seconds in costs)
            print(f"| {kind} | {size / 1e6:.0f} MB | {cells} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["sequences"]:
        measure_sequences([10**7, 10**8])
    else:
        images, rows = map(int, sys.argv[1:] or (600_000, 1_000_000))
        measure_images([images // 10, images])
        print()
        measure_tables([rows // 10, rows])
