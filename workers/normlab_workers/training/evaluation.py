"""Scoring a model on one split. Always in float32, as the exported model runs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab_workers.training.data.samples import DeviceSplit
from normlab_workers.training.ranks.group import Ranks


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float
    labels: Tensor
    predictions: Tensor
    """Labels and predictions are those of this rank's samples."""

    def confusion(self, classes: int) -> list[list[int]]:
        pairs = torch.bincount(self.labels * classes + self.predictions, minlength=classes**2)
        return pairs.view(classes, classes).tolist()


@torch.no_grad()
def evaluate(
    model: nn.Module, split: DeviceSplit, batch_size: int, ranks: Ranks, check_stop: Callable[[], None]
) -> Evaluation:
    """Leaves the model in eval mode."""
    model.eval()
    losses, labels, predictions = [], [], []
    for rows in torch.arange(len(split)).split(batch_size * ranks.size):
        check_stop()
        inputs, targets = split.take(rows[ranks.shard(len(rows))])
        logits = model(inputs)
        losses.append(functional.cross_entropy(logits, targets, reduction="sum"))
        labels.append(targets)
        predictions.append(logits.argmax(1))
    truth, predicted = torch.cat(labels), torch.cat(predictions)
    sums = torch.stack([torch.stack(losses).double().sum(), (truth == predicted).double().sum()])
    loss, correct = ranks.total(sums).tolist()
    return Evaluation(loss / len(split), correct / len(split), truth, predicted)
