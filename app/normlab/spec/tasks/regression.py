"""One quantity for each sample."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

from normlab.records import Evaluation, Mistake
from normlab.scores.formulas import (
    Array,
    regression_scores,
)
from normlab.scores.metrics import (
    LOSS,
    MAE,
    R2,
    RMSE,
    Metric,
)
from normlab.spec.facts import DataFacts
from normlab.spec.lazy import Tensor, torch
from normlab.spec.tasks.base import MOST_MISTAKES, TASKS, Task, decimals

if TYPE_CHECKING:
    from normlab.spec.training import Training

MOST_POINTS = 1000


@TASKS.register
class Regression(Task):
    """The one output is the quantity, in the data's units. The loss is taken in standard deviations."""

    type: ClassVar[str] = "regression"
    reads_labels_as = "regression"
    metrics: ClassVar[tuple[Metric, ...]] = (RMSE, MAE, R2, LOSS)

    TALLY_UNIT = 2.0**-30
    """Of a squared error, as a share of the target's variance."""

    def __init__(
        self, data: DataFacts, training: "Training", train_targets: Array | None = None, device: Any = "cpu"
    ) -> None:
        super().__init__(data, training)
        self.baseline_output = torch.full((self.outputs(data),), data.target_mean, dtype=torch.float64)

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._squared_errors(outputs.squeeze(1), targets).mean()

    def summed_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._squared_errors(outputs.squeeze(1), targets).sum()

    def scores(self, outputs: Tensor, targets: Tensor, only: str | None = None) -> dict[str, float]:
        return regression_scores(self.predict(outputs).numpy(), targets.numpy(), self.data.target_std)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.detach().squeeze(1)

    def tally(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (self._squared_errors(predictions, targets).double() / self.TALLY_UNIT).round().sum()

    def batch_score(self, mean_tally: Tensor) -> Tensor:
        return (mean_tally * self.TALLY_UNIT).sqrt() * self.data.target_std

    def inspect(self, outputs: Tensor, targets: Tensor) -> tuple[Evaluation, None]:
        predictions = self.predict(outputs)
        worst = (predictions - targets).abs().argsort(descending=True, stable=True)[:MOST_MISTAKES]
        spread = torch.arange(0, len(targets), math.ceil(len(targets) / (MOST_POINTS - MOST_MISTAKES)))
        shown = torch.cat([worst, spread]).unique()
        evaluation = Evaluation(
            true=decimals(targets[shown]),
            predicted=decimals(predictions[shown]),
            worst=[
                Mistake(index=index, true=true, predicted=predicted)
                for index, true, predicted in zip(
                    worst.tolist(), decimals(targets[worst]), decimals(predictions[worst]), strict=True
                )
            ],
        )
        return evaluation, None

    def _squared_errors(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return ((predictions - targets) / self.data.target_std).square()
