"""The best 100 runs, and a long series thinned for a chart: beside MLflow, and at ten times the size."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import httpx

from benchmarks.filling import fill
from benchmarks.service import mlflow, servers
from benchmarks.timing import interleaved_medians

RUNS, POINTS = 2000, 100_000


def measure(scratch: Path, program: Path, trials: int) -> Iterator[str]:
    fill(scratch / "usual", RUNS, POINTS)
    fill(scratch / "tenfold", 10 * RUNS, 10 * POINTS)
    with (
        servers.normlab(scratch / "usual") as usual,
        servers.normlab(scratch / "tenfold") as tenfold,
        mlflow.server(program, scratch) as peer,
    ):
        long_run = mlflow.fill(peer.http, RUNS, POINTS)
        assert len(mlflow.best_runs(peer.http).json()["runs"]) == 100
        assert len(_best_runs(usual.http).json()["items"]) == 100
        assert 900 < len(mlflow.thinned_series(peer.http, long_run).json()["metrics"]) < 1100
        assert 900 < len(_thinned_series(usual.http).json()["series"]["train/loss"]["steps"]) < 1100

        yield "| | normlab | MLflow | As fast | normlab, ten times the data |\n" + "| --- " * 5 + "|"
        for title, ours, theirs in (
            (f"The best 100 of {RUNS:,} runs", _best_runs, mlflow.best_runs),
            (f"{POINTS:,} points, thinned", _thinned_series, partial(mlflow.thinned_series, run_id=long_run)),
        ):
            steps = {
                "usual": partial(ours, usual.http),
                "peer": partial(theirs, peer.http),
                "tenfold": partial(ours, tenfold.http),
            }
            ms = {name: 1000 * each for name, each in interleaved_medians(steps, 4 * trials, 0.1).items()}
            yield (
                f"| {title} | {ms['usual']:.1f} ms | {ms['peer']:.0f} ms | {ms['peer'] / ms['usual']:.1f}× "
                f"| {ms['tenfold']:.1f} ms ({ms['tenfold'] / ms['usual']:.1f}×) |"
            )


def _best_runs(http: httpx.Client) -> httpx.Response:
    return http.get("/api/v1/runs?order_by=-val_accuracy&limit=100").raise_for_status()


def _thinned_series(http: httpx.Client) -> httpx.Response:
    return http.get("/api/v1/runs/1/metrics?name=train/loss&max_points=1000").raise_for_status()
