"""What a linear model scores on a table: ridge regression, or logistic regression for classes."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from normlab.datasets.format import Split
from normlab.records import SplitScores
from normlab_workers.models.inputs import TargetOutput
from normlab_workers.models.table_input import TableInput, some_rows
from normlab_workers.training.setup import Setup

PENALTIES = (1000.0, 30.0, 1.0)
"""On the squared weights, against the summed loss. The validation split chooses."""
MOST_ITERATIONS, MOST_WEIGHTS, MOST_FITTED_VALUES = 100, 10_000, 2**23
ROWS_AT_ONCE, MOST_KEPT = 1024, 20

# The runs of a sweep share a few splits.
_kept: dict[tuple[str, int, int], Tensor] = {}


def linear_baseline(setup: Setup, check_stop: Callable[[], None]) -> dict[str, SplitScores]:
    """Empty for other data, and where the model would be too large to fit in passing."""
    data, task, folds = setup.dataset, setup.task, setup.spec.training.folds or 1
    shape = task.data.features[0] + 1, task.outputs(task.data)
    if data.manifest.kind != "table" or math.prod(shape) > MOST_WEIGHTS:
        return {}
    model = _LinearModel(setup)
    key = data.manifest.model_dump_json(exclude={"scaling"}), folds, setup.spec.seeds[0] % folds
    if key not in _kept:
        if len(_kept) == MOST_KEPT:
            _kept.clear()
        _kept[key] = min(model.fits(shape, check_stop), key=model.validation_loss)
    val, test = (model.condensed(_kept[key], split) for split in (data.val, data.test))
    tuned = task.tuned(*val)
    return {"linear model": SplitScores(val=tuned.scores(*val), test=tuned.scores(*test))}


class _LinearModel:
    """On standardized features, whatever the run's input norm. The last row of its weights is the bias."""

    def __init__(self, setup: Setup) -> None:
        self._data, self._task = setup.dataset, setup.task
        manifest = setup.dataset.manifest
        self._features = TableInput(manifest, "standard")
        self._to_units = TargetOutput(manifest.target) if manifest.target else torch.nn.Identity()

    def fits(self, shape: tuple[int, int], check_stop: Callable[[], None]) -> Iterator[Tensor]:
        from scipy.optimize import minimize  # Not at the top: only a table's run pays for the import.

        rows = some_rows(self._data.train, MOST_FITTED_VALUES // shape[0])
        x, targets = self._inputs(self._data.train, rows), torch.from_numpy(self._data.train.targets(rows))

        def loss_and_gradient(flat: NDArray[np.float64], penalty: float) -> tuple[float, NDArray[np.float64]]:
            check_stop()
            weights = torch.tensor(flat, requires_grad=True)
            outputs = self._outputs(matrix := weights.view(shape), x)
            loss = (self._task.summed_loss(outputs, targets) + penalty * matrix[:-1].square().sum()) / len(x)
            return loss.item(), torch.autograd.grad(loss, weights)[0].numpy()

        flat, options = np.zeros(math.prod(shape)), {"maxiter": MOST_ITERATIONS, "gtol": 1e-4}
        for penalty in PENALTIES:
            flat = minimize(loss_and_gradient, flat, (penalty,), "L-BFGS-B", jac=True, options=options).x
            yield torch.tensor(flat).view(shape)

    def validation_loss(self, weights: Tensor) -> float:
        return self._task.scores(*self.condensed(weights, self._data.val), "loss")["loss"]

    def condensed(self, weights: Tensor, split: Split) -> tuple[Tensor, Tensor]:
        """A split's outputs as the task scores them, and its targets."""
        targets = torch.from_numpy(split.y)
        parts = [
            self._task.condense(
                self._outputs(weights, self._inputs(split, rows.numpy())).float(), targets[rows]
            )
            for rows in torch.arange(len(split)).split(ROWS_AT_ONCE)
        ]
        return torch.cat(parts), targets

    def _inputs(self, split: Split, rows: NDArray[np.integer]) -> Tensor:
        features: Tensor = self._features(torch.from_numpy(split.take(rows)))
        return features.double()

    def _outputs(self, weights: Tensor, x: Tensor) -> Tensor:
        outputs: Tensor = self._to_units(weights[-1].addmm(x, weights[:-1]))
        return outputs
