"""What the dataset's task allows: the output's width, the metric and the class weights."""

import pytest

from normlab.spec.tasks.classification import class_weights
from tests.spec.planning import faults, plan, plan_text


@pytest.mark.parametrize(
    ("dataset", "given", "metric", "width"),
    [("digits", None, "accuracy", 10), ("prices", None, "rmse", 1), ("prices", " R2", "r2", 1)],
)
def test_the_task_sets_the_default_metric_and_the_outputs_width(dataset, given, metric, width):
    (run,) = plan(dataset=dataset, training={"metric": given}).runs

    assert (run.metric.name, run.network.layers[-1].output_shape) == (metric, (width,))


@pytest.mark.parametrize(
    ("dataset", "training", "place", "message"),
    [
        ("prices", {"metric": "auc"}, "metric", "task is regression; use one of rmse, mae, r2, loss"),
        ("digits", {"metric": "rmse"}, "metric", "task is classification; use one of accuracy"),
        ("digits", {"metric": "roc"}, "metric", "'auc'"),
        ("prices", {"class_weights": "balanced"}, "class_weights", "needs classes"),
        ("prices", {"tune_thresholds": True}, "tune_thresholds", "needs classes"),
        ("digits", {"folds": 5}, "folds", "needs a table"),
        ("prices", {"label_smoothing": 0.1}, "label_smoothing", "needs classes"),
        ("frauds", {"class_weights": "even"}, "class_weights", "must be balanced, or"),
        ("frauds", {"class_weights": [1, 2]}, "class_weights", "must be balanced, or"),
        ("frauds", {"class_weights": {"ok": -1}}, "class_weights", "weights of 0 or more"),
        ("frauds", {"class_weights": {"ok": 0, "fraud": 0}}, "class_weights", "are all 0"),
        ("frauds", {"class_weights": {"frauds": 2}}, "class_weights.frauds", "did you mean 'fraud'?"),
        ("frauds", {"class_weights": {"1": 2}}, "class_weights.1", "its classes are Fraud, OK"),
    ],
)
def test_what_does_not_fit_the_task_is_refused(dataset, training, place, message):
    (fault,) = faults(dataset=dataset, training=training)

    assert fault.place == f"training.{place}"
    assert message in fault.message


def test_a_regression_needs_one_output():
    (fault,) = faults(dataset="prices", network={"layers": [{"type": "linear", "features": 3}]})

    assert "has shape 3, and the data has one target" in fault.message


@pytest.mark.parametrize("sweep", [{"training.metric": ["auc", "f1"]}, {"dataset": ["digits", "prices"]}])
def test_a_sweep_ranks_by_one_metric(sweep):
    (fault,) = faults(sweep=sweep)

    assert "one metric ranks all runs" in fault.message


@pytest.mark.parametrize(
    ("dataset", "metric", "warns"),
    [("frauds", None, False), ("frauds", "accuracy", True), ("frauds", "f1", False), ("prices", None, False)],
)
def test_accuracy_on_imbalanced_classes_gets_a_warning(dataset, metric, warns):
    warnings = plan(dataset=dataset, training={"metric": metric, "steps": 500}).warnings

    assert [each.place for each in warnings] == ["training.metric"] * warns
    assert all("'Fraud' is 3.5% of the rows" in each.message and "96.5%" in each.message for each in warnings)


@pytest.mark.parametrize(
    ("typed", "weights"), [("Balanced", [5, 5 / 9]), ("{FRAUD: 11}", [5.5, 0.5]), ("{}", [1, 1])]
)
def test_the_mean_row_has_weight_one(typed, weights):
    (run,) = plan_text(
        f"dataset: frauds\nnetwork: {{preset: mlp}}\ntraining: {{class_weights: {typed}}}"
    ).runs

    assert class_weights(run.spec.training, ["Fraud", "OK"], [10, 90]) == pytest.approx(weights)
