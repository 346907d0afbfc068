"""An experiment's answer, as someone who wrote no spec reads it."""

import csv
import io
import random
import threading
from contextlib import closing

import pytest
from playwright.sync_api import expect

from normlab import Client
from normlab.service import tuning
from normlab.service.context import Service
from normlab.settings import Settings
from normlab_workers.supervisor.run_journal import RunJournal
from tests.dashboard.browser import confirm, watched_page
from tests.support.live import LiveService
from tests.support.specs import tiny_spec
from tests.support.stores import claim
from tests.tuning.test_advancing import LR, RATES, peaked_at


def compared(service, folder, name, signal):
    """A short `compare` on 200 rows."""
    draw = random.Random(0).gauss
    rows = [f"{draw(signal * kind, 1):.3f},{draw(0, 1):.3f},{'ab'[kind]}" for kind in [0, 1] * 100]
    (folder / "table.csv").write_text("\n".join(["length,noise,kind", *rows]))
    patch = {
        "training.steps": 20,
        "training.warmup_steps": 0,
        "trials": 1 if signal == 0 else 3,
        "seeds": [0, 1, 2],
        "sweep": {"network.norm": ["layer_norm", "none"]},
    }
    with Client(service.url) as client:
        client.add_dataset(folder / "table.csv", name, label="kind")
        experiment = client.wait(client.compare(name, patch=patch).id)
        return experiment.id, client.summary(experiment.id)


def test_the_answer_says_what_to_use_and_what_that_rests_on(page, service, tmp_path):
    experiment_id, summary = compared(service, tmp_path, "two clouds", signal=8)
    item = summary.items[summary.comparisons[0].recommended]
    run = service.get(f"/runs/{item.best_run_id}")

    page.goto(f"/experiments/{experiment_id}")

    expect(page.locator("#verdict h2")).to_have_text("Use no normalization")
    expect(page.locator("#verdict")).to_contain_text("102 validation samples cannot tell them apart")
    expect(page.locator("#verdict .figures dd")).to_contain_text(
        [
            f"{run['score']:.1%} this model on 34 samples",
            f"{run['test_score']:.1%} this model on 30 samples",
        ]
    )
    assert f"/runs/{run['id']}/" in page.get_by_role("link", name="Download model").get_attribute("href")
    expect(page.get_by_role("columnheader", name="Points behind")).to_be_visible()
    expect(page.locator(".comparison header")).to_contain_text("cross-validated in 5 folds")
    expect(page.locator("#cautions, #ranking")).to_have_count(0)


def test_on_noise_no_model_is_offered(page, service, tmp_path):
    experiment_id, _ = compared(service, tmp_path, "only noise", signal=0)

    page.goto(f"/experiments/{experiment_id}")

    expect(page.locator("#verdict h2")).to_have_text("Nothing to recommend")
    expect(page.get_by_role("link", name="Download")).to_have_count(0)
    expect(page.get_by_text("widen it")).to_have_count(0)


def test_the_reader_changes_what_is_compared(page, sweep):
    page.goto(f"/experiments/{sweep['id']}")
    expect(page.locator(".comparison")).to_have_count(2)

    page.get_by_text("Change what is compared").click()
    page.get_by_role("navigation", name="training.batch_size").get_by_text("Compare its values").click()

    expect(page.locator(".comparison tbody tr")).to_have_count(4)
    expect(page.locator(".comparison")).to_have_count(1)
    assert "compare=training.batch_size" in page.get_by_role("link", name="CSV").get_attribute("href")


@pytest.fixture
def without_workers(browser, settings, tmp_path):
    with (
        LiveService(tmp_path, workers=0, data_dir=settings.data_dir) as live,
        watched_page(browser, live.url) as page,
    ):
        yield live, page


def test_a_tuned_sweep_runs_between_its_trials_and_says_how_far_it_came(without_workers):
    live, page = without_workers
    live.submit(tiny_spec(sweep={"network.norm": ["batch_norm", "none"]}, tune=RATES, trials=10))
    store = Service.open(Settings(data_dir=live.data_dir))
    with closing(store.database):
        tuning.advance(store)
        for _ in range(4):
            lease = claim(store)
            RunJournal(store, lease, threading.Event()).end_trial(peaked_at(0.03)(lease.job.tuned))

    page.goto("/experiments/1")
    expect(page.locator(".heading .mark")).to_have_text("Running")
    confirm(page, "Cancel runs")

    expect(page.locator("#verdict h2")).to_have_text("Cancelled")
    expect(page.locator(".heading")).to_contain_text("4 of 20 trials finished")
    expect(page.locator("#verdict")).to_contain_text("after 4 trials of tuning")
    table = page.request.get(page.get_by_role("link", name="CSV").get_attribute("href")).text()
    assert [
        (row["trials_finished"], row["trials_cancelled"], row[LR])
        for row in csv.DictReader(io.StringIO(table))
    ] == [("3", "0", ""), ("1", "2", "")]
