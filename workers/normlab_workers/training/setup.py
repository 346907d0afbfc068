"""What stays the same from a run's first step to its last: its spec, data, network plan and task."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from normlab.datasets.format import open_dataset
from normlab.spec import plan_network, total_steps
from normlab_workers.models.batch_size import evaluation_batch_size
from normlab_workers.protocol import Train
from normlab_workers.runtime.failures import CannotTrain
from normlab_workers.training.data.batches import Batches
from normlab_workers.training.data.samples import DeviceSplit
from normlab_workers.training.ranks.group import Ranks
from normlab_workers.training.tasks import task_for


@dataclass(frozen=True)
class ScoredSplit:
    scores: dict[str, float]
    outputs: Tensor
    """As the task condenses them. They and the targets are on the CPU, with a row for each sample."""
    targets: Tensor


class Setup:
    def __init__(self, command: Train, device: torch.device) -> None:
        self.spec, self.dataset, self.device = command.spec, open_dataset(command.dataset_folder), device
        self.plan = plan_network(
            self.spec.network, self.dataset.manifest.facts(), architecture=command.architecture
        )
        self.first_weights = command.first_weights
        self.task = task_for(self.dataset, self.spec.training, device)
        self.total_steps = total_steps(self.spec.training, len(self.dataset.train))
        self.batches = Batches(DeviceSplit(self.dataset.train, device), self.spec)
        self.val = DeviceSplit(self.dataset.val, device)
        self.val_baseline = self.task.baseline(self.val.targets)
        self._evaluation_batch_size = evaluation_batch_size(self.spec.training, self.plan)
        if (metric := self.task.metric).name not in self.val_baseline:
            raise CannotTrain(
                f"training.metric is {metric.name}, which the validation split leaves undefined: all of its "
                f"{len(self.val):,} labels are the same. Choose another metric, or add more data."
            )

    @torch.no_grad()
    def evaluate(
        self, model: nn.Module, split: DeviceSplit, ranks: Ranks, check_stop: Callable[[], None]
    ) -> ScoredSplit:
        """Always in float32, as the exported model runs. Leaves the model in eval mode."""
        model.eval()
        batches = torch.arange(len(split)).split(self._evaluation_batch_size * ranks.size)
        # Allocated ahead: a small tensor that outlives its batch can keep malloc from reusing a large block.
        losses = torch.zeros(len(batches), device=self.device)
        outputs = torch.zeros(len(split), self.task.condensed_width, device=self.device)
        for index, batch in enumerate(batches):
            check_stop()
            rows = batch[ranks.shard(len(batch))]
            inputs, targets = split.take(rows)
            own = model(inputs)
            outputs[rows] = self.task.condense(own, targets)
            losses[index] = self.task.summed_loss(own, targets)
        outputs = ranks.total(outputs).cpu()  # Each rank has filled in its own rows.
        # The loss keeps the arithmetic of release 0.1.0 to the last bit, since it breaks ties for `best`.
        loss = ranks.total(losses.double().sum()).item() / len(split)
        return ScoredSplit(self.task.scores(outputs, split.targets) | {"loss": loss}, outputs, split.targets)
