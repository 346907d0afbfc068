"""The score of a model that the user gave no score for, told from the shapes of its outputs and labels."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normlab.diagnosis.measuring.splits import Scorer, tensors_in
from normlab.diagnosis.sampling.calling import labels_of, predictions_of
from normlab.diagnosis.sampling.loading import size_of
from normlab.metrics import ACCURACY, R2, Metric

Score = Callable[[Any, Any], Any]
"""From an output and its batch to a number, or to one for each sample."""

MEAN_IOU = Metric(name="mean_iou", label="mean IoU", lowest=0, highest=1, percent=True)
MICRO_F1 = Metric(name="micro_f1", label="F1", lowest=0, highest=1, percent=True)
AGREEMENT = Metric(name="agreement", label="agreement with train mode", highest=1, percent=True)

SCORE_EXAMPLE = "score=lambda output, batch: -loss_function(output, batch[1])"
# What PyTorch's losses and segmentation masks mark as unlabelled.
_IGNORED = (-100, -1, 255)
_VALUES_COMPARED = 256


def users_scorer(score: Score, higher_is_better: bool, output: Any, batch: Any) -> Scorer:
    def rows(output: Any, batch: Any) -> Tensor:
        values = torch.as_tensor(score(output, batch)).detach().cpu().double()
        return (
            values.expand(size_of(batch))[:, None] if values.dim() == 0 else _by_sample(values).mean(1, True)
        )

    metric = Metric(name="score", label="score", higher_is_better=higher_is_better)
    return Scorer(metric, rows, _mean, by_batch=torch.as_tensor(score(output, batch)).dim() == 0)


def usual_scorer(output: Any, batches: Sequence[Any]) -> Scorer:
    """`output` is that of the first batch."""
    if labels_of(batches[0]) is None:
        return _agreement(output, size_of(batches[0]))
    predictions, labels = predictions_of(output), [labels_of(batch) for batch in batches]
    if predictions is None or not isinstance(labels[0], Tensor):
        raise _cannot_score(
            f"an output of type {type(output).__name__} and labels of type {type(labels[0]).__name__}"
        )
    shapes = f"outputs of shape {tuple(predictions.shape)} and labels of shape {tuple(labels[0].shape)}"
    if len(predictions) != len(labels[0]):
        raise _cannot_score(shapes)
    if predictions.numel() == labels[0].numel():
        return _for_values(predictions, labels)
    if any(each.is_floating_point() and not torch.equal(each, each.round()) for each in labels):
        raise _cannot_score(shapes)

    by_token = predictions.dim() == 3 and predictions.shape[:2] == labels[0].shape
    classes = predictions.shape[-1 if by_token else 1] if predictions.dim() > 1 else 0
    if classes < 2 or _without_channel(labels[0], predictions).dim() != predictions.dim() - 1:
        raise _cannot_score(shapes)
    if strays := {int(v) for each in labels for v in each.unique()} - {*range(classes), *_IGNORED}:
        raise _cannot_score(f"{classes} outputs and a label of {max(strays)}")
    if predictions.dim() > 3:
        return Scorer(MEAN_IOU, _paired(_overlaps), _mean_iou)
    next_token = by_token and _is_next_token(batches[0], labels[0])
    return Scorer(ACCURACY, _paired(partial(_hits, by_token, next_token)), _ratio, _ratio)


def _for_values(predictions: Tensor, labels: Sequence[Tensor]) -> Scorer:
    """For labels with as many values as the output."""
    flat = [_by_sample(each).float() for each in labels]
    is_table = predictions.dim() == 2 and predictions.shape[1] > 1
    if is_table and all((each >= 0).all() and (each.sum(1) - 1).abs().max() < 1e-3 for each in flat):
        return Scorer(ACCURACY, _paired(lambda x, y: _hits(False, False, x, y.argmax(1))), _ratio, _ratio)
    if all(((each == 0) | (each == 1)).all() for each in flat):
        are_probabilities = bool(((predictions >= 0) & (predictions <= 1)).all())
        rows = partial(_decisions, 0.5 if are_probabilities else 0)
        return (
            Scorer(ACCURACY, _paired(rows), _ratio, _ratio)
            if flat[0].shape[1] == 1
            else Scorer(MICRO_F1, _paired(rows), _ratio)
        )

    # Each column of a table has its own mean, while the pixels of a map share one.
    columns = predictions.shape[1] if is_table else 1
    variance = float(
        torch.cat([each.reshape(-1, columns) for each in flat]).double().var(0, correction=0).mean()
    )
    if not variance > 0:
        raise _cannot_score("labels that are all the same, or not finite")
    return Scorer(R2, _paired(_squared_errors), lambda rows: 1 - _mean(rows) / variance)


def _agreement(output: Any, samples: int) -> Scorer:
    """The share of the variation in train mode's outputs that other outputs reproduce."""

    def rows(output: Any, batch: Any) -> Tensor:
        main = predictions_of(output)
        values = _by_sample(tensors_in(output)[0] if main is None else main)
        return values[
            :, torch.linspace(0, values.shape[1] - 1, _VALUES_COMPARED).long().to(values.device)
        ].float()

    def total(rows: Tensor) -> float:
        outputs, reference = rows.double().chunk(2, 1)
        return float(1 - (outputs - reference).square().mean() / reference.var(0, correction=0).mean())

    if not any(each.is_floating_point() and each.shape[:1] == (samples,) for each in tensors_in(output)[:1]):
        raise _cannot_score("an output that has no row for each sample")
    return Scorer(AGREEMENT, rows, total, against_train_mode=True)


def _cannot_score(what: str) -> ValueError:
    return ValueError(f"There is no usual score for {what}. Pass your own, such as {SCORE_EXAMPLE}.")


def _paired(rows: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Tensor]:
    def of_batch(output: Any, batch: Any) -> Tensor:
        predictions = predictions_of(output)
        assert predictions is not None
        return rows(predictions.float(), labels_of(batch)).float()

    return of_batch


def _is_next_token(batch: Any, labels: Tensor) -> bool:
    """A language model is given its own inputs as labels, and shifts them itself."""
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
    return tokens is not None and tokens.shape == labels.shape and bool((tokens == labels)[labels >= 0].all())


def _hits(by_token: bool, next_token: bool, logits: Tensor, labels: Tensor) -> Tensor:
    """For each sample, the right answers and the labelled ones."""
    logits = logits.movedim(-1, 1) if by_token else logits
    guesses, labels = logits.argmax(1), _without_channel(labels, logits)
    if next_token:
        guesses, labels = guesses[:, :-1], labels[:, 1:]
    labelled = (labels >= 0) & (labels < logits.shape[1])
    return torch.stack([_by_sample(guesses == labels).sum(1), _by_sample(labelled).sum(1)], 1)


def _overlaps(logits: Tensor, labels: Tensor) -> Tensor:
    """For each sample, every class's intersection and then every class's union."""
    labels, classes = _without_channel(labels, logits).long(), logits.shape[1]
    if logits.shape[2:] != labels.shape[1:]:
        logits = functional.interpolate(logits, labels.shape[1:])
    guesses, labels = _by_sample(logits.argmax(1)), _by_sample(labels)
    labelled = (labels >= 0) & (labels < classes)

    def count(values: Tensor, where: Tensor) -> Tensor:
        return logits.new_zeros(len(logits), classes).scatter_add_(1, values.where(where, 0), where.float())

    both = count(labels, guesses == labels)
    return torch.cat([both, count(labels, labelled) + count(guesses, labelled) - both], 1)


def _mean_iou(rows: Tensor) -> float:
    both, either = rows.double().sum(0).chunk(2)
    return float((both / either).nanmean())


def _decisions(threshold: float, outputs: Tensor, labels: Tensor) -> Tensor:
    """The two sides of accuracy for one label, and of F1 for several."""
    guesses, truth = _by_sample(outputs) > threshold, _by_sample(labels) > 0
    if truth.shape[1] == 1:
        return torch.cat([guesses == truth, torch.ones_like(truth)], 1)
    return torch.stack([2 * (guesses & truth).sum(1), guesses.sum(1) + truth.sum(1)], 1)


def _squared_errors(outputs: Tensor, labels: Tensor) -> Tensor:
    return (_by_sample(outputs) - _by_sample(labels)).square().mean(1, keepdim=True)


def _without_channel(labels: Tensor, logits: Tensor) -> Tensor:
    return labels.squeeze(1) if labels.dim() == logits.dim() else labels


def _by_sample(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1)


def _ratio(rows: Tensor) -> float:
    part, whole = rows.double().sum(0)
    return float(part / whole)


def _mean(rows: Tensor) -> float:
    return float(rows.double().mean())
