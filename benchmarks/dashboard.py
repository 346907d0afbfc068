"""How soon the dashboard's pages are usable in Chromium when the service is full.

The peer is the same page of a nearly empty service. Scores and curves are random numbers written straight
into the store: nothing is trained.
"""

import argparse
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, Page
from rich.console import Console
from rich.table import Table
from sqlalchemy import select

from normlab import experiments
from normlab.records import Results, Series
from normlab.serve import migrate
from normlab.service import Service
from normlab.settings import Settings
from normlab.store import metrics
from normlab.store.tables import Run
from tests.dashboard.browser import chromium
from tests.support.live import LiveService

SWEEP = {
    "network.norm": ["batch_norm", "group_norm", "layer_norm", "online_batch_norm", "none"],
    "training.batch_size": [2, 8, 32, 128],
}
POINTS_OF_SWEEP = 20
VALIDATIONS = 50
PAGES = ["/", "/runs?order_by=-val_accuracy", "/experiments/1", "/runs/1", "/compare?run=1&run=2&run=3"]

# Milliseconds from the start of the navigation: until the controls act, and until every chart has its points.
WAIT_UNTIL_DRAWN = """async () => {
  const isDrawn = (chart) => chart.firstChild?.data?.some((trace) => trace.x.length);
  while (![...document.querySelectorAll("[figure]")].every(isDrawn)) await new Promise(requestAnimationFrame);
  return [performance.getEntriesByType("navigation")[0].domContentLoadedEventEnd, performance.now()];
}"""


def fill(data_dir: Path, runs: int, points: int) -> None:
    """Half of the runs in one sweep and the rest in sweeps of 20. Run 1 has `points` training steps."""
    settings = Settings(data_dir=data_dir)
    migrate(settings)
    service, random = Service.open(settings), np.random.default_rng(0)
    spec = {"dataset": "digits", "network": {"preset": "mlp"}, "training": {"steps": points}, "sweep": SWEEP}
    half = max(runs // 2 // POINTS_OF_SWEEP, 1)
    for seeds in [half, *[1] * half]:
        experiments.submit(service, spec | {"seeds": list(range(seeds))})

    def series(count: int) -> Series:
        steps = np.linspace(1, points, count, dtype=int)
        return Series(steps=steps.tolist(), values=random.random(count).tolist())

    with closing(service.database), service.database.writing() as session:
        for run in session.scalars(select(Run)).all():
            score = random.random()
            run.status, run.step = "succeeded", points
            run.started_at = run.finished_at = run.created_at
            run.val_accuracy = run.test_accuracy = score
            run.results = Results(
                best_step=points, val_accuracy=score, val_loss=1, test_accuracy=score, samples_per_second=1
            )
            for name in ("val/accuracy", "val/loss", "train/accuracy", "lr"):
                metrics.append(session, run.id, name, series(VALIDATIONS))
        metrics.append(session, 1, "train/loss", series(points))


def load(page: Page, address: str) -> tuple[float, float]:
    answer = page.goto(address)
    assert answer is not None
    assert answer.ok, address
    usable, drawn = page.evaluate(WAIT_UNTIL_DRAWN)
    return usable, drawn


def measure(browser: Browser, address: str, repeats: int) -> list[float]:
    """Medians: usable and drawn with an empty browser cache, then drawn with a warm one."""
    times = []
    for _ in range(repeats):
        with browser.new_context() as context:
            page = context.new_page()
            usable, drawn = load(page, address)
            page.goto("about:blank")
            times.append((usable, drawn, load(page, address)[1]))
    return [statistics.median(column) for column in zip(*times, strict=True)]


def measure_service(browser: Browser, runs: int, points: int, repeats: int) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder, "data"), runs, points)
        with LiveService(Path(folder), workers=0) as service:
            return [measure(browser, service.url + address, repeats) for address in PAGES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--points", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    with chromium() as browser:
        small = measure_service(browser, 2 * POINTS_OF_SWEEP, 100, options.repeats)
        full = measure_service(browser, options.runs, options.points, options.repeats)

    title = f"{options.runs:,} runs, {options.points:,} points (and the ratio to 40 runs, 100 points)"
    table = Table("Page", "Usable", "Charts drawn", "Drawn, cache warm", title=title)
    for address, times, peers in zip(PAGES, full, small, strict=True):
        table.add_row(
            address, *(f"{ms:,.0f} ms ({ms / peer:.1f}×)" for ms, peer in zip(times, peers, strict=True))
        )
    Console().print(table)


if __name__ == "__main__":
    main()
