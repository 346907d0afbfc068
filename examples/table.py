"""From a CSV file to predictions in plain PyTorch. Start `normlab serve`, then run this.

The data is scikit-learn's copy of the UCI wine data (Aeberhard and Forina).
"""

import csv
import json
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_wine

from normlab import Client

wine = load_wine()

with Client() as client, tempfile.TemporaryDirectory() as scratch:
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

    client.download(run.id, folder)
    model = torch.export.load(folder / "model.pt2").module()
    classes = json.loads((folder / "model.json").read_text())["classes"]

# Scaling is inside the model, so it takes rows as they are in the file.
logits = model(torch.tensor(wine.data[[0, 100, 170]], dtype=torch.float32))
print("Predictions:", *(classes[index] for index in logits.argmax(dim=1)))
