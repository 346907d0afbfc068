"""Warnings: what a spec alone reveals about a run that will train, but probably not as meant."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from normlab.errors import Fault
from normlab.scores.metrics import ACCURACY, is_imbalanced
from normlab.spec.facts import DataFacts
from normlab.spec.layers import Conv, Linear
from normlab.spec.model import Spec
from normlab.spec.network_plan import NORM_PLACE, NetworkPlan
from normlab.spec.norms import BaseNorm, BatchNorm, OnlineBatchNorm, complement
from normlab.spec.short_names import shorten
from normlab.spec.sources import Source, source_warnings
from normlab.spec.training import total_steps

_DECAY_LIKE = 0.5
_STALE_SHARE = 0.05
_TINY_BATCH = 8
_UNEVEN_STEPS = 3


def run_warnings(spec: Spec, source: Source, network: NetworkPlan, facts: DataFacts) -> Iterator[Fault]:
    yield from source_warnings(source, network, facts)
    layers = {planned.options_place: planned for planned in network.walk()}
    if NORM_PLACE not in layers and spec.network.norm != BatchNorm():
        reason = "this model has no batch norm" if source.model else "no layer is a slot; add {type: norm}"
        yield Fault(place=NORM_PLACE, message=f"has no effect, since {reason}")
    trained = source.trained_statistics(network)
    steps = total_steps(spec.training, facts.train_rows)
    follows_batches = False
    for place, planned in layers.items():
        layer, is_trained = planned.layer, planned.name in trained
        if isinstance(layer, OnlineBatchNorm):
            samples = steps * (spec.training.batch_size // spec.resources.world_size)
            yield from _momentum_warnings(place, layer.momentum, samples, "sample", is_trained)
        elif isinstance(layer, BatchNorm) and layer.frozen and not is_trained:
            yield Fault(
                place=f"{place}.frozen",
                message="would freeze statistics that were never trained, so the layer would normalize "
                "nothing; start from trained ones with network.pretrained or network.start_from",
            )
        elif isinstance(layer, BatchNorm) and layer.track_running_stats and not layer.frozen:
            follows_batches = True
            if layer.momentum is not None:
                yield from _momentum_warnings(place, layer.momentum, steps, "step", is_trained)
    yield from _bias_warnings(spec, network)
    if follows_batches:
        yield from _last_batch_warnings(spec, facts, steps)
    if spec.training.metric == ACCURACY.name and facts.kind != "text" and is_imbalanced(facts.class_counts):
        yield _imbalance_warning(facts)


def _bias_warnings(spec: Spec, network: NetworkPlan) -> Iterator[Fault]:
    """The harm builds up from layer to layer, so a single bias passes."""
    biased = [
        (before, norm.layer)
        for before, norm in itertools.pairwise(network.walk())
        if isinstance(before.layer, Conv | Linear)
        and before.layer.bias
        and isinstance(norm.layer, BaseNorm)
        and norm.layer.suffers_from_bias
    ]
    if len(biased) < 2:
        return
    before, norm = biased[1]
    option = "shortcut_bias" if before.name.endswith(".shortcut.0") else "bias"
    yield Fault(
        place=f"{before.place}.{option}",
        message=f"{norm.type} subtracts no mean, so a bias before it can drown the input and keep the "
        f"network at chance; set {option}: {'auto' if spec.network.preset else 'false'}",
    )


def _imbalance_warning(facts: DataFacts) -> Fault:
    counts = facts.class_counts
    rarest = shorten(facts.class_names[counts.index(min(counts))])
    share = min(counts) / sum(counts)
    return Fault(
        place="training.metric",
        message=f"the classes are imbalanced: '{rarest}' is {100 * share:.2g}% of the rows, so a model that "
        f"never predicts it can still reach {1 - share:.1%} accuracy; remove it, and the default suits them",
    )


def _momentum_warnings(
    place: str, momentum: float, updates: int, unit: str, is_trained: bool
) -> Iterator[Fault]:
    if momentum > _DECAY_LIKE:
        cure = f"write decay: {momentum}, which is momentum: {complement(momentum)}"
        yield Fault(
            place=f"{place}.momentum",
            message=f"momentum {momentum} weights the new value, so the running statistics will follow the "
            f"last {unit} alone; "
            + (f"if you mean the momentum of Keras or LBANN, {cure}" if momentum < 1 else "use a small one"),
        )
    elif (share := (1 - momentum) ** updates) > _STALE_SHARE and not is_trained:
        enough = -math.expm1(math.log(_STALE_SHARE / 50) / updates)
        cure = (
            f"use momentum: {enough:.2g}, or train for longer" if enough < _DECAY_LIKE else "train for longer"
        )
        yield Fault(
            place=f"{place}.momentum",
            message=f"after {updates:,} {unit}s at momentum {momentum}, the running statistics are still "
            f"{share:.0%} their initial values, so eval mode will be off; {cure}",
        )


def _last_batch_warnings(spec: Spec, facts: DataFacts, steps: int) -> Iterator[Fault]:
    training = spec.training
    full, last = divmod(facts.train_rows, training.batch_size)
    if not training.drop_last and steps > full and 0 < last <= min(_TINY_BATCH, training.batch_size // 2):
        yield Fault(
            place="training.drop_last",
            message=f"the last batch of each epoch has only {last} of {training.batch_size} samples, and its "
            "noisy statistics enter the running values at full weight; set drop_last to true",
        )


def uneven_steps_warning(runs: Sequence[tuple[Spec, int]]) -> Fault | None:
    """Takes each sweep point's spec and its number of steps."""
    comparable = defaultdict(list)
    for spec, steps in runs:
        # A learning rate that follows the batch size makes up for the missing steps.
        if spec.training.epochs is not None and spec.training.optimizer.base_batch_size is None:
            comparable[spec.dataset, spec.training.epochs].append((steps, spec.training.batch_size))
    for lengths in comparable.values():
        (fewest, large), (most, small) = min(lengths), max(lengths)
        if most >= _UNEVEN_STEPS * fewest:
            return Fault(
                place="training.epochs",
                message=f"the same epochs give batch size {small} {most:,} steps and batch size {large} only "
                f"{fewest:,}; set training.steps instead to compare them after equally many updates, or "
                "training.optimizer.base_batch_size to scale the learning rate with the batch",
            )
    return None
