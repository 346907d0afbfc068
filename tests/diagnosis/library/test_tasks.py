"""Any batches and any task, with each usual score against scikit-learn's."""

import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import normlab
from tests.diagnosis.library.digits import (
    VAL_X,
    VAL_Y,
    X,
    Y,
    accuracy,
    alarms,
    convnet,
    fit,
    healthy,
    loader,
    spoil,
    val_loader,
)


def segmenter():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 3, 1))


def shades(x, _):
    return torch.where(x[:, 0] == 1, 255, (x[:, 0] * 3).long())


def bits(_, y):
    return (y[:, None] >> torch.arange(4) & 1).float()


def mean_iou(y, out):
    return metrics.jaccard_score(y[y != 255], out.argmax(1)[y != 255], average="macro")


def flat(loss):
    return lambda out, y: loss(out.view(y.shape), y.float())


BCE = functional.binary_cross_entropy_with_logits
# The model, its labels, its loss, and the name and the reference of its score.
TASKS = {
    "per-pixel classes": (segmenter, shades, nn.CrossEntropyLoss(ignore_index=255), "mean_iou", mean_iou),
    "several labels": (
        lambda: convnet(outputs=4),
        bits,
        BCE,
        "micro_f1",
        lambda y, out: metrics.f1_score(y, out > 0, average="micro"),
    ),
    "one probability": (
        lambda: convnet(outputs=1).append(nn.Sigmoid()),
        lambda _, y: y % 2,
        flat(functional.binary_cross_entropy),
        "accuracy",
        lambda y, out: metrics.accuracy_score(y, out > 0.5),
    ),
    "smoothed classes": (
        convnet,
        lambda _, y: functional.one_hot(y) * 0.9 + 0.01,
        functional.cross_entropy,
        "accuracy",
        lambda y, out: metrics.accuracy_score(y.argmax(1), out.argmax(1)),
    ),
    "a quantity": (
        lambda: convnet(outputs=1),
        lambda _, y: y,
        flat(functional.mse_loss),
        "r2",
        metrics.r2_score,
    ),
    "two quantities": (
        lambda: convnet(outputs=2),
        lambda x, y: torch.stack([y / 3, x.sum((1, 2, 3)) / 9], 1),
        functional.mse_loss,
        "r2",
        lambda y, out: metrics.r2_score(y, out, multioutput="variance_weighted"),
    ),
}


@pytest.mark.parametrize(("build", "label", "loss", "name", "reference"), TASKS.values(), ids=TASKS)
def test_the_task_is_told_from_the_shapes(build, label, loss, name, reference):
    y, val_y = label(X, Y), label(VAL_X, VAL_Y)
    model = fit(build(), loader(X, y), 150, loss)
    assert normlab.diagnose(model, loader(X, y), val_loader(VAL_X, val_y)).health == "healthy"
    report = normlab.diagnose(spoil(model), loader(X, y), val_loader(VAL_X, val_y))

    assert (alarms(report), report.scores.metric.name) == (["stale_statistics"], name)
    with torch.no_grad():
        assert report.scores.running == pytest.approx(reference(val_y, model(VAL_X)), abs=1e-4)
        assert report.scores.precise == pytest.approx(reference(val_y, report.repaired()(VAL_X)), abs=1e-4)


def test_hugging_faces_batches_and_outputs():
    from transformers import BatchFeature, ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(
        num_channels=1, embedding_size=16, hidden_sizes=[16], depths=[1], layer_type="basic", num_labels=10
    )
    model = ResNetForImageClassification(config)
    hook = model.register_forward_hook(lambda _, __, output: output.logits)
    fit(model)
    hook.remove()
    train, val = (
        [BatchFeature({"pixel_values": x, "labels": y}) for x, y in each] for each in (loader(), val_loader())
    )
    report = normlab.diagnose(spoil(model, "resnet.embedder.embedder.normalization"), train, val)
    assert (alarms(report), report.findings[0].layer) == (
        ["stale_statistics"],
        "resnet.embedder.embedder.normalization",
    )
    assert report.scores.running == pytest.approx(accuracy(lambda x: model(x).logits))


@pytest.mark.parametrize(
    "shape",
    [
        lambda x, y: {"image": x, "label": y, "file": ["a.png"] * len(y)},
        lambda x, y: [x.numpy().astype(float), y.numpy()],
        lambda x, y: (x, y[:, None]),
    ],
)
def test_other_shapes_of_batch_from_a_generator(shape):
    model = spoil(healthy())
    report = normlab.diagnose(
        model, *((shape(*batch) for batch in each) for each in (loader(), val_loader()))
    )
    assert report.scores.running == pytest.approx(accuracy(model))
    assert report.scores.precise > 0.95


@pytest.mark.parametrize("val", [None, VAL_X.split(64)])
def test_without_labels_the_outputs_are_compared_with_train_modes(val):
    well, sick = (normlab.diagnose(model, X.split(32), val) for model in (healthy(), spoil(healthy())))
    assert (well.health, alarms(sick), sick.scores.metric.name) == (
        "healthy",
        ["stale_statistics"],
        "agreement",
    )
    assert accuracy(sick.repaired()) > 0.95


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_detectors_lists_with_the_users_forward_and_score(reduction):
    def batches(each):
        return [(list(x), [{"label": label} for label in y]) for x, y in each]

    def loss(output, batch):
        labels = torch.stack([target["label"] for target in batch[1]])
        return functional.cross_entropy(
            torch.stack([each["scores"] for each in output]), labels, reduction=reduction
        )

    model = spoil(healthy())
    report = normlab.diagnose(
        model,
        batches(loader()),
        batches(val_loader()),
        forward=lambda model, batch: [{"scores": row} for row in model(torch.stack(batch[0]))],
        score=loss,
        higher_is_better=False,
    )
    assert alarms(report) == ["stale_statistics"]
    assert report.scores.running == pytest.approx(
        functional.cross_entropy(model(VAL_X), VAL_Y).item(), rel=1e-4
    )
    assert accuracy(report.repaired()) > 0.95


def test_noise_that_the_users_forward_draws_is_not_the_models():
    report = normlab.diagnose(
        healthy(),
        loader(),
        val_loader(),
        forward=lambda model, batch: model(batch[0] + 0.01 * torch.randn_like(batch[0])),
    )
    assert report.health == "healthy"


def test_time_steps_in_front_are_not_taken_for_samples():
    def batches(each):
        return [(x.view(-1, 8, 8).transpose(0, 1), y) for x, y in each if len(y) == 8]

    model = spoil(healthy())
    report = normlab.diagnose(
        model,
        batches(loader(batch_size=8)),
        batches(loader(VAL_X, VAL_Y, 8, shuffle=False)),
        forward=lambda model, batch: model(batch[0].transpose(0, 1)[:, None]),
    )
    assert report.scores.running == pytest.approx(accuracy(model, VAL_X[:592], VAL_Y[:592]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([(X, Y, Y)], "forward=lambda"),
        ([{"a": X, "b": X}], "keys a, b.*forward=lambda"),
        ([(Y, X)], "forward=lambda"),
        ([(X, ["cat"] * len(X))], "labels of type list.*score=lambda"),
        ([(X, X)], r"shape \(1200, 10\).*score=lambda"),
        ([(X, Y + 5)], "a label of 14"),
        ([], "train_loader gave no batch"),
        (TensorDataset(X, Y), "is a Dataset"),
        ((X, Y), "iterable of batches"),
        (X, "iterable of batches"),
    ],
)
def test_what_cannot_be_inferred_shows_what_to_pass(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        normlab.diagnose(healthy(), data)
