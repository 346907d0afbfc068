"""Public tables, from their files to test scores, beside scikit-learn's default gradient boosting.

    python -m benchmarks.tables winequality-red.csv

That file is in the UCI repository's Wine Quality. The diabetes table comes with scikit-learn.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import get_scorer

from normlab import Client
from normlab.datasets.format import open_dataset
from normlab.datasets.options import DatasetOptions
from normlab.datasets.prepare import prepare_file
from normlab.scores.metrics import METRICS
from tests.support.live import LiveService

GOOD_WINE = 7
SCORERS = {
    "classification": {"average_precision": "average_precision", "auc": "roc_auc", "accuracy": "accuracy"},
    "regression": {"rmse": "neg_root_mean_squared_error", "r2": "r2"},
}
"""scikit-learn's name for each of our scores. The first decides."""


def tables(wine_file: Path) -> Iterator[tuple[str, pd.DataFrame, str]]:
    """Each with its name and task. The last column is the label."""
    wine = pd.read_csv(wine_file, sep=";")
    yield "good-wine", wine.assign(quality=(wine["quality"] >= GOOD_WINE).astype(int)), "classification"
    yield "wine-quality", wine, "regression"
    yield "diabetes", load_diabetes(as_frame=True, scaled=False).frame, "regression"


def compare(client: Client, scratch: Path, name: str, table: pd.DataFrame, task: str) -> Iterator[str]:
    file, options = scratch / f"{name}.csv", {"label": table.columns[-1], "task": task}
    table.to_csv(file, index=False)
    uploaded = client.add_dataset(file, name, **options)
    training = {"epochs": 30, "optimizer": "adamw", "metric": next(iter(SCORERS[task]))}
    spec = {"dataset": name, "network": {"preset": "mlp"}, "training": training, "seeds": [0, 1, 2]}
    results = [run.results for run in client.wait(client.submit(spec).id).runs]

    (scratch / name).mkdir()
    prepare_file(file, scratch / name, DatasetOptions(**options))
    data = open_dataset(scratch / name)
    assert data.manifest.content_hash == uploaded.content_hash, "both must get the same splits"
    boosting = HistGradientBoostingRegressor if task == "regression" else HistGradientBoostingClassifier
    peer = boosting(random_state=0).fit(np.array(data.train.x), data.train.y)

    for score, scorer in SCORERS[task].items():
        metric, ours = METRICS[score], [each.scores.test[score] for each in results]
        theirs = get_scorer(scorer)(peer, np.array(data.test.x), data.test.y)
        cells = (
            f"{name}, {len(data.test)} test rows",
            metric.title,
            metric.show(results[0].baseline.test[score], 1),
            f"{metric.show(statistics.mean(ours), 1)} ± {metric.show_spread(statistics.stdev(ours), 1)}",
            metric.show(theirs if metric.higher_is_better else -theirs, 1),
        )
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wine", type=Path)
    wine_file = parser.parse_args().wine
    print("| Table | Score | Baseline | normlab | Gradient boosting |\n| --- | --- | --- | --- | --- |")
    with (
        tempfile.TemporaryDirectory() as scratch,
        LiveService(Path(scratch)) as service,
        Client(service.url) as client,
    ):
        for table in tables(wine_file):
            print(*compare(client, Path(scratch), *table), sep="\n", flush=True)


if __name__ == "__main__":
    main()
