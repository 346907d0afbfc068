"""Tasks whose samples are windows of a long sequence, with a target at each of several positions."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from normlab.records import Evaluation
from normlab.scores.formulas import Array
from normlab.scores.metrics import ACCURACY, LOSS, MAE, MSE, PERPLEXITY, RMSE, Metric
from normlab.spec.facts import DataFacts
from normlab.spec.lazy import Tensor, functional, torch
from normlab.spec.tasks.base import JACKKNIFE_GROUPS, TASKS, Task
from normlab.spec.tasks.regression import Regression

if TYPE_CHECKING:
    from normlab.spec.training import Training


def _stretches(samples: int, count: int) -> Tensor:
    """Neighbouring windows err alike, so leaving out random ones would make a score look too sure."""
    return torch.arange(samples) * min(max(count, 2), JACKKNIFE_GROUPS, samples) // samples


@TASKS.register
class Text(Task):
    """The outputs are a logit for each character at each position, and the targets the next characters."""

    type = "text"
    reads_labels_as = "classification"
    metrics = (LOSS, PERPLEXITY, ACCURACY)
    class_options = ("label_smoothing",)
    output_name = "logits"
    baseline_name = "letter frequencies"

    def __init__(
        self, data: DataFacts, training: "Training", train_targets: Array | None = None, device: Any = "cpu"
    ) -> None:
        super().__init__(data, training)
        self.condensed_width = 2
        self._smoothing = training.label_smoothing
        counts = np.array(data.class_counts)
        self.baseline_output = torch.from_numpy(np.log(counts.clip(min=0.5) / counts.sum()))

    @classmethod
    def outputs(cls, data: DataFacts) -> int:
        return data.classes

    @classmethod
    def followed_metric(cls) -> Metric:
        return ACCURACY

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = outputs.flatten(0, 1)
        return functional.cross_entropy(logits, targets.flatten(), label_smoothing=self._smoothing)

    def summed_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._losses(outputs, targets).sum()

    def condense(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each window's loss and accuracy."""
        hits = (self.predict(outputs) == targets).to(outputs.dtype)
        return torch.stack([self._losses(outputs, targets), hits.mean(1)], 1)

    def scores(self, outputs: Tensor, targets: Tensor, only: str | None = None) -> dict[str, float]:
        loss, accuracy = outputs.double().mean(0)
        return {LOSS.name: loss.item(), PERPLEXITY.name: loss.exp().item(), ACCURACY.name: accuracy.item()}

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1)

    def tally(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (predictions == targets).sum(dtype=torch.float64)

    def batch_score(self, mean_tally: Tensor) -> Tensor:
        return mean_tally / self.data.shape[0]

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = functional.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none")
        return losses.view(targets.shape).mean(1)

    def _baseline_outputs(self, targets: Tensor) -> Tensor:
        hits = (targets == self.baseline_output.argmax()).double()
        return torch.stack([-self.baseline_output[targets].mean(1), hits.mean(1)], 1)

    def _jackknife_groups(self, samples: int) -> Tensor:
        return _stretches(samples, JACKKNIFE_GROUPS)


@TASKS.register
class Forecast(Regression):
    """The outputs are the next values of the first channel. A target that is NaN counts for nothing."""

    type = "forecast"
    metrics: ClassVar[tuple[Metric, ...]] = (RMSE, MAE, MSE, LOSS)

    def __init__(
        self, data: DataFacts, training: "Training", train_targets: Array | None = None, device: Any = "cpu"
    ) -> None:
        super().__init__(data, training)
        self.condensed_width = 3

    @classmethod
    def outputs(cls, data: DataFacts) -> int:
        return data.horizon

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._losses(outputs, targets).mean()

    def summed_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._losses(outputs, targets).sum()

    def condense(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each window's summed squared and absolute errors, in standard deviations, and how many it has."""
        errors = self._errors(outputs, targets)
        return torch.stack([errors.square().sum(1), errors.abs().sum(1), (~targets.isnan()).sum(1)], 1)

    def scores(self, outputs: Tensor, targets: Tensor, only: str | None = None) -> dict[str, float]:
        sums, std = outputs.double().sum(0), self.data.target_std
        squared, absolute = (sums[:2] / sums[2]).tolist()
        mse = squared * std**2
        return {RMSE.name: math.sqrt(mse), MAE.name: absolute * std, MSE.name: mse, LOSS.name: squared}

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.detach()

    def tally(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (self._losses(predictions, targets).double() / self.TALLY_UNIT).round().sum()

    def inspect(self, outputs: Tensor, targets: Tensor) -> tuple[Evaluation, None]:
        return Evaluation(), None

    def naive_models(self) -> dict[str, Callable[[Tensor], Tensor]]:
        season, lookback = self.data.season, self.data.shape[-1]
        models = {"last value": partial(self._repeat_last, 1)}
        if season and 1 < season <= lookback:
            models["last season"] = partial(self._repeat_last, season)
        return dict(models)

    def _repeat_last(self, steps: int, windows: Tensor) -> Tensor:
        """A missing value gives way to the latest one before it."""
        history = windows[:, 0]
        places = torch.arange(history.shape[1], device=history.device)
        latest = (places * ~history.isnan()).cummax(1).values
        filled = history.gather(1, latest).nan_to_num(self.data.target_mean)
        return filled[:, torch.arange(self.data.horizon) % steps - steps]

    def _errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).masked_fill(targets.isnan(), 0) / self.data.target_std

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._errors(outputs, targets).square().sum(1) / (~targets.isnan()).sum(1).clamp(min=1)

    def _jackknife_groups(self, samples: int) -> Tensor:
        return _stretches(samples, samples // self.data.horizon)
