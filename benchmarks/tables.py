"""The default for tables beside gradient boosting and RealMLP, all at their defaults and on the same splits.

    pip install catboost pytabkit
    python -m benchmarks.tables FOLDER [TABLE ...]
    python -m benchmarks.tables FOLDER housing --service

FOLDER has the files that TUNED_ON and HELD_OUT name. The default is the held-out ones. The peers' results are
kept there, and measured only once. An error is the test split's RMSE or 1 − AUC, and a time is CPU seconds on
one thread. HistGradientBoosting takes the train split alone, and the others choose a checkpoint on the
validation split. --service times only normlab, by the clock, from the upload to the exported model.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from threadpoolctl import threadpool_limits

from normlab import Client
from normlab.datasets.format import PreparedDataset, Split, open_dataset
from normlab.datasets.options import DatasetOptions
from normlab.datasets.prepare import prepare_file
from tests.support.live import LiveService
from tests.training.runs import make_command, run_here


class Table(NamedTuple):
    name: str
    label: str
    source: str
    """The GitHub repository and folder that have NAME.csv."""


R, BROWNLEE = "vincentarelbundock/Rdatasets csv/", "jbrownlee/Datasets"
TUNED_ON = [
    Table("housing", "median_house_value", "ageron/data housing"),
    Table("ames", "Sale_Price", R + "modeldata"),
    Table("concrete", "compressive_strength", R + "modeldata"),
    Table("check_times", "check_time", R + "modeldata"),
    Table("births14", "weight", R + "openintro"),
    Table("phoneme", "-1", BROWNLEE),
    Table("winequality-red", "-1", BROWNLEE),
    Table("mlc_churn", "churn", R + "modeldata"),
    Table("email", "spam", R + "openintro"),
]
HELD_OUT = [
    Table("Computers", "price", R + "Ecdat"),
    Table("SaratogaHouses", "price", R + "mosaicData"),
    Table("hotel_rates", "avg_price_per_room", R + "modeldata"),
    Table("deliveries", "time_to_delivery", R + "modeldata"),
    Table("credit_data", "Status", R + "modeldata"),
    Table("cells", "class", R + "modeldata"),
    Table("wa_churn", "churn", R + "modeldata"),
    Table("mammography", "-1", BROWNLEE),
    Table("adult-test", "-1", BROWNLEE),
]
GOOD_WINE = 7


def file_of(table: Table, folder: Path, scratch: Path) -> Path:
    file = folder / f"{table.name}.csv"
    if table.name == "winequality-red":  # The label is whether a wine is good, which one in seven is.
        wine, file = pd.read_csv(file, header=None), scratch / file.name
        wine[11] = (wine[11] >= GOOD_WINE).astype(int)
        wine.to_csv(file, header=False, index=False)
    return file


def prepare(table: Table, folder: Path, prepared: Path) -> PreparedDataset:
    prepared.mkdir()
    prepare_file(file_of(table, folder, prepared.parent), prepared, DatasetOptions(label=table.label))
    return open_dataset(prepared)


def frame(data: PreparedDataset, split: Split, *, fill: bool) -> pd.DataFrame:
    """With categories as such. `fill` is for a peer that takes no missing number."""
    columns: dict[str, Any] = {}
    for index, (column, values) in enumerate(zip(data.manifest.columns, np.array(split.x).T, strict=True)):
        if column.categories is not None:
            codes = np.nan_to_num(values, nan=column.width).astype(int)
            values = pd.Categorical(codes, categories=range(column.width + 1))
        elif fill:
            values = np.nan_to_num(values, nan=np.nanmedian(data.train.x[:, index]))
        columns[f"x{index}"] = values
    return pd.DataFrame(columns)


def error(data: PreparedDataset, model: Any, rows: pd.DataFrame) -> float:
    if data.manifest.classes:
        return 1 - float(roc_auc_score(data.test.y, model.predict_proba(rows)[:, 1]))
    return float(root_mean_squared_error(data.test.y, model.predict(rows)))


def boosting(data: PreparedDataset) -> float:
    model = HistGradientBoostingClassifier if data.manifest.classes else HistGradientBoostingRegressor
    train, test = (frame(data, split, fill=False) for split in (data.train, data.test))
    return error(data, model(random_state=0).fit(train, data.train.y), test)


def catboost(data: PreparedDataset) -> float:
    from catboost import CatBoostClassifier, CatBoostRegressor

    train, val, test = (frame(data, split, fill=False) for split in (data.train, data.val, data.test))
    model = (CatBoostClassifier if data.manifest.classes else CatBoostRegressor)(
        cat_features=list(train.select_dtypes("category")),
        thread_count=1,
        verbose=0,
        allow_writing_files=False,
    )
    return error(data, model.fit(train, data.train.y, eval_set=(val, data.val.y)), test)


def realmlp(data: PreparedDataset) -> float:
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    train, val, test = (frame(data, split, fill=True) for split in (data.train, data.val, data.test))
    model = (RealMLP_TD_Classifier if data.manifest.classes else RealMLP_TD_Regressor)(
        random_state=0, n_threads=1, device="cpu"
    )
    model.fit(train, data.train.y, X_val=val, y_val=data.val.y)
    return error(data, model, test)


def normlab(data: PreparedDataset, prepared: Path) -> float:
    """As a worker trains it, with its diagnosis, linear baseline and importances, but with no export."""
    patch = {"network.preset": "mlp", "training.epochs": None}
    scores = run_here(
        make_command(prepared, prepared.parent, patch), publish=False
    ).outcome.results.scores.test
    return 1 - scores["auc"] if data.manifest.classes else scores["rmse"]


PEERS = {"HistGradientBoosting": boosting, "CatBoost": catboost, "RealMLP-TD": realmlp}


def timed(measure: Callable[..., float], *arguments: object) -> list[float]:
    started = time.process_time()
    return [measure(*arguments), time.process_time() - started]


def compare(tables: list[Table], folder: Path, scratch: Path) -> None:
    kept_file = folder / "peers.json"
    kept = json.loads(kept_file.read_text()) if kept_file.exists() else {}
    print(f"| Table | Rows | Error | normlab | {' | '.join(PEERS)} |\n{'| --- ' * (len(PEERS) + 4)}|")
    measured = []
    for table in tables:
        data = prepare(table, folder, scratch / table.name)
        measured.append([timed(normlab, data, scratch / table.name)])
        for peer in PEERS.values():
            if (key := f"{peer.__name__} {data.manifest.content_hash}") not in kept:
                torch.set_flush_denormal(True)  # in favour of the peers
                kept[key] = timed(peer, data)
                torch.set_flush_denormal(False)
                kept_file.write_text(json.dumps(kept, indent=1))
            measured[-1].append(kept[key])
        rows, kind = (
            len(data.train) + len(data.val) + len(data.test),
            "1 − AUC" if data.manifest.classes else "RMSE",
        )
        errors = " | ".join(f"{error:,.0f}" if error > 1000 else f"{error:#.4g}" for error, _ in measured[-1])
        print(f"| {table.name} | {rows:,} | {kind} | {errors} |", flush=True)
    errors, seconds = np.array(measured).T
    ratios = errors / errors[1]
    for title, figures in (
        ("Geometric mean against boosting", [f"{geometric_mean(each):.3f}" for each in ratios]),
        ("Worst against boosting", [f"{max(each):.3f}" for each in ratios]),
        ("CPU seconds in all", [f"{sum(each):.0f}" for each in seconds]),
    ):
        print(f"| {title} | | | {' | '.join(figures)} |")


def time_through_service(tables: list[Table], folder: Path, scratch: Path) -> None:
    with LiveService(scratch) as service, Client(service.url) as client:
        for table in tables:
            started = time.monotonic()
            client.add_dataset(file_of(table, folder, scratch), table.name, label=table.label)
            (run,) = client.wait(client.train(table.name).id).runs
            score = f"{run.metric.show(run.test_score)} {run.metric.on('test')}"
            print(f"{table.name}: {score} in {time.monotonic() - started:.0f} s")


def main() -> None:
    known = {table.name: table for table in TUNED_ON + HELD_OUT}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", type=known.__getitem__, default=HELD_OUT)
    parser.add_argument("--service", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
        measure = time_through_service if arguments.service else compare
        measure(arguments.tables, arguments.folder, Path(scratch))


if __name__ == "__main__":
    main()
