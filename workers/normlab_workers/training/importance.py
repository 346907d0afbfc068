"""Which columns of a table a model relies on: what shuffling each among the test rows costs it."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from normlab.records import Importance
from normlab_workers.models.table_input import some_rows
from normlab_workers.training.setup import Setup

MOST_COLUMNS = 300
# A small split is shuffled several times over, and of a large one a sample is enough.
FEWEST_ROWS, MOST_ROWS, MOST_SHUFFLES = 1000, 3000, 10
JACKKNIFE_GROUPS = 8


@torch.no_grad()
def importances(setup: Setup, model: nn.Module, check_stop: Callable[[], None]) -> list[Importance]:
    """`setup` has the model's thresholds. Empty for other data, and where the score is undefined."""
    manifest, test, task = setup.dataset.manifest, setup.dataset.test, setup.task
    if manifest.kind != "table" or len(manifest.columns) > MOST_COLUMNS:
        return []
    rows, random = some_rows(test, MOST_ROWS), np.random.RandomState(0)
    count, shuffles = len(rows), min(math.ceil(FEWEST_ROWS / len(rows)), MOST_SHUFFLES)
    cells, targets = (torch.from_numpy(read(np.tile(rows, shuffles))) for read in (test.take, test.targets))
    others = np.concatenate([random.permutation(count) for _ in range(shuffles)])
    # Dealt in the order of the labels, so that no group holds all of a rare class.
    groups = (targets[:count].argsort(stable=True).argsort() % JACKKNIFE_GROUPS).repeat(shuffles)
    subsets = [groups != group for group in range(-1, JACKKNIFE_GROUPS)]
    batch_size = setup.plan.evaluation_batch_size(setup.spec.training.batch_size)

    def scores(inputs: Tensor) -> Tensor:
        """Of all rows, and then without each group."""
        check_stop()
        batches = zip(inputs.split(batch_size), targets.split(batch_size), strict=True)
        outputs = torch.cat([task.condense(model(x.to(setup.device)).cpu(), y) for x, y in batches])
        return torch.tensor(
            [task.score(outputs[kept], targets[kept]) for kept in subsets], dtype=torch.float64
        )

    if count < JACKKNIFE_GROUPS or not (intact := scores(cells)).isfinite().all():
        return []
    found = []
    for index, column in enumerate(manifest.columns):
        shuffled = cells.clone()
        shuffled[:, index] = cells[others, index]
        loss, *partial = map(task.metric.gain, scores(shuffled).tolist(), intact.tolist())
        error = math.sqrt((len(partial) - 1) * np.var(partial))
        found.append(Importance(column=column.name, loss=loss, error=error))
    return sorted(found, key=lambda each: -each.loss)
