"""A regression and an imbalanced table, from the upload to every place that shows their scores."""

from pathlib import Path

import pytest

from normlab import Client
from normlab.errors import Conflict
from tests.cli.conftest import normlab  # noqa: F401
from tests.dashboard.conftest import MARKUP
from tests.support.specs import tiny_spec
from tests.support.tables import imbalanced_table, price_table

NETWORK = {"preset": {"type": "mlp", "hidden_channels": [16]}}


@pytest.fixture(scope="module")
def client(service):
    with Client(service.url) as connected:
        yield connected


def trained(client, folder, name, content, label, **spec):
    (folder / "table.csv").write_text(content)
    client.add_dataset(folder / "table.csv", name, label=label)
    return client.wait(client.submit({"dataset": name, "network": NETWORK, **spec}).id)


@pytest.fixture(scope="module")
def prices(client, tmp_path_factory):
    """The first learning rate is far too low."""
    sweep = {"training.optimizer.lr": [1e-5, 0.05]}
    return trained(client, tmp_path_factory.mktemp("prices"), "prices", price_table(), "price", sweep=sweep)


@pytest.fixture(scope="module")
def frauds(client, tmp_path_factory):
    content = imbalanced_table().replace("Fraud", '"' + MARKUP.replace('"', '""') + '"')
    training = {"metric": "auc", "class_weights": "balanced", "epochs": 3}
    return trained(client, tmp_path_factory.mktemp("frauds"), "frauds", content, "verdict", training=training)


def test_the_lowest_error_wins_in_every_answer(client, prices):
    slow, good = prices.runs
    summary = client.summary(prices.id)

    assert good.score == good.results.scores.val["rmse"] < good.results.baseline.val["rmse"] / 3 < slow.score
    assert (prices.best_run_id, prices.best_score, prices.best_val_accuracy) == (good.id, good.score, None)
    assert (summary.metric.name, summary.ranking) == ("rmse", [1, 0])
    assert summary.items[1].test_baseline == good.results.baseline.test["rmse"]
    assert [run.id for run in client.runs(experiment=prices.id, order_by="val_rank")] == [good.id, slow.id]
    assert len(client.evaluation(good.id).true) == client.dataset("prices").splits.test
    with pytest.raises(Conflict, match="is a regression"):
        client.confusion_matrix(good.id)


def test_the_commands_show_the_metric_and_the_baseline(normlab, service, prices, frauds):  # noqa: F811
    (run,), good = frauds.runs, prices.runs[1]

    def output(*arguments):
        return " ".join(normlab(*arguments, "--url", service.url).out.split())

    linear = run.results.other_baselines["linear model"]
    val, test = f"{run.score:.4f} 0.5000 {linear.val['auc']:.4f}", f"{run.test_score:.4f} 0.5000"
    assert f"auc * {val} {test} {linear.test['auc']:.4f}" in output("scores", run.id)
    assert f"those of the class {MARKUP}" in output("scores", run.id)
    assert f"{good.score:,.0f} RMSE" in output("runs", "--experiment", prices.id)
    assert f"{good.score:,.0f} RMSE" in output("experiments", "--search", "prices")
    assert f"is lr=0.05. It reaches {good.score:,.0f} validation RMSE" in output("summary", prices.id)


def test_the_pages_of_a_regression(page, service, prices):
    slow, good = prices.runs

    page.goto(f"{service.url}/experiments/{prices.id}")
    assert f"Validation RMSE {good.score:,.0f}" in " ".join(page.inner_text("#verdict").split())
    page.goto(f"{service.url}/compare?run={slow.id}&run={good.id}")
    assert page.inner_text(".best") == f"{good.score:,.0f}"
    page.goto(f"{service.url}/runs/{good.id}")
    assert f"baseline {good.results.baseline.test['rmse']:,.0f}" in page.inner_text("#answer")
    linear = good.results.other_baselines["linear model"].test["rmse"]
    assert f"linear model {linear:,.0f}" in page.inner_text("#answer")
    assert page.locator("#importances tbody th").all_inner_texts() == ["area", "district"]
    page.wait_for_selector("#test-charts .dots use")
    assert page.locator("#test-charts .dots use").count() == 90
    assert page.locator("#worst tbody tr").count() == 12
    assert "ccuracy" not in page.inner_text("#curves") + page.inner_text("#quality")


def test_the_page_of_an_imbalanced_table(page, client, service, frauds):
    (run,) = frauds.runs
    rare = client.evaluation(run.id).classes[0]

    page.goto(f"{service.url}/runs/{run.id}")

    assert page.inner_text(".deciding").split()[:3] == ["AUC", f"{run.score:.4f}", "0.5000"]
    cells = page.locator("#classes tbody tr").first.locator("th, td").all_inner_texts()
    assert cells[:4] == [MARKUP, str(rare.samples), f"{rare.precision:.1%}", f"{rare.recall:.1%}"]
    threshold = client.evaluation(run.id).thresholds[MARKUP]
    assert f"{MARKUP} is predicted above a probability of {threshold:.3g}" in page.inner_text("#classes")
    assert "torch.tensor(thresholds)" in page.inner_text("#checkpoints")
    assert MARKUP in page.inner_text("#worst")
    page.wait_for_function("() => document.querySelectorAll('#test-charts .line').length === 4")


def test_a_sick_run_offers_its_better_checkpoint_first(page, normlab, client, service):  # noqa: F811
    stale = tiny_spec(60, network={"preset": "mlp", "norm": {"momentum": 1e-5}})
    run = service.train(stale)
    scores = {each.ref: each.scores.val_accuracy for each in client.checkpoints(run["id"])}
    (offered,) = [each.ref for each in client.checkpoints(run["id"]) if each.recommended]

    assert run["health"] != "healthy"
    assert scores[offered] > scores["best"]
    page.goto(f"{service.url}/runs/{run['id']}")
    assert page.inner_text("#download") == f"Download {offered} model ({scores[offered]:.1%})"
    assert f"/{offered}/" in page.get_attribute("#download", "href")
    page.goto(f"{service.url}/experiments/{run['experiment_id']}")
    assert f"/{offered}/" in page.get_attribute("#best-run .primary", "href")
    normlab("download", run["id"], "model.pt2", "--url", service.url)
    model = service.download(run["id"], "model.pt2", offered)
    assert Path(f"run-{run['id']}-{offered}/model.pt2").read_bytes() == model
    assert service.download(run["id"], "model.pt2", "recommended") == model
    (follower,) = client.submit(
        {"dataset": "digits", "network": {"start_from": {"run": run["id"]}}, "training": {"steps": 2}}
    ).runs
    assert follower.started_from.ref == follower.spec["network"]["start_from"]["ref"] == offered
