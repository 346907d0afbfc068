"""The score of a model that the user gave no score for, told from the shapes of its outputs and labels."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normlab.diagnosis.measuring.casting import cast_floats
from normlab.diagnosis.measuring.splits import Scorer, main_tensor, map_leaves, predictions_of, tensors_in
from normlab.diagnosis.sampling.calling import labels_of
from normlab.diagnosis.sampling.loading import size_of
from normlab.scores.metrics import ACCURACY, AUC, BALANCED_ACCURACY, LOSS, R2, Metric, is_imbalanced

Score = Callable[[Any, Any], Any]
"""From an output and its batch to a number, or to one for each sample."""

Loss = Callable[[Any, Any], Any]
"""The same, from the predictions and the labels."""

MEAN_IOU = Metric(name="mean_iou", label="mean IoU", lowest=0, highest=1, percent=True)
MICRO_F1 = Metric(name="micro_f1", label="F1", lowest=0, highest=1, percent=True)
AGREEMENT = Metric(name="agreement", label="agreement with train mode", highest=1, percent=True)

SCORE_EXAMPLE = "loss=criterion, or score=lambda output, batch: ..."
# What PyTorch's losses and segmentation masks mark as unlabelled.
_IGNORED = (-100, -1, 255)
_VALUES_COMPARED = 256
_SCORES_OF_NOISE = 8


def loss_scorer(loss: Loss, output: Any, batch: Any) -> Scorer:
    def score(output: Any, batch: Any) -> Any:
        predictions = predictions_of(output) if isinstance(output, Mapping) else None
        return loss(cast_floats(output if predictions is None else predictions, dtype), labels_of(batch))

    if labels_of(batch) is None:
        raise ValueError(
            "loss= needs batches with labels. For anything else, pass score=lambda output, batch: ..."
        )
    dtype = next(
        (each.dtype for each in tensors_in(labels_of(batch)) if each.dtype == torch.float64), torch.float32
    )
    return replace(users_scorer(score, False, output, batch), metric=LOSS)


def users_scorer(score: Score, higher_is_better: bool, output: Any, batch: Any) -> Scorer:
    def rows(output: Any, batch: Any) -> Tensor:
        values = torch.as_tensor(score(output, batch)).detach().cpu().double()
        return (
            values.expand(size_of(batch))[:, None] if values.dim() == 0 else _by_sample(values).mean(1, True)
        )

    def mismatched(output: Any, batch: Any) -> Tensor:
        """No constant can be built for an unknown score, but another sample's output says as little."""
        return rows(_for_each_sample(lambda x: x.roll(1, 0), output, batch), batch)

    def depends_on_the_pairing() -> bool:
        """It does not if the model has computed its loss itself."""
        for _ in range(_SCORES_OF_NOISE):
            noise = _for_each_sample(torch.rand_like, output, batch)
            with suppress(Exception):  # It may refuse such values.
                if not math.isclose(_mean(rows(noise, batch)), _mean(mismatched(noise, batch)), rel_tol=1e-4):
                    return True
        return False

    return Scorer(
        Metric(name="score", label="score", higher_is_better=higher_is_better),
        rows,
        _mean,
        by_batch=torch.as_tensor(score(output, batch)).dim() == 0,
        baseline=mismatched if depends_on_the_pairing() else None,
        baseline_trial="mismatched",
    )


def _for_each_sample(change: Callable[[Tensor], Tensor], output: Any, batch: Any) -> Any:
    def changed(leaf: Any) -> Any:
        has_rows = (
            isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.shape[:1] == (size_of(batch),)
        )
        return change(leaf) if has_rows else leaf

    return map_leaves(changed, output)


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
    known = torch.cat([each.flatten() for each in labels]).long()
    counts = known[(known >= 0) & (known < classes)].bincount(minlength=classes)
    if predictions.dim() > 3:
        constant = _constant(_overlaps, functional.one_hot(counts.argmax(), classes), 1)
        return Scorer(MEAN_IOU, _paired(_overlaps), _mean_iou, baseline=constant)
    if predictions.dim() == 2:
        return _for_classes(lambda x, y: (x, y.flatten().long()), counts)
    next_token = by_token and _is_next_token(batches[0], labels[0])
    dim = -1 if by_token else 1

    def hits(logits: Tensor, labels: Tensor) -> Tensor:
        return _hits(logits.argmax(dim), _without_channel(labels, logits), classes, next_token)

    def commonest(logits: Tensor, labels: Tensor) -> Tensor:
        labels = _without_channel(labels, logits)
        return _hits(torch.full_like(labels, int(counts.argmax())), labels, classes, next_token)

    per_sample = int(counts.sum()) / sum(map(len, labels))
    return Scorer(ACCURACY, _paired(hits), _ratio, _ratio, labels=per_sample, baseline=_paired(commonest))


def _for_classes(read: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], counts: Tensor) -> Scorer:
    """For one class in each sample. `read` gives a logit for each class, and the true one."""
    is_dominated = is_imbalanced(counts[counts > 0].tolist()) and counts.max() > counts.sum() / 2

    def rows(logits: Tensor, classes: Tensor) -> Tensor:
        hits = _hits(logits.argmax(1), classes, len(counts))
        if not is_dominated:
            return hits
        ranked = counts.argsort(descending=True)[:_VALUES_COMPARED].to(logits.device)
        return torch.cat([hits, _log_odds(logits)[:, ranked], classes[:, None] == ranked], 1)

    def constant(outputs: Tensor, labels: Tensor) -> Tensor:
        logits, classes = read(outputs, labels)
        return rows(counts.to(logits).expand_as(logits), classes)

    scorer = Scorer(
        ACCURACY, _paired(lambda x, y: rows(*read(x, y))), _ratio, _ratio, baseline=_paired(constant)
    )
    if not is_dominated:
        return scorer
    ranking = replace(scorer, metric=AUC, total=_auc)
    return replace(scorer, metric=BALANCED_ACCURACY, total=_balanced_accuracy, ranking=ranking)


def _for_several_labels(threshold: float) -> Scorer:
    def rows(outputs: Tensor, labels: Tensor) -> Tensor:
        outputs, truth = _by_sample(outputs), _by_sample(labels) > 0
        guesses = outputs > threshold
        sides = torch.stack([2 * (guesses & truth).sum(1), guesses.sum(1) + truth.sum(1)], 1)
        return torch.cat([sides, _some_columns(outputs), _some_columns(truth)], 1)

    scorer = Scorer(
        MICRO_F1, _paired(rows), _ratio, baseline=_paired(lambda x, y: rows(torch.ones_like(x), y))
    )
    return replace(scorer, ranking=replace(scorer, metric=AUC, total=_auc))


def _for_values(predictions: Tensor, labels: Sequence[Tensor]) -> Scorer:
    """For labels with as many values as the output."""
    flat = [_by_sample(each).float() for each in labels]
    is_table = predictions.dim() == 2 and predictions.shape[1] > 1
    if is_table and all((each >= 0).all() and (each.sum(1) - 1).abs().max() < 1e-3 for each in flat):
        counts = torch.cat(flat).argmax(1).bincount(minlength=predictions.shape[1])
        return _for_classes(lambda x, y: (x, y.argmax(1)), counts)
    if all(((each == 0) | (each == 1)).all() for each in flat):
        are_probabilities = bool(((predictions >= 0) & (predictions <= 1)).all())
        threshold = 0.5 if are_probabilities else 0
        if flat[0].shape[1] > 1:
            return _for_several_labels(threshold)
        return _for_classes(
            lambda x, y: (functional.pad(_by_sample(x) - threshold, (1, 0)), y.flatten().long()),
            torch.cat(flat).flatten().long().bincount(minlength=2),
        )

    # Each column of a table has its own mean, while the pixels of a map share one.
    columns = predictions.shape[1] if is_table else 1
    values = torch.cat([each.reshape(-1, columns) for each in flat]).double()
    variance = float(values.var(0, correction=0).mean())
    if not variance > 0:
        raise _cannot_score("labels that are all the same, or not finite")
    constant = _constant(_squared_errors, values.mean(0), 1 if is_table else 0)
    return Scorer(R2, _paired(_squared_errors), partial(_r2, variance), baseline=constant)


def _agreement(output: Any, samples: int) -> Scorer:
    """The share of the variation in train mode's outputs that other outputs reproduce."""

    def rows(output: Any, batch: Any) -> Tensor:
        main = main_tensor(output)
        assert main is not None
        values = _by_sample(main)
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


def _constant(
    rows: Callable[[Tensor, Tensor], Tensor], answer: Tensor, dim: int
) -> Callable[[Any, Any], Tensor]:
    """The rows of a model that always gives this answer, along this dimension of its output."""
    return _paired(lambda x, y: rows(answer.to(x).expand_as(x.movedim(dim, -1)).movedim(-1, dim), y))


def _is_next_token(batch: Any, labels: Tensor) -> bool:
    """A language model is given its own inputs as labels, and shifts them itself."""
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    tokens = (
        inputs.get("input_ids") if isinstance(inputs, Mapping) and "decoder_input_ids" not in inputs else None
    )
    return tokens is not None and tokens.shape == labels.shape and bool((tokens == labels)[labels >= 0].all())


def _hits(guesses: Tensor, labels: Tensor, classes: int, next_token: bool = False) -> Tensor:
    """For each sample, the right answers and the labelled ones."""
    if next_token:
        guesses, labels = guesses[:, :-1], labels[:, 1:]
    labelled = (labels >= 0) & (labels < classes)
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


def _log_odds(logits: Tensor) -> Tensor:
    """Of each class against the rest. Probabilities near 1 would round to ties."""
    logs, top = logits.log_softmax(1), logits.argmax(1, keepdim=True)
    below_top = logs.scatter(1, top, -math.inf).logsumexp(1, keepdim=True)
    return logs - (-logs.exp()).log1p().scatter(1, top, below_top)


def _balanced_accuracy(rows: Tensor) -> float:
    truth = rows[:, 2:].double().chunk(2, 1)[1]
    return float((rows[:, 0].double() @ truth / truth.sum(0)).nanmean())


def _auc(rows: Tensor) -> float:
    """The mean over the columns, each of which has a score and a truth, by the ranks of its positives."""
    scores, truth = (each.T.contiguous() for each in rows[:, 2:].double().chunk(2, 1))
    scores = scores.nan_to_num(0)
    ordered = scores.sort().values
    ranks = (torch.searchsorted(ordered, scores) + torch.searchsorted(ordered, scores, right=True) + 1) / 2
    positives = truth.sum(1)
    pairs = positives * (truth.shape[1] - positives)
    return float((((ranks * truth).sum(1) - positives * (positives + 1) / 2) / pairs).nanmean())


def _some_columns(values: Tensor) -> Tensor:
    return values[:, :: values.shape[1] // _VALUES_COMPARED | 1]


def _squared_errors(outputs: Tensor, labels: Tensor) -> Tensor:
    return (_by_sample(outputs) - _by_sample(labels)).square().mean(1, keepdim=True)


def _without_channel(labels: Tensor, logits: Tensor) -> Tensor:
    return labels.squeeze(1) if labels.dim() == logits.dim() else labels


def _by_sample(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1)


def _r2(variance: float, rows: Tensor) -> float:
    r2 = 1 - _mean(rows) / variance
    return 0 if abs(r2) < 1e-6 else r2  # The mean itself scores 0, but for rounding.


def _ratio(rows: Tensor) -> float:
    part, whole = rows[:, :2].double().sum(0)
    return float(part / whole)


def _mean(rows: Tensor) -> float:
    return float(rows.double().mean())
