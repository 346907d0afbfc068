"""Every score against scikit-learn's."""

import math

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics as sklearn

from normlab.datasets.format import open_dataset
from normlab.scores.formulas import ClassPredictions, class_scores, regression_scores, tuned_thresholds
from normlab.scores.metrics import ACCURACY, AUC, R2, RANKING_METRICS, RMSE, positive_class
from normlab.spec import Training, tasks


def random_case(seed, classes, rows=300):
    """Imbalanced, and with many tied outputs."""
    random = np.random.default_rng(seed)
    labels = np.append(np.arange(classes), random.choice(classes, rows, p=random.dirichlet([1] * classes)))
    logits = (random.normal(size=(len(labels), classes)) + np.eye(classes)[labels]).astype(np.float32)
    return logits[random.integers(len(labels) // (1 + 4 * (seed % 2)), size=len(labels))], labels


def expected_scores(logits, labels, positive, thresholds=1):
    probabilities = softmax(logits.astype(np.float64), axis=1)
    predicted = (probabilities / thresholds).argmax(1)
    if positive is None:
        truth, confidence = np.eye(logits.shape[1])[labels], probabilities
        f1 = sklearn.f1_score(labels, predicted, average="macro")
    else:
        truth, confidence = labels == positive, probabilities[:, positive]
        f1 = sklearn.f1_score(labels, predicted, pos_label=positive)
    return {
        "loss": sklearn.log_loss(labels, probabilities),
        "accuracy": sklearn.accuracy_score(labels, predicted),
        "balanced_accuracy": sklearn.balanced_accuracy_score(labels, predicted),
        "f1": f1,
        "auc": sklearn.roc_auc_score(truth, confidence),
        "average_precision": sklearn.average_precision_score(truth, confidence),
    }


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("classes", "positive"), [(2, 0), (2, 1), (5, None)])
def test_the_scores_of_classes_are_scikit_learns(seed, classes, positive):
    logits, labels = random_case(seed, classes)
    seen = ClassPredictions(logits, labels, positive)

    assert seen.scores() == pytest.approx(expected_scores(logits, labels, positive), rel=1e-9)
    matrix, dense = seen.confusion(list("abcde"[:classes])), sklearn.confusion_matrix(labels, seen.predicted)
    assert matrix.cells == [(true, chosen, dense[true, chosen]) for true, chosen in np.argwhere(dense)]
    expected = sklearn.precision_recall_fscore_support(labels, seen.predicted, zero_division=np.nan)
    each = class_scores(matrix)
    np.testing.assert_allclose(
        np.array([[c.precision, c.recall, c.f1, c.samples] for c in each], float).T, expected
    )


@pytest.mark.parametrize("rows", [50, 5000])
def test_the_curves_lie_on_scikit_learns_and_span_them(rows):
    logits, labels = random_case(0, 2, rows)
    confidence = softmax(logits.astype(np.float64), axis=1)[:, 1]
    (curves,) = ClassPredictions(logits, labels, 1).curves(["no", "yes"], most=6)
    false_positive_rate, recall, _ = sklearn.roc_curve(labels, confidence, drop_intermediate=False)
    roc = list(zip(curves.false_positive_rate, curves.recall, strict=True))

    assert (curves.name, roc[0], roc[-1]) == ("yes", (0, 0), (1, 1))
    assert 20 < len(roc) <= 200
    assert set(roc) <= set(zip(false_positive_rate, recall, strict=True))
    precision, recall, _ = sklearn.precision_recall_curve(labels, confidence)
    drawn = list(zip(curves.precision, curves.recall, strict=True))[1:]
    assert set(drawn) <= set(zip(precision, recall, strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_the_scores_of_a_quantity_are_scikit_learns(seed):
    random = np.random.default_rng(seed)
    targets = random.normal(10.0**seed, 3, 200).astype(np.float32)
    predictions = (targets + random.standard_t(2, 200)).astype(np.float32)
    pair = targets.astype(np.float64), predictions.astype(np.float64)

    assert regression_scores(predictions, targets, target_std=2) == pytest.approx(
        {
            "loss": sklearn.mean_squared_error(*pair) / 4,
            "rmse": sklearn.root_mean_squared_error(*pair),
            "mae": sklearn.mean_absolute_error(*pair),
            "r2": sklearn.r2_score(*pair),
        }
    )


def test_a_score_that_the_targets_leave_undefined_is_left_out():
    one_class = ClassPredictions(np.array([[1.0, 0], [2, 0]]), np.array([0, 0]), 1)

    assert one_class.scores().keys() == {"loss", "accuracy", "balanced_accuracy"}
    assert one_class.curves(["no", "yes"], most=6) == []
    assert regression_scores(np.array([1.0, 2]), np.array([3.0, 3]), 1).keys() == {"loss", "rmse", "mae"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_broken_outputs_have_no_auc_and_rank_last(broken):
    seen = ClassPredictions(np.array([[0, 1], [0, broken], [1, 0]]), np.array([1, 1, 0]), 1)

    assert math.isnan(seen.scores()["auc"])
    assert seen.curves(["no", "yes"], most=6)[0].name == "yes"
    assert sorted([seen.scores()["auc"], 0.1, 0.9], key=AUC.sort_key)[:2] == [0.9, 0.1]


@pytest.mark.parametrize(
    ("counts", "positive"), [((50, 50), 1), ((40, 60), 1), ((4, 96), 0), ((96, 4), 1), ((1, 5, 90), None)]
)
def test_the_positive_class_is_the_rare_one_or_else_the_second(counts, positive):
    assert positive_class(counts) == positive


@pytest.mark.parametrize(
    ("metric", "value", "shown"),
    [
        (ACCURACY, 0.5, "50.00%"),
        (AUC, 0.5, "0.5000"),
        (RMSE, 48213.7, "48,214"),
        (RMSE, 999.99, "1,000"),
        (RMSE, 1.5e-6, "1.500e-06"),
        (R2, -0.01234, "-0.01234"),
        (R2, None, "–"),
    ],
)
def test_a_score_is_shown_in_its_own_way(metric, value, shown):
    assert metric.show(value) == shown


def test_condensed_outputs_score_as_the_logits_do(digits, monkeypatch):
    dataset = open_dataset(digits)
    targets = torch.tensor(dataset.test.y)
    logits = (
        torch.randn(len(targets), 10, generator=torch.Generator().manual_seed(0)) + torch.eye(10)[targets]
    )
    whole = tasks.Classification(dataset.manifest.facts(), Training())
    monkeypatch.setattr(tasks.classification, "MOST_RANKED_CLASSES", 9)
    many = tasks.Classification(dataset.manifest.facts(), Training())
    condensed = many.condense(logits, targets)

    def without_ranks(scores):
        return pytest.approx({name: score for name, score in scores.items() if name not in RANKING_METRICS})

    assert many.scores(condensed, targets) == without_ranks(whole.scores(logits, targets))
    assert many.baseline(targets) == without_ranks(whole.baseline(targets))
    (evaluation, matrix), (expected, expected_matrix) = (
        many.inspect(condensed, targets),
        whole.inspect(logits, targets),
    )
    assert (matrix, evaluation.classes) == (expected_matrix, expected.classes)
    assert {each.index: each.probability for each in evaluation.worst} == pytest.approx(
        {each.index: each.probability for each in expected.worst}
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize(
    ("metric", "goal"), [("auc", "f1"), ("accuracy", "accuracy"), ("balanced_accuracy", "balanced_accuracy")]
)
def test_no_threshold_between_two_classes_beats_the_tuned_one(seed, positive, metric, goal):
    logits, labels = random_case(seed, 2, rows=60)
    thresholds = tuned_thresholds(logits, labels, metric, np.bincount(labels), positive)
    every = np.linspace(0.001, 0.999, 200)

    def score(thresholds):
        return ClassPredictions(logits, labels, positive, thresholds).counted_scores()[goal]

    assert sum(thresholds) == pytest.approx(1)
    assert score(thresholds) == pytest.approx(expected_scores(logits, labels, positive, thresholds)[goal])
    assert score(thresholds) >= max(score([each, 1 - each]) for each in every) - 1e-12


def test_among_many_classes_exact_probabilities_get_the_shares_as_thresholds():
    """Dividing by the classes' shares is Bayes' rule for the balanced accuracy."""
    random, shares = np.random.default_rng(0), np.array([0.9, 0.07, 0.03])
    labels = random.choice(3, 20_000, p=shares)
    logits = random.normal(np.eye(3)[labels]) + np.log(shares)

    assert tuned_thresholds(logits, labels, "balanced_accuracy", 100 * shares, None) == pytest.approx(shares)
    assert tuned_thresholds(logits, labels, "accuracy", 100 * shares, None) == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(("logit", "labels"), [(math.nan, [0, 1]), (1.0, [0, 0])])
def test_samples_that_cannot_tell_give_no_thresholds(logit, labels):
    assert (
        tuned_thresholds(np.array([[0, logit], [1, 0]]), np.array(labels), "f1", np.array([9, 1]), 1) is None
    )
