"""From a CSV file to predictions. Start `normlab serve`, then run this.

The data is scikit-learn's copy of the UCI wine data (Aeberhard and Forina): pip install scikit-learn.
"""

import csv
import tempfile
from pathlib import Path

from sklearn.datasets import load_wine

import normlab

wine = load_wine()

with normlab.Client() as client, tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)

    if "wine" not in [dataset.name for dataset in client.datasets()]:
        with (folder / "wine.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*wine.feature_names, "cultivar"])
            writer.writerows([*x, wine.target_names[y]] for x, y in zip(wine.data, wine.target, strict=True))
        client.add_dataset(folder / "wine.csv", "wine", label="cultivar")

    experiment = client.submit(Path(__file__).with_name("table.yaml"))
    (run,) = client.wait(experiment.id).runs
    if run.results is None:
        raise SystemExit(f"Run {run.id} ended as {run.status}: {run.error}")
    print(f"Test accuracy: {run.results.test_accuracy:.1%}")

    with (folder / "new.csv").open("w", newline="") as file:
        csv.writer(file).writerows([wine.feature_names, *wine.data[[0, 100, 170]]])
    client.download(run.id, folder)
    model = normlab.load(folder)  # It needs no service.
    predictions = model.predict(folder / "new.csv")

print("Predictions:", *predictions["prediction"])
