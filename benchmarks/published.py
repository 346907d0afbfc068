"""How soon a published model answers for five rows, idle and while every core trains.

python -m benchmarks.published
"""

import csv
import statistics
import tempfile
import time
from pathlib import Path

import normlab
from benchmarks.predictions import seconds_of, write_table
from tests.support.live import LiveService
from tests.support.specs import ENDLESS, tiny_spec
from tests.support.waiting import eventually

CALLS = 200


def report(title: str, client: normlab.Client, rows: list[dict[str, str]]) -> None:
    seconds = []
    for _ in range(CALLS):
        time.sleep(0.05)
        seconds.append(seconds_of(lambda: client.predict("loans", rows)))
    median, slow = statistics.median(seconds), statistics.quantiles(seconds, n=20)[-1]
    print(f"| {title} | {median * 1e3:.0f} ms | {slow * 1e3:.0f} ms |", flush=True)


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        LiveService(Path(scratch)) as service,
        normlab.Client(service.url) as client,
    ):
        table = write_table(Path(scratch, "loans.csv"), 5000)
        client.add_dataset(table, "loans", label="default", ignore=["id"])
        client.publish(
            service.train(
                {"dataset": "loans", "network": {"preset": {"type": "mlp", "hidden_channels": [128, 128]}}}
            )["id"],
            "loans",
        )
        rows = list(csv.DictReader(table.read_text().splitlines()))[:5]
        for row in rows:
            del row["default"]
        print(f"The first request takes {seconds_of(lambda: client.predict('loans', rows)):.1f} s.\n")
        print("| Five rows | Median | 95th percentile |\n| --- | --- | --- |")
        report("Idle worker", client, rows)
        training = client.submit(tiny_spec(ENDLESS, seeds=list(range(client.workers()[0].cores))))
        eventually(
            lambda: all(run.step for run in client.experiment(training.id).runs), "every core to train"
        )
        report("Every core training", client, rows)
        client.cancel_experiment(training.id)


if __name__ == "__main__":
    main()
