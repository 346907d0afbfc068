"""The linear baseline and the columns' importances, against scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score, root_mean_squared_error

from normlab.datasets.format import open_dataset
from normlab_workers.models.table_input import TableInput
from normlab_workers.training.linear_baseline import PENALTIES
from tests.datasets.prepared import from_content
from tests.training.runs import make_command, run_here

LINEAR = {"network.layers": ["linear"], "training.steps": 150}


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    """The label is 3 big + small, and some noise."""
    folder, random = tmp_path_factory.mktemp("sums"), np.random.default_rng(0)
    rows = [f"{a},{b},{c},{3 * c + a + noise / 2}" for a, b, c, noise in random.normal(size=(2000, 4))]
    from_content(folder, "\n".join(["small,idle,big,y", *rows]), label="y")
    return folder, run_here(make_command(folder, folder, LINEAR), publish=False).outcome


def splits(folder):
    data = open_dataset(folder)
    features = TableInput(data.manifest)
    return [
        (features(torch.tensor(each.x)).double().numpy(), each.y)
        for each in (data.train, data.val, data.test)
    ]


def test_the_linear_model_of_a_quantity_is_ridge_regression(sums):
    train, val, test = splits(sums[0])
    fits = (Ridge(penalty).fit(*train) for penalty in PENALTIES)
    ridge = min(fits, key=lambda each: mean_squared_error(val[1], each.predict(val[0])))
    expected = root_mean_squared_error(test[1], ridge.predict(test[0]))
    assert sums[1].results.other_baselines["linear model"].test["rmse"] == pytest.approx(expected, rel=1e-3)


def test_the_linear_model_of_classes_is_logistic_regression(table, tmp_path):
    train, val, test = splits(table)
    fits = (LogisticRegression(C=1 / penalty).fit(*train) for penalty in PENALTIES)
    logistic = min(fits, key=lambda each: log_loss(val[1], each.predict_proba(val[0])))
    probabilities = logistic.predict_proba(test[0])[:, 1]
    results = run_here(make_command(table, tmp_path, LINEAR), publish=False).outcome.results
    scores = results.other_baselines["linear model"].test
    assert scores["auc"] == pytest.approx(roc_auc_score(test[1], probabilities), abs=2e-3)
    assert scores["loss"] == pytest.approx(log_loss(test[1], probabilities), rel=1e-2)


def test_shuffling_a_column_costs_what_its_share_of_the_label_says(sums):
    importances = sums[1].evaluation.importances
    assert [each.column for each in importances] == ["big", "small", "idle"]
    for each, weight in zip(importances, (3, 1, 0), strict=True):
        expected = np.hypot(0.5, weight * 2**0.5) - 0.5
        assert abs(each.loss - expected) < 3 * each.error + 0.005
        assert each.error < 0.1 * expected + 0.005
