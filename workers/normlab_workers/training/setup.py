"""What stays the same from a run's first step to its last: its spec, data, network plan and task."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from normlab.datasets.folds import fold_of
from normlab.datasets.format import PreparedDataset, open_dataset
from normlab.scores.metrics import LOSS, Metric
from normlab.spec import Spec, plan_network, total_steps
from normlab.spec.tasks import Task, task_of
from normlab_workers.models.inputs import resizing_for
from normlab_workers.models.table_input import with_quantiles
from normlab_workers.protocol import Train
from normlab_workers.runtime.failures import CannotTrain
from normlab_workers.training.data.batches import Batches
from normlab_workers.training.data.samples import DeviceSplit
from normlab_workers.training.data.windows import in_windows
from normlab_workers.training.ranks.group import Ranks


@dataclass(frozen=True)
class ScoredSplit:
    loss: float
    outputs: Tensor
    """As the task condenses them. They and the targets are on the CPU, with a row for each sample."""
    targets: Tensor
    task: Task
    """With the thresholds that give the scores."""

    @cached_property
    def scores(self) -> dict[str, float]:
        return self.task.scores(self.outputs, self.targets) | {LOSS.name: self.loss}

    def score(self, metric: Metric) -> float:
        """Far quicker than all of them, for which the samples are sorted by each class."""
        return self.loss if metric == LOSS else self.task.score(self.outputs, self.targets, metric)


class Setup:
    def __init__(self, command: Train, device: torch.device) -> None:
        self.spec, self.device, self.first_weights = command.spec, device, command.first_weights
        stored = open_dataset(command.dataset_folder)
        facts = (
            stored.manifest.facts().in_folds(self.spec.training.folds).in_windows(self.spec.network.context)
        )
        self.plan = plan_network(self.spec.network, facts, architecture=command.architecture)
        stored = with_quantiles(stored, self.plan.input_norm)
        self.dataset = in_windows(_own_fold(stored, self.spec), self.plan.context)
        # From the stored splits, so that the runs on all folds have the same loss.
        self.task = task_of(facts)(facts, self.spec.training, stored.train.y, device)
        self.total_steps = total_steps(self.spec.training, facts.train_rows)
        self.resizing = resizing_for(self.plan, self.dataset.manifest)
        self.batches = Batches(DeviceSplit(self.dataset.train, device, self.resizing), self.spec)
        self.val = DeviceSplit(self.dataset.val, device, self.resizing)
        self.val_baseline = self.task.baseline(self.val.targets)
        self._evaluation_batch_size = self.plan.evaluation_batch_size(self.spec.training.batch_size)
        if (metric := self.task.metric).name not in self.val_baseline:
            raise CannotTrain(
                f"training.metric is {metric.name}, which the validation split leaves undefined: all of its "
                f"{len(self.val):,} labels are the same. Choose another metric, or add more data."
            )

    def with_thresholds(self, thresholds: list[float] | None) -> "Setup":
        setup = copy.copy(self)
        setup.task = self.task.with_thresholds(thresholds)
        return setup

    def evaluate(
        self, model: nn.Module, split: DeviceSplit, ranks: Ranks, check_stop: Callable[[], None]
    ) -> ScoredSplit:
        """Always in float32, as the exported model runs. Leaves the model in eval mode."""
        return self.score(model.eval(), split, ranks, check_stop)

    @torch.no_grad()
    def score(
        self,
        model: Callable[[Tensor], Tensor],
        split: DeviceSplit,
        ranks: Ranks,
        check_stop: Callable[[], None],
    ) -> ScoredSplit:
        """The validation split tunes its own thresholds. Any other is scored with this setup's."""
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
        loss = ranks.total(losses.double().sum()).item() / len(split)
        task = self.task.tuned(outputs, split.targets) if split is self.val else self.task
        return ScoredSplit(loss, outputs, split.targets, task)


def _own_fold(dataset: PreparedDataset, spec: Spec) -> PreparedDataset:
    """With the stored manifest, so that the runs on all folds have the same scaling."""
    if (count := spec.training.folds) is None:
        return dataset
    try:
        fold = fold_of(dataset, spec.seeds[0] % count, count)
    except ValueError as error:
        raise CannotTrain(f"{error} Lower training.folds.") from None
    if len(fold.train) < spec.training.batch_size:
        raise CannotTrain(
            f"This run's fold has {len(fold.train):,} rows to train on and {len(fold.val):,} to validate on, "
            "since related rows stay together. Lower training.folds or training.batch_size."
        )
    return replace(fold, manifest=dataset.manifest)
