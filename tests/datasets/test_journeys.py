import csv
import io
import json
import math

import numpy as np
import torch

from normlab.datasets.labels import TEST, class_labels
from normlab.datasets.splits import split_samples
from tests.datasets.prepared import picture
from tests.support.specs import tiny_spec


def test_a_folder_is_added_listed_and_deleted(normlab, tmp_path):
    folder = tmp_path / "My pets"
    for path in [folder / "cat" / f"{n}.png" for n in range(5)] + [folder / "cat" / ".DS_Store"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(0))
    (folder / "dog").symlink_to(folder / "cat")

    assert "My-pets: 10 images of 3×4×4 (train 6, val 2, test 2)" in normlab("add", folder)
    assert "choose another with --name" in normlab("add", folder, status=1)
    assert "My-pets" in [dataset["name"] for dataset in json.loads(normlab("list", "--json"))]
    normlab("delete", "My-pets", "--yes")
    assert "My-pets" not in normlab("list")

    (folder / "cat" / "loop").symlink_to(folder)
    assert "links to a folder that contains it" in normlab("add", folder, status=1)


def noisy_table():
    random = np.random.default_rng(0)
    lines = ["serial,weight,colour,grade"]
    for n in range(400):
        grade = random.integers(3)
        weight = "NA" if n % 9 == 0 else f"{random.normal(5000 + 300 * grade, 200):.1f}"
        colour = random.choice(
            [["red", "green", "blue"][grade], "grey", "", f"rare{n}"], p=[0.5, 0.3, 0.1, 0.1]
        )
        lines.append(f"{n},{weight},{colour},{'ABC'[grade]}")
    return "\n".join(lines)


def encode(cell, categories):
    if categories is None:
        return math.nan if cell == "NA" else float(cell)
    return categories.index(cell) if cell in categories else math.nan


def test_a_downloaded_table_model_scores_raw_rows_as_reported(normlab, service, tmp_path):
    (tmp_path / "grades.csv").write_text(noisy_table())
    normlab("add", tmp_path / "grades.csv", "--label", "grade", "--ignore", "serial")
    assert service.get("/datasets/grades")["options"] == {"label": "grade", "ignore": ["serial"]}
    run = service.train(tiny_spec(100, dataset="grades"))
    description = json.loads(service.download(run["id"], "model.json"))
    model = torch.export.load(io.BytesIO(service.download(run["id"], "model.pt2"))).module()

    rows = list(csv.DictReader(io.StringIO(noisy_table())))
    x = [[encode(row[each["name"]], each["categories"]) for each in description["columns"]] for row in rows]
    y = np.array([description["classes"].index(row["grade"]) for row in rows])
    correct = model(torch.tensor(x)).argmax(dim=1).numpy() == y
    in_test = split_samples(class_labels(description["classes"], y, None), seed=0).of_sample == TEST
    assert correct[in_test].sum() == round(run["results"]["test_accuracy"] * in_test.sum())
    assert correct.mean() > 0.6
