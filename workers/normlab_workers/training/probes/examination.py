"""The examination of a run's final weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from normlab.diagnosis.measurements import Accuracies, Measurements, Order
from normlab.spec import NetworkPlan, Spec, Training, steps_per_epoch
from normlab_workers.training.probes import sampling
from normlab_workers.training.probes.describing import describe, normalized_together
from normlab_workers.training.probes.estimation import Estimate, accuracy, estimate
from normlab_workers.training.probes.layers import largest_activation, stateful_layers
from normlab_workers.training.probes.observing import is_frozen, shadow_of, use_batch_statistics
from normlab_workers.training.probes.sampling import Samples, Selection


@dataclass(frozen=True)
class Examination:
    measurements: Measurements
    recalibrated: nn.Module | None
    """The final weights with precise statistics, in eval mode; null if no layer learns running statistics."""


@torch.no_grad()
def examine(
    model: nn.Module, spec: Spec, plan: NetworkPlan, train: Samples, val: Samples, order: Tensor, steps: int
) -> Examination:
    """`order` lists the training rows of one epoch, as training took them."""
    samples_trained = steps * spec.training.batch_size // spec.resources.ranks
    limit = sampling.affordable_samples(samples_trained, plan.multiply_adds)
    chunk_size = sampling.chunk_size(largest_activation(plan))
    validation = Selection(val, sampling.shuffled(len(val))[:limit], chunk_size)
    running = accuracy(shadow_of(model), validation)
    layers = stateful_layers(model, plan)
    if not layers:
        scored = Measurements(
            accuracy=Accuracies(running=running), steps=steps, val_samples=len(validation.rows)
        )
        return Examination(scored, None)

    windows = sampling.windows(order, spec.training.batch_size, limit)
    visits = sampling.shuffled(windows.numel())
    precise = estimate(model, Selection(train, windows.flatten()[visits], chunk_size))
    adapted = estimate(model, validation)
    batch_sizes = {layer.name: normalized_together(module, spec) for layer, module in layers}
    measurements = Measurements(
        accuracy=Accuracies(
            running=running,
            precise=accuracy(precise.model, validation),
            batch=_batch_accuracy(model, validation, batch_sizes),
        ),
        adapted_accuracy=adapted.accuracy,
        train_accuracy=precise.accuracy,
        steps=steps,
        last_batch_size=_last_batch_size(spec.training, len(train), steps),
        train_rows=len(train),
        train_samples=windows.numel(),
        val_samples=len(validation.rows),
        layers=[
            describe(layer, module, spec, precise.moments[layer.name], adapted.moments[layer.name])
            for layer, module in layers
        ],
        # Where an epoch is one batch, the order of its rows means nothing.
        order=_order(precise, windows, visits) if len(train) > spec.training.batch_size else None,
    )
    return Examination(
        measurements, None if all(is_frozen(module) for _, module in layers) else precise.model
    )


def _last_batch_size(training: Training, rows: int, steps: int) -> int | None:
    ended_an_epoch = steps % steps_per_epoch(training, rows) == 0
    return (rows % training.batch_size or None) if ended_an_epoch and not training.drop_last else None


def _batch_accuracy(model: nn.Module, validation: Selection, batch_sizes: dict[str, int | None]) -> float:
    """Many small batches go through in one call, as ghost batches."""
    shadow = shadow_of(model)
    use_batch_statistics(shadow, batch_sizes)
    return accuracy(shadow, validation, math.lcm(*(size or 1 for size in batch_sizes.values())))


def _order(precise: Estimate, windows: Tensor, visits: Tensor) -> Order:
    in_training_order = visits.argsort().view(windows.shape)
    labels = precise.labels[in_training_order]
    is_class = labels.unsqueeze(-1) == labels.unique()[: sampling.CHANNELS_FOR_A_MEDIAN]
    return Order(
        window=windows.shape[1],
        dispersion=sampling.dispersion(precise.first_sample_means[in_training_order]),
        class_dispersion=sampling.dispersion(is_class.float()),
    )
