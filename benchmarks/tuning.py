"""Tuning with the default budget, against a grid of 16 learning rates over the same range.

    python -m benchmarks.tuning [NORM ...]

It trains an MLP on Fashion-MNIST with one seed, in this process, as a worker would. Tuning's steps include
its final run, which repeats its best trial.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.fashion_mnist import DEBIAN_FOLDER, zipped
from normlab.comparison.tuning.search import Search
from normlab.comparison.tuning.trials import Trial, Values, best_first
from normlab.datasets.format import read_manifest
from normlab.datasets.prepare import prepare_file
from normlab.limits import Limits
from normlab.scores.metrics import ACCURACY
from normlab.spec import apply_patch, plan_experiment
from normlab.spec.tuning import DEFAULT_TRIALS, Range
from normlab_workers.jobs.train import train
from normlab_workers.protocol import Progress, Train, TrialEnded, TrialOrders
from normlab_workers.runtime.channel import Channel

LR, RATES = "training.optimizer.lr", Range(low=1e-4, high=10, log=True)
STEPS = 600


@dataclass(frozen=True)
class Problem:
    norm: str
    dataset: Path

    def trial(self, values: Values, earlier: list[Trial]) -> Trial:
        """Without earlier trials it is never pruned, and scores what a run would."""
        preset = {"type": "mlp", "hidden_channels": [64, 64], "bias": "auto"}
        document = {
            "dataset": "data",
            "network": {"norm": self.norm, "preset": preset},
            "training": {"steps": STEPS},
        }
        facts = read_manifest(self.dataset).facts()
        (run,) = plan_experiment(apply_patch(document, values), lambda _: facts, Limits()).runs
        curves = [each.result.curve for each in earlier if each.result.outcome == "completed"]
        command = Train(
            spec=run.spec,
            trial=TrialOrders(completed_curves=curves),
            dataset_folder=self.dataset,
            work_folder=self.dataset.parent,
            resume_folder=None,
            gpus=[],
            threads=1,
        )
        events = []
        outcome = train(command, Channel(events.append), publish=False)
        assert isinstance(outcome, TrialEnded), outcome
        steps = max(event.step for event in events if isinstance(event, Progress))
        return Trial(run_id=0, values=values, status="succeeded", steps=steps, result=outcome.result)

    def grid(self) -> list[Trial]:
        return [self.trial({LR: float(f"{RATES.at(place):.3g}")}, []) for place in np.linspace(0, 1, 16)]

    def search(self) -> list[Trial]:
        search, trials = Search({LR: RATES}, (), DEFAULT_TRIALS, ACCURACY), []
        while proposals := search.next_round(trials):
            trials += [self.trial(values, trials) for values in proposals]
        return trials


def row(problem: Problem) -> str:
    grid, search = problem.grid(), problem.search()
    best, tuned = (best_first(trials, ACCURACY)[0] for trials in (grid, search))
    share = (sum(each.steps for each in search) + STEPS) / sum(each.steps for each in grid)
    found = " | ".join(f"{each.score:.2%} at {each.values[LR]}" for each in (best, tuned))
    return f"| `{problem.norm}` | {found} | {100 * (best.score - tuned.score):.2f} | {share:.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("norms", nargs="*", default=["batch_norm", "group_norm", "l2_norm", "none"])
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    options = parser.parse_args()
    print("| Norm | The grid's best | Tuned | Behind, points | Share of the grid's steps |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        prepare_file(zipped(options.data, Path(scratch)), dataset := Path(scratch, "dataset"))
        for norm in options.norms:
            print(row(Problem(norm, dataset)), flush=True)


if __name__ == "__main__":
    main()
