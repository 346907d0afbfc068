"""How soon a service predicts a hundred rows, idle and while it trains, and what a million rows take.

    python -m benchmarks.predictions

The peer is `normlab.load` in this process: the same work without the upload, the queue and the download.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

import normlab
from tests.support.live import LiveService
from tests.support.specs import ENDLESS, tiny_spec
from tests.support.tables import loan_table
from tests.support.waiting import eventually

# Requests that came like clockwork could all miss, or all meet, the moments at which a worker looks for them.
LONGEST_GAP_SECONDS = 0.5


def write_table(path: Path, rows: int) -> Path:
    header, *lines = loan_table(min(rows, 10_000), seed=1).splitlines(keepends=True)
    with path.open("w", encoding="utf-8") as file:
        file.write(header)
        file.writelines(lines[row % len(lines)] for row in range(rows))
    return path


def seconds_of(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def latency(title: str, by_service: Callable[[], object], by_peer: Callable[[], object], calls: int) -> str:
    by_service(), by_peer()
    gaps, ours, peers = random.Random(0), [], []
    for _ in range(calls):
        time.sleep(gaps.uniform(0, LONGEST_GAP_SECONDS))
        ours.append(seconds_of(by_service))
        peers.append(seconds_of(by_peer))
    median, peer = statistics.median(ours), statistics.median(peers)
    return f"| 100 rows, {title} | {median:.2f} s; slowest of {calls}: {max(ours):.2f} s | {peer:.3f} s |"


def stream(service: LiveService, client: normlab.Client, run_id: int, data: Path) -> int:
    """The most resident memory of any process that predicts, in bytes."""
    peak = 0

    def note_memory(_: object) -> None:
        nonlocal peak
        for process in service.family("normlab_workers.process"):
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)

    started = client.start_prediction(run_id, data)
    client.wait_for_prediction(started.id, on_update=note_memory)
    client.download_prediction(started.id, data.with_name("out.csv"))
    return peak


def measure(service: LiveService, client: normlab.Client, scratch: Path, calls: int, rows: int) -> None:
    client.add_dataset(write_table(scratch / "loans.csv", 5000), "loans", label="default", ignore=["id"])
    run_id = service.train(
        {"dataset": "loans", "network": {"preset": {"type": "mlp", "hidden_channels": [128, 128]}}}
    )["id"]
    client.download(run_id, scratch / "model")
    model, small = normlab.load(scratch / "model"), write_table(scratch / "small.csv", 100)
    contenders = (lambda: client.predict(run_id, small), lambda: model.predict(small))
    print(latency("idle worker", *contenders, calls), flush=True)

    large = write_table(scratch / "large.csv", rows)
    began, peak = time.perf_counter(), stream(service, client, run_id, large)
    seconds = time.perf_counter() - began
    peer = seconds_of(lambda: model.predict_to_file(large, scratch / "out.csv"))
    print(
        f"| {rows:,} rows | {seconds:.0f} s, in a process of {peak / 1e6:.0f} MB | {peer:.0f} s |", flush=True
    )

    training = client.submit(tiny_spec(ENDLESS, seeds=list(range(client.workers()[0].cores))))
    eventually(lambda: all(run.step for run in client.experiment(training.id).runs), "every core to train")
    print(latency("every core training", *contenders, calls))
    client.delete_experiment(training.id)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=20)
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    print("| Table of five columns | Through the service | `normlab.load` |\n| --- | --- | --- |")
    with (
        tempfile.TemporaryDirectory() as scratch,
        LiveService(Path(scratch)) as service,
        normlab.Client(service.url) as client,
    ):
        measure(service, client, Path(scratch), arguments.calls, arguments.rows)


if __name__ == "__main__":
    main()
