"""A data folder full of finished runs. Scores and curves are random numbers: nothing is trained."""

from contextlib import closing
from pathlib import Path

import numpy as np
from sqlalchemy import select

from normlab.records import Results, Series, SplitScores
from normlab.service import experiments
from normlab.service.context import Service
from normlab.service.store import metrics
from normlab.service.store.tables import Run
from normlab.settings import Settings
from normlab.web.serve import migrate

SWEEP = {
    "network.norm": ["batch_norm", "group_norm", "layer_norm", "online_batch_norm", "none"],
    "training.batch_size": [2, 8, 32, 128],
}
POINTS_OF_SWEEP = 20
VALIDATIONS = 50


def fill(data_dir: Path, runs: int, points: int) -> None:
    """One large sweep, and the rest in sweeps of 20. Only the large one has curves; run 1's has `points`."""
    settings = Settings(data_dir=data_dir)
    migrate(settings)
    service, random = Service.open(settings), np.random.default_rng(0)
    spec = {"dataset": "digits", "network": {"preset": "mlp"}, "training": {"steps": points}, "sweep": SWEEP}
    all_seeds = runs // POINTS_OF_SWEEP
    largest = min(all_seeds // 2, settings.max_runs_per_experiment // POINTS_OF_SWEEP)
    for seeds in [largest, *[1] * (all_seeds - largest)]:
        experiments.submit(service, spec | {"seeds": list(range(seeds))})

    def series(count: int) -> Series:
        steps = np.linspace(1, points, count, dtype=int)
        return Series(steps=steps.tolist(), values=random.random(count).tolist())

    with closing(service.database), service.database.writing() as session:
        for run in session.scalars(select(Run)).all():
            score = random.random()
            run.status, run.step = "succeeded", points
            run.started_at = run.finished_at = run.created_at
            run.keep_results(
                Results(
                    best_step=points,
                    scores=SplitScores(val={"accuracy": score, "loss": 1}, test={"accuracy": score}),
                    samples_per_second=1,
                )
            )
        for run_id in range(1, 1 + largest * POINTS_OF_SWEEP):
            for name in ("val/accuracy", "val/loss", "train/accuracy", "lr"):
                metrics.append(session, run_id, name, series(VALIDATIONS))
        metrics.append(session, 1, "train/loss", series(points))
