"""MLflow's tracking server in its leanest form: SQLite, one worker, no job runner and no telemetry."""

import os
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks.service.servers import Server
from tests.support.programs import free_port

_LEAN = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}
_LARGEST_BATCH = 1000
_SCORES = ("val_accuracy", "val_loss", "test_accuracy", "samples_per_second")
_PARAMETERS = ("dataset", "network", "norm", "steps", "batch_size", "optimizer", "lr", "schedule", "seed")


def server(program: Path, folder: Path) -> Server:
    port = free_port()
    stores = ["--backend-store-uri", f"sqlite:///{folder}/mlflow.sqlite", "--artifacts-destination", folder]
    command = [program, "server", "--host", "127.0.0.1", "--port", port, "--workers", 1, *stores]
    return Server(command, port, "/health", environment())


def environment() -> dict[str, str]:
    return os.environ | _LEAN


def help_command(program: Path) -> list[str]:
    return ["env", *(f"{name}={value}" for name, value in _LEAN.items()), str(program), "--help"]


def fill(http: httpx.Client, runs: int, points: int) -> str:
    """Returns the id of the run that has the long series."""
    random = np.random.default_rng(0)
    for _ in range(runs):
        run_id: str = _post(http, "runs/create", experiment_id="0")["run"]["info"]["run_id"]
        scores = [_point(name, 0, random.random()) for name in _SCORES]
        parameters = [{"key": name, "value": "0"} for name in _PARAMETERS]
        _post(http, "runs/log-batch", run_id=run_id, metrics=scores, params=parameters)
    for start in range(0, points, _LARGEST_BATCH):
        losses = [_point("loss", step, random.random()) for step in range(start, start + _LARGEST_BATCH)]
        _post(http, "runs/log-batch", run_id=run_id, metrics=losses)
    return run_id


def best_runs(http: httpx.Client) -> httpx.Response:
    query = {"experiment_ids": ["0"], "order_by": ["metrics.val_accuracy DESC"], "max_results": 100}
    return http.post("/api/2.0/mlflow/runs/search", json=query).raise_for_status()


def thinned_series(http: httpx.Client, run_id: str) -> httpx.Response:
    """The route that its own charts use."""
    query = {"run_ids": run_id, "metric_key": "loss", "max_results": "1000"}
    return http.get("/ajax-api/2.0/mlflow/metrics/get-history-bulk-interval", params=query).raise_for_status()


def _point(name: str, step: int, value: float) -> dict[str, object]:
    return {"key": name, "step": step, "value": value, "timestamp": step}


def _post(http: httpx.Client, route: str, **body: object) -> Any:
    return http.post(f"/api/2.0/mlflow/{route}", json=body).raise_for_status().json()
