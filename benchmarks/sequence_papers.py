"""Repeats the published results on text, signals and series through a real service, for docs/papers.md.

    python -m benchmarks.sequence_papers FOLDER [STUDY ...]

FOLDER has shakespeare.txt, ETTh2.csv, and the folders GunPoint, ItalyPowerDemand and ArrowHead.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.papers import SPECS
from normlab import Client
from normlab.cli.summaries import print_summary, print_trials
from normlab.limits import Limits
from normlab.spec import read_document
from tests.support.live import LiveService

STUDIES = ("nanogpt", "warm-up", "qk-norm", "etth2", "fcn")


def upload(client: Client, folder: Path, scratch: Path) -> None:
    client.add_dataset(folder / "shakespeare.txt", name="shakespeare", task="text", shares="90/9.9/0.1")
    for name in ("GunPoint", "ItalyPowerDemand", "ArrowHead"):
        client.add_dataset(folder / name, name=name.lower())
    subprocess.run(
        [sys.executable, SPECS / "etth2.py", folder / "ETTh2.csv", scratch / "long.csv"], check=True
    )
    options = {"label": "value", "group": "series", "horizon": 720, "lookback": 336}
    client.add_dataset(scratch / "long.csv", name="etth2", task="forecast", **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("studies", nargs="*", default=STUDIES, help="the specs' names; all by default")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        LiveService(Path(scratch)) as service,
        Client(service.url) as client,
    ):
        upload(client, options.folder, Path(scratch))
        for name in options.studies:
            experiment = client.wait(
                client.submit(read_document((SPECS / f"{name}.yaml").read_bytes(), Limits())).id
            )
            print(f"\n{experiment.name}", flush=True)
            print_summary(summary := client.summary(experiment.id))
            if experiment.trials:
                print_trials(summary)
            for run in experiment.runs:
                print(run.parameters, run.seed, run.results.scores if run.results else run.error, flush=True)


if __name__ == "__main__":
    main()
