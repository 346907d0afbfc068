"""Submits the specs in examples/papers to a real service, and prints what docs/papers.md reports.

    python -m benchmarks.papers [STUDY ...] [--plots docs/images]

The plots are screenshots of the dashboard's own charts.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.fashion_mnist import DEBIAN_FOLDER, upload, upload_small
from normlab import Client
from normlab.comparison import SummaryItem
from normlab.limits import Limits
from normlab.schema.answers import Experiment
from normlab.spec import label_point, read_document
from tests.dashboard.browser import chart, chromium, watched_page
from tests.support.live import LiveService

SPECS = Path(__file__).parent.parent / "examples" / "papers"


def test_error(point: SummaryItem) -> str:
    score = point.test_accuracy
    cell = f"{100 * (1 - score.mean):.1f} ± {100 * score.std:.1f}" if score.std is not None else "–"
    return cell + f" ({point.failed} failed)" * bool(point.failed)


def errors(client: Client, experiment: Experiment) -> Iterator[str]:
    rows = defaultdict(list)
    for point in client.summary(experiment.id).items:
        rows[point.labels["network.norm"]].append(test_error(point))
    ((path, values),) = (each for each in experiment.spec["sweep"].items() if each[0] != "network.norm")
    yield "| Test error, % | " + " | ".join(label_point({path: value}) for value in values) + " |"
    yield "| --- " * (1 + len(values)) + "|"
    yield from (f"| `{norm}` | {' | '.join(cells)} |" for norm, cells in rows.items())


def comparisons(client: Client, experiment: Experiment) -> Iterator[str]:
    summary = client.summary(experiment.id)
    yield "| Batch | Norm | Learning rate | Test error, % | Behind on `val`, points | Standing |"
    yield "| --- " * 6 + "|"
    for comparison in summary.comparisons:
        for each in comparison.contenders:
            cells = [
                comparison.condition["training.batch_size"],
                f"`{each.label}`",
                each.chosen["training.optimizer.lr"],
                test_error(summary.items[each.item]),
                each.show_behind(summary.metric) or "–",
                each.standing,
            ]
            yield f"| {' | '.join(map(str, cells))} |"
    yield from map(str, summary.warnings)


def steps_to_accuracy(client: Client, experiment: Experiment) -> Iterator[str]:
    marks = (0.8, 0.85, 0.87)
    yield "| Norm | " + " | ".join(f"Steps to {mark:.0%}" for mark in marks) + " | Test accuracy, % |"
    yield "| --- " * (2 + len(marks)) + "|"
    for point in client.summary(experiment.id).items:
        curves = [client.metrics(run_id, "val/accuracy")["val/accuracy"] for run_id in point.run_ids]
        steps, mean = np.array(curves[0].steps), np.mean([curve.values for curve in curves], axis=0)
        cells = [f"{steps[mean >= mark][0]:,}" if mean.max() >= mark else "never" for mark in marks]
        score = f"{100 * point.test_accuracy.mean:.1f} ± {100 * point.test_accuracy.std:.1f}"
        yield f"| `{point.labels['network.norm']}` | {' | '.join(cells)} | {score} |"


def best_checkpoint(_: Client, experiment: Experiment) -> Iterator[str]:
    (run,) = experiment.runs
    assert run.results is not None, run.error
    yield (
        f"Step {run.results.best_step:,} of {run.total_steps:,}, on {run.threads} threads: "
        f"{run.results.val_accuracy:.2%} on val, and {run.results.test_accuracy:.2%} on test."
    )


STUDIES = {
    "wu-he": (errors, None),
    "wu-he-tuned": (comparisons, None),
    "wu-he-shallow": (errors, None),
    "l2-bias": (errors, None),
    "ioffe-szegedy": (steps_to_accuracy, "Validation accuracy"),
    "fashion-mnist": (best_checkpoint, None),
}
ON_LESS_DATA = ("wu-he-tuned", "l2-bias")


def save_chart(url: str, experiment: Experiment, title: str, target: Path) -> None:
    with chromium() as browser, watched_page(browser, url) as page:
        page.goto(f"/experiments/{experiment.id}")
        section = page.locator("section").filter(has=page.get_by_role("img", name=title, exact=True)).last
        section.scroll_into_view_if_needed()
        chart(page, title).wait_for()
        section.screenshot(path=target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help="the specs' names; all by default")
    parser.add_argument("--plots", type=Path, help="a folder for them")
    parser.add_argument(
        "--full", action="store_true", help="use all of the data throughout, which takes hours"
    )
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    options = parser.parse_args()
    if unknown := set(options.studies) - set(STUDIES):
        parser.error(f"there is no study {unknown.pop()}")
    with (
        tempfile.TemporaryDirectory() as scratch,
        LiveService(Path(scratch)) as service,
        Client(service.url) as client,
    ):
        upload(client, options.data)
        upload_small(client, options.data)
        for name in options.studies:
            report, chart_title = STUDIES[name]
            spec = read_document((SPECS / f"{name}.yaml").read_bytes(), Limits())
            if name in ON_LESS_DATA and not options.full:
                spec["dataset"] = "fashion-mnist-small"
            experiment = client.wait(client.submit(spec).id)
            took = max(run.finished_at for run in experiment.runs) - experiment.created_at
            print(f"{experiment.name}: {took.total_seconds() / 60:.1f} minutes\n")
            print(*report(client, experiment), "", sep="\n", flush=True)
            if options.plots and chart_title:
                save_chart(service.url, experiment, chart_title, options.plots / f"{name}.png")


if __name__ == "__main__":
    main()
