"""How soon the dashboard's pages are usable in Chromium when the service is full.

The peer is the same page of a nearly empty service.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import Browser, Page
from rich.console import Console
from rich.table import Table

from benchmarks.filling import POINTS_OF_SWEEP, fill
from tests.dashboard.browser import chromium
from tests.support.live import LiveService

PAGES = ["/", "/runs?order_by=val_rank", "/experiments/1", "/runs/1", "/compare?run=1&run=2&run=3"]

# Milliseconds from the start of the navigation: until the controls act, and until every chart has its points.
WAIT_UNTIL_DRAWN = """async () => {
  const isDrawn = (chart) => chart.frame && chart.drawing.values.x.some((values) => values.length);
  while (![...document.querySelectorAll("[figure]")].every(isDrawn)) await new Promise(requestAnimationFrame);
  return [performance.getEntriesByType("navigation")[0].domContentLoadedEventEnd, performance.now()];
}"""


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
