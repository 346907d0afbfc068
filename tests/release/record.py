"""Records this version's examples and a small data folder: `python -m tests.release.record`.

Run it once for each release. The examples replace those of the release before, and test_examples.py's tables
must then be fitted to them. A released version's data folder is never changed.
"""

import json
import sqlite3
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import safetensors.numpy

from normlab import Client
from normlab.version import __version__
from tests.release.examples import record_examples
from tests.release.sequences import write_sequences
from tests.support.live import LiveService
from tests.support.specs import tiny_spec
from tests.support.tables import price_table
from tests.support.tracked import FINDING, LAYER, SUCCEEDED, Reporter, progress

VERSIONS = Path(__file__).parent / "versions"
RUN_PARTS = [
    "",
    "/metrics",
    "/statistics",
    "/statistics/norm",
    "/checkpoints",
    "/network",
    "/confusion-matrix",
    "/evaluation",
    "/activations",
    "/outputs",
]
SMALL_PRESETS = [
    {"type": "mlp", "hidden_channels": [4], "dropout": 0.1},
    {"type": "convnet", "channels": [2, 4], "hidden_channels": [4]},
    {"type": "resnet", "depth": 8, "width": 2},
]
SMALL_ENSEMBLE = {"type": "mlp", "hidden_channels": [4], "members": 2, "embedding": 2}
SEQUENCE_NETWORKS = {
    "text": {
        "preset": {"type": "transformer", "depth": 1, "width": 8, "heads": 2, "context": 8, "qk_norm": True},
        "norm": "rms_norm",
    },
    "signals": {"preset": {"type": "fcn", "channels": [2, 2, 2]}},
    "series": {"preset": {"type": "mlp", "hidden_channels": [4]}, "input_norm": "revin"},
}
EVERY_KIND_OF_NORM = [
    {"type": "conv", "channels": 4},
    {"type": "batch_norm", "name": "norm"},
    {"type": "residual", "layers": [{"type": "conv", "channels": 4}, {"type": "online_batch_norm"}]},
    *("relu", "normalize_scale", "l2_norm", "group_norm", "flatten", "linear"),
]


def add_datasets(client, folder):
    random = np.random.default_rng(0)
    rows = [f"{random.normal(n % 2):.2f},{'xyz'[n % 3]},{'ab'[n % 2]}" for n in range(60)]
    (folder / "table.csv").write_text("\n".join(["size,kind,label", *rows, ",x,a"]))
    client.add_dataset(folder / "table.csv", "table", label="label")
    np.savez(folder / "images.npz", x=random.integers(256, size=(60, 4, 4), dtype=np.uint8), y=[0, 1] * 30)
    client.add_dataset(folder / "images.npz", "images")


def add_other_kinds(service, client, folder):
    """A regression with its prediction and its continuation, a tuned stack, and a tracked run."""
    (folder / "prices.csv").write_text(price_table())
    client.add_dataset(folder / "prices.csv", "prices", label="price", task="regression")
    run_id = service.train(tiny_spec(10, dataset="prices"))["id"]
    service.api.post(f"/runs/{run_id}/predictions?wait=60", content=price_table(20)).raise_for_status()
    service.train(tiny_spec(10, dataset="prices", network={"start_from": {"run": run_id}}))
    tune = {"training.optimizer.lr": [0.01, 0.1]}
    for run_id in service.submit(
        tiny_spec(100, dataset="table", training={"batch_size": 8}, seeds=[0, 1], tune=tune)
    ):
        service.wait_for(run_id)
    tracked = Reporter(service.api, parameters={"lr": 0.1}, tags=["kept"], notes="From a loop.")
    weights = safetensors.numpy.save({"bn.weight": np.ones(2, np.float32)})
    service.api.put(f"{tracked.path}/checkpoints/last?step=2", content=weights).raise_for_status()
    statistics = {"kind": "statistics", "step": 2, "layers": [LAYER | {"layer": "norm"}]}
    tracked.send(
        progress({"val/loss": {1: 0.9, 2: 0.7}}),
        statistics,
        {"kind": "finding", "finding": FINDING},
        SUCCEEDED,
    )


def add_sequences(service, client, folder):
    write_sequences(folder)
    client.add_dataset(folder / "plays.txt", "text", task="text")
    client.add_dataset(folder / "GunPoint", "signals")
    client.add_dataset(folder / "load.csv", "series", task="forecast", label="demand", horizon=2, lookback=8)
    for dataset, network in SEQUENCE_NETWORKS.items():
        service.train({"dataset": dataset, "network": network, "training": {"steps": 10, "batch_size": 8}})


def add_team(service, client, folder):
    """An account with a script's run, a published model, and an experiment in the trash."""
    (folder / "code").mkdir()
    (folder / "code/write.py").write_text(
        "import sys\nopen(sys.argv[1] + '/result.txt', 'w').write('kept')\n"
    )
    with Client(service.url, client.add_user("member").token) as member:
        script = {"command": "python write.py {output}", "code": member.upload_code(folder / "code")}
        member.wait(member.submit({"script": script}).id)
    small_ensemble = {"preset": SMALL_ENSEMBLE, "input_norm": "quantile"}
    run = service.train({"dataset": "prices", "network": small_ensemble, "training": {"steps": 10}})
    client.publish(run["id"], "prices")
    client.delete_experiment(service.train(tiny_spec(10, dataset="prices"))["experiment_id"])


def add_runs(service):
    """One in each state that a stopped service can hold."""
    small = {"batch_size": 8}
    table = service.train(tiny_spec(10, dataset="table", training=small))
    service.wait_for(service.post(f"/runs/{table['id']}/rerun", {"patch": {"seeds": [1]}})["runs"][0]["id"])
    service.train(tiny_spec(10, layers=EVERY_KIND_OF_NORM, dataset="images", training=small))
    for preset in SMALL_PRESETS:
        service.train(tiny_spec(10, dataset="images", training=small, network={"preset": preset}))
    service.train(tiny_spec(10, training={"optimizer": {"lr": 1e30}}), "failed")
    for action, status in (("pause", "paused"), ("cancel", "cancelled")):
        (run_id,) = service.submit(tiny_spec(3000, dataset="table", training=small))
        service.wait_until(run_id, lambda run: run["step"] > 0)
        service.post(f"/runs/{run_id}/{action}")
        service.wait_for(run_id, status)
    service.submit(tiny_spec(resources={"device": "cuda"}, sweep={"training.batch_size": [8, 16]}))


def stored_answers(service):
    paths = ["/datasets", "/experiments", "/users", "/published", "/audit", "/trash"]
    paths += [f"/datasets/{each['name']}/preview" for each in service.get("/datasets")["items"]]
    paths += [f"/runs/{run['id']}{part}" for run in service.get("/runs")["items"] for part in RUN_PARTS]
    paths += ["/predictions/1"]
    return {path: answer.json() for path in paths if (answer := service.api.get(path)).is_success}


def main():
    target = VERSIONS / __version__
    target.mkdir(parents=True)
    record_examples(Path(__file__).parents[2])
    with tempfile.TemporaryDirectory() as scratch:
        with (
            LiveService(Path(scratch), worker_cores=1, prediction_hours=87_600, run_code=1) as service,
            Client(service.url) as client,
        ):
            add_datasets(client, Path(scratch))
            add_other_kinds(service, client, Path(scratch))
            add_sequences(service, client, Path(scratch))
            add_team(service, client, Path(scratch))
            add_runs(service)
        database = service.data_dir / "normlab.sqlite"
        with closing(sqlite3.connect(database, isolation_level=None)) as connection:
            for table in ("runs", "predictions"):  # Not this host's name.
                connection.execute(f"UPDATE {table} SET worker = 'worker' WHERE worker IS NOT NULL")
            connection.execute("DELETE FROM workers")
            connection.execute("UPDATE trash SET deleted_at = deleted_at + 1e9")  # Or it would be emptied.
            connection.execute("VACUUM")
        with zipfile.ZipFile(target / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in [database, *sorted((service.data_dir / "files").rglob("*"))]:
                archive.write(path, path.relative_to(service.data_dir))
            with LiveService(Path(scratch), workers=0) as service:
                archive.writestr("answers.json", json.dumps(stored_answers(service)))


if __name__ == "__main__":
    main()
