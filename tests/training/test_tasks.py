"""Regression, the deciding metric and class weights, through whole runs."""

import json

import numpy as np
import pytest
import torch
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import f1_score

from normlab.datasets.format import open_dataset
from normlab.scores.metrics import METRICS
from normlab_workers import protocol
from normlab_workers.runtime.channel import Channel
from normlab_workers.training import load_checkpoint
from normlab_workers.training.optimizers import Optimizer
from normlab_workers.training.ranks.group import Ranks
from normlab_workers.training.setup import Setup
from normlab_workers.training.trainer import Trainer
from tests.datasets.prepared import from_arrays, from_content
from tests.support.tables import imbalanced_table
from tests.training.runs import assert_same_run, make_command, run_here, statistics_at, stop_when
from tests.training.test_scoring import expected_scores

CPU = torch.device("cpu")
NETWORK = {"network": {"preset": {"type": "mlp", "hidden_channels": [16]}}}


def commands_for(folder, scratch):
    return lambda resume=None, **training: make_command(
        folder, scratch, {**NETWORK, "training": training}, resume
    )


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    """The target is far from 0 and from 1."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("prices")
    x = random.uniform(30, 200, (600, 2))
    from_arrays(folder, {"task": "regression"}, x=x, y=x @ [2500, 400] + random.normal(0, 10_000, 600))
    return commands_for(folder, tmp_path_factory.mktemp("work"))


@pytest.fixture(scope="module")
def frauds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frauds")
    from_content(folder, imbalanced_table(), label="verdict")
    return commands_for(folder, tmp_path_factory.mktemp("work"))


def test_a_regression_predicts_and_is_scored_in_the_datas_units(prices):
    command = prices(epochs=12)
    run, data = run_here(command), open_dataset(command.dataset_folder)
    results, evaluation, folder = run.outcome.results, run.outcome.evaluation, run.checkpoint("best").folder
    x = torch.tensor(data.test.x)
    exported = torch.export.load(folder / "model.pt2").module()(x).detach()
    errors = exported.numpy()[:, 0] - data.test.y

    assert exported.shape == (len(x), 1)
    torch.testing.assert_close(load_checkpoint(folder / "model.safetensors").eval()(x), exported)
    assert json.loads((folder / "model.json").read_text())["task"] == "regression"
    assert results.scores.test["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert results.scores.test["r2"] > 0.9
    assert results.scores.val["rmse"] == min(run.values("val/rmse"))
    assert (results.val_accuracy, results.test_accuracy, run.outcome.confusion_matrix) == (None, None, None)
    mean = DummyRegressor().fit(data.train.x, data.train.y).predict(data.test.x)
    assert results.baseline.test["mae"] == pytest.approx(np.abs(mean - data.test.y).mean(), rel=1e-5)
    assert run.values("train/rmse") == pytest.approx(
        np.sqrt(run.values("train/loss")) * data.manifest.target.std, rel=1e-5
    )
    assert evaluation.true == pytest.approx(data.test.y)
    assert [mistake.index for mistake in evaluation.worst] == np.argsort(-np.abs(errors))[:12].tolist()
    assert list(evaluation.worst[0].cells.values()) == pytest.approx(data.test.x[evaluation.worst[0].index])


def test_a_regression_resumes_to_the_same_bits_between_two_points_of_its_curve(prices):
    whole = run_here(prices(steps=601, batch_size=8))

    def stop_at_once(event, channel):
        if isinstance(event, protocol.StatisticsRecorded) and event.step % 4 == 1:
            channel.stop = protocol.Stop(resumable=True)

    stopped = run_here(prices(steps=601, batch_size=8), stop_at_once)
    state = stopped.of(protocol.StateSaved)[-1]
    assert state.step not in whole.steps("train/rmse")
    rest = run_here(prices(resume=state.folder, steps=601, batch_size=8))
    assert_same_run(stopped.resumed(state, rest), whole)


@pytest.mark.parametrize(("data", "name"), [("prices", "mae"), ("frauds", "auc")])
def test_the_metric_picks_the_best_and_stops_early_in_its_own_direction(request, data, name):
    command = request.getfixturevalue(data)
    options = {"metric": name, "early_stopping": {"patience": 3}, "schedule": "constant", "batch_size": 16}
    run = run_here(command(epochs=50, **options), publish=False)
    best = max if name == "auc" else min
    step, score = best(run.points(f"val/{name}"), key=lambda point: point[1])

    assert run.outcome.results.scores.val[name] == score
    assert run.steps(f"val/{name}")[-4] == step
    assert METRICS[name].gain(run.outcome.results.baseline.val[name], score) > 0


def test_an_improvement_must_exceed_min_delta_in_the_metrics_units(prices):
    run = run_here(prices(epochs=20, early_stopping={"patience": 2, "min_delta": 1e6}), publish=False)
    first, *_, last = scores = run.values("val/rmse")
    assert len(scores) == 3
    assert last < first


def test_an_imbalanced_tables_scores_baseline_and_mistakes_are_those_of_its_best_weights(frauds):
    command = frauds(epochs=4)
    run, data = run_here(command), open_dataset(command.dataset_folder)
    results, evaluation = run.outcome.results, run.outcome.evaluation
    folder = run.checkpoint("best").folder
    logits = load_checkpoint(folder / "model.safetensors").eval()(torch.tensor(data.test.x)).detach()
    thresholds = json.loads((folder / "model.json").read_text())["thresholds"]
    prior = DummyClassifier().fit(data.train.x, data.train.y).predict_log_proba(data.test.x)

    assert (data.manifest.classes, evaluation.positive_class) == (["Fraud", "OK"], "Fraud")
    assert results.scores.test == pytest.approx(
        expected_scores(logits.numpy(), data.test.y, 0, thresholds), rel=1e-5
    )
    always_fraud = {"f1": f1_score(data.test.y, 0 * data.test.y, pos_label=0)}
    assert results.baseline.test == pytest.approx(expected_scores(prior, data.test.y, 0) | always_fraud)
    assert (results.test_accuracy, results.val_auc) == (
        results.scores.test["accuracy"],
        results.scores.val["auc"],
    )
    assert results.val_average_precision == max(run.values("val/average_precision"))
    assert list(evaluation.thresholds.values()) == thresholds == run.checkpoint("best").scores.thresholds
    assert thresholds[0] < 0.4
    assert evaluation.classes[0].f1 == pytest.approx(results.test_f1)
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(data.test.y), reduction="none")
    assert [each.index for each in evaluation.worst[:3]] == losses.argsort(descending=True)[:3].tolist()
    assert all(each.true != each.predicted for each in evaluation.worst)


def test_each_checkpoint_has_its_own_thresholds_and_a_pause_changes_none(frauds):
    options = {"epochs": 4, "metric": "f1"}
    whole = run_here(frauds(**options))
    last, recalibrated = (whole.checkpoint(ref).scores for ref in ("last", "recalibrated"))
    assert last.thresholds != recalibrated.thresholds
    assert whole.outcome.measurements.scores["running"].value == pytest.approx(last.val_f1)

    paused = run_here(frauds(**options), stop_when(statistics_at(50)))
    assert paused.checkpoint("last").scores.thresholds
    state = paused.of(protocol.StateSaved)[-1]
    assert_same_run(paused.resumed(state, run_here(frauds(resume=state.folder, **options))), whole)


def test_thresholds_and_class_weights_each_catch_more_of_the_rare_class(frauds):
    def recall(**training):
        run = run_here(frauds(epochs=3, metric="auc", **training), publish=False)
        return run.outcome.evaluation.classes[0].recall

    neither = recall(tune_thresholds=False)
    assert recall(class_weights="balanced", tune_thresholds=False) > neither + 0.3
    assert recall() > neither + 0.1


@pytest.mark.parametrize("weights", ["balanced", {"FRAUD": 7}])
def test_over_the_whole_train_split_the_weighted_loss_is_pytorchs(frauds, weights):
    command = frauds(class_weights=weights)
    data = open_dataset(command.dataset_folder)
    labels = torch.tensor(data.train.y)
    logits = torch.randn(len(labels), 2, generator=torch.Generator().manual_seed(0))
    weight = 1 / labels.bincount() if weights == "balanced" else torch.tensor([7.0, 1])
    task = Setup(command, CPU).task

    halves = [task.training_loss(*half) for half in zip(logits.chunk(2), labels.chunk(2), strict=True)]

    torch.testing.assert_close(sum(halves) / 2, torch.nn.functional.cross_entropy(logits, labels, weight))


def test_a_metric_that_the_validation_split_leaves_undefined_fails_before_training(tmp_path):
    x, y = np.arange(80.0).reshape(40, 2), np.arange(40) % 2
    (tmp_path / "data").mkdir()
    splits = {"x_train": x, "y_train": y, "x_val": x[::2] + 0.5, "y_val": y[::2], "x_test": -x, "y_test": y}
    from_arrays(tmp_path / "data", **splits)
    patch = {**NETWORK, "training": {"metric": "auc", "batch_size": 8}}

    run = run_here(make_command(tmp_path / "data", tmp_path, patch))

    assert "training.metric is auc, which the validation split leaves undefined" in run.outcome.message
    assert not run.points("train/loss")


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_frozen_and_unused_parameters_stay_as_they_are(prices, optimizer):
    command = prices(optimizer={"type": optimizer, "weight_decay": 0.1})
    model = Trainer(command, Channel(print), Ranks()).model
    setup = Setup(command, CPU)
    frozen, *others = model.parameters()
    frozen.requires_grad_(False)
    model.unused = torch.nn.Parameter(torch.ones(2))
    before = [parameter.clone() for parameter in (frozen, model.unused, others[-1])]
    stepper = Optimizer.of(model, setup.plan, command.spec.training.optimizer)

    model(setup.batches.at(1, Ranks()).inputs).sum().backward()
    stepper.step(lr=0.1)

    after = (frozen, model.unused, others[-1])
    assert list(map(torch.equal, before, after)) == [True, True, False]
