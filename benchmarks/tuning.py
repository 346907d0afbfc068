"""Tuning with the default budget, against a grid of 16 learning rates over the same range.

    python -m benchmarks.tuning

Both go through a real service, with one seed, on Fashion-MNIST. Tuning's steps include its final run.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.fashion_mnist import DEBIAN_FOLDER, upload
from normlab import Client
from normlab.summary import Summary
from tests.support.live import LiveService

LR, LOW, HIGH = "training.optimizer.lr", 1e-4, 10
NORMS = ["batch_norm", "group_norm", "l2_norm", "none"]


def train(client: Client, steps: int, sweep: dict, **fields: object) -> tuple[Summary, dict[int, int]]:
    """With the steps that each run took."""
    spec = {
        "dataset": "fashion-mnist",
        "network": {"preset": {"type": "mlp", "hidden_channels": [64, 64], "bias": "auto"}},
        "training": {"steps": steps},
        "sweep": {"network.norm": NORMS, **sweep},
        **fields,
    }
    experiment = client.wait(client.submit(spec).id)
    return client.summary(experiment.id), {run.id: run.step for run in experiment.runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        LiveService(Path(scratch)) as service,
        Client(service.url) as client,
    ):
        upload(client, options.data)
        rates = [float(f"{rate:.3g}") for rate in np.geomspace(LOW, HIGH, 16)]
        grid, grid_steps = train(client, options.steps, {LR: rates})
        tuned, tuned_steps = train(
            client, options.steps, {}, tune={LR: {"low": LOW, "high": HIGH, "log": True}}
        )

    print("| Norm | The grid's best | Tuned | Gap, points | Tuning's share of the grid's steps |")
    print("| --- | --- | --- | --- | --- |")
    for item in tuned.items:
        rivals = [each for each in grid.items if each.labels["network.norm"] == item.labels["network.norm"]]
        best = max(rivals, key=lambda each: each.val_score.mean or 0)
        spent = sum(trial.steps for trial in item.trials) + sum(map(tuned_steps.get, item.run_ids))
        share = spent / sum(grid_steps[run_id] for each in rivals for run_id in each.run_ids)
        print(
            f"| `{item.labels['network.norm']}` | {best.val_score.mean:.2%} at {best.parameters[LR]} "
            f"| {item.val_score.mean:.2%} at {item.tuned[LR]} "
            f"| {100 * (best.val_score.mean - item.val_score.mean):.2f} | {share:.0%} |"
        )


if __name__ == "__main__":
    main()
