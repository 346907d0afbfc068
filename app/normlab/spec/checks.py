"""Refusals that take the network, the training options and the data together."""

import math
from collections.abc import Iterator

from normlab.errors import Fault
from normlab.spec.base import INT32_MAX
from normlab.spec.facts import DataFacts
from normlab.spec.model import Spec
from normlab.spec.network_plan import NetworkPlan, PlannedLayer
from normlab.spec.norms import BaseNorm, BatchNorm, OnlineBatchNorm
from normlab.spec.tasks import task_of
from normlab.spec.training import total_steps


def find_faults(spec: Spec, network: NetworkPlan, facts: DataFacts) -> Iterator[Fault]:
    yield from training_faults(spec, facts)
    if not any(_batch_faults(spec, facts)):
        for planned in network.walk():
            if isinstance(planned.layer, BaseNorm) and (obstacle := _obstacle(planned, planned.layer, facts)):
                yield Fault(place=planned.options_place, message=f"{planned.layer.type} {obstacle}")
                return
            if isinstance(planned.layer, BatchNorm):
                yield from _batch_norm_faults(spec, planned, planned.layer)


def _obstacle(planned: PlannedLayer, norm: BaseNorm, facts: DataFacts) -> str | None:
    if facts.kind == "text" and norm.mixes_samples:
        return (
            "takes statistics across positions, so a position could see later ones, and the model would not "
            "be causal; use layer_norm or rms_norm"
        )
    if (
        facts.has_padding
        and isinstance(norm, OnlineBatchNorm)
        and (planned.input_shape[1:] or planned.rows > 1)
    ):
        return "takes no mask, so it would count the padding of the shorter signals; use batch_norm"
    if planned.rows > 1 and isinstance(norm, BatchNorm) and norm.ghost_batch_size:
        return "works on tokens here, which ghost batches would cut apart; remove ghost_batch_size"
    return None


def training_faults(spec: Spec, facts: DataFacts) -> Iterator[Fault]:
    """Those that any network would have."""
    if facts.kind == "text" and (faults := list(_text_faults(spec, facts))):
        yield from faults
        return
    yield from list(_batch_faults(spec, facts)) or _length_faults(spec, facts)
    yield from _augmentation_faults(spec, facts)
    yield from task_of(facts).faults(spec.training, facts)
    if spec.training.folds and (obstacle := obstacle_to_folds(facts)):
        yield Fault(place="training.folds", message=obstacle)


def obstacle_to_folds(facts: DataFacts) -> str | None:
    """Why this data cannot be cross-validated, if it cannot. `facts` has the sizes of one fold."""
    if facts.kind not in ("table", "signal"):
        return f"needs a table or signals, and the data is {facts.described}; remove it"
    if facts.split_by == "time":
        return "would train on later rows than it validates on, and this table is split by time; remove it"
    if facts.groups is not None and facts.groups < facts.folds:
        return f"are more than the {facts.groups} groups of the train and validation splits; use fewer"
    if not facts.val_rows:
        return f"are more than the {facts.train_rows} rows of the train and validation splits; use fewer"
    return None


def _text_faults(spec: Spec, facts: DataFacts) -> Iterator[Fault]:
    """`facts` counts windows."""
    if not min(facts.train_rows, facts.val_rows, facts.held_out_rows - facts.val_rows):
        message = "is longer than a split of this text; use a shorter one, or more text"
        yield Fault(place="network.preset.context", message=message)
    if not spec.training.shuffle:
        yield Fault(
            place="training.shuffle", message="a text's windows are always drawn at random; remove it"
        )


def _batch_faults(spec: Spec, facts: DataFacts) -> Iterator[Fault]:
    batch_size, ranks = spec.training.batch_size, spec.resources.world_size
    if batch_size > facts.train_rows:
        yield Fault(
            place="training.batch_size",
            message=f"{batch_size} is more than the {facts.train_rows} samples of the train split; "
            f"use at most {facts.train_rows}",
        )
    if ranks > batch_size:
        yield Fault(
            place="resources.ranks",
            message=f"{ranks} ranks cannot share a batch of {batch_size}; training.batch_size counts all "
            "ranks, so raise it or use fewer ranks",
        )


def _length_faults(spec: Spec, facts: DataFacts) -> Iterator[Fault]:
    steps = total_steps(spec.training, facts.train_rows)
    if steps > INT32_MAX:
        yield Fault(place="training.epochs", message=f"makes {steps:,} steps; a run may have {INT32_MAX:,}")
    if spec.training.warmup_steps >= steps:
        yield Fault(
            place="training.warmup_steps",
            message=f"the warm-up would take all {steps} steps of the run; shorten it, or train for longer",
        )


def _augmentation_faults(spec: Spec, facts: DataFacts) -> Iterator[Fault]:
    crop = spec.training.random_crop
    if facts.kind != "image":
        for name in ("random_crop", "random_resized_crop", "random_horizontal_flip"):
            if getattr(spec.training, name) is not None:
                yield Fault(
                    place=f"training.{name}",
                    message=f"needs images, and the data is {facts.described}; remove it",
                )
    elif crop is not None and crop.padding >= (side := min(facts.features[1:])):
        yield Fault(
            place="training.random_crop.padding",
            message=f"a crop could miss an image of {side} pixels altogether; use less than {side}",
        )


def _batch_norm_faults(spec: Spec, planned: PlannedLayer, norm: BatchNorm) -> Iterator[Fault]:
    batch_size, ranks = spec.training.batch_size, spec.resources.world_size
    ghost, sharing = norm.ghost_batch_size, norm.statistics_group_size or ranks
    if ranks % sharing:
        yield Fault(
            place=f"{planned.options_place}.statistics_group_size",
            message=f"{sharing} does not divide the {ranks} ranks; use a divisor, or 0 for all",
        )
        return
    if ghost is not None and not spec.training.drop_last:
        yield Fault(
            place=f"{planned.options_place}.ghost_batch_size",
            message="cannot divide a short last batch; set training.drop_last to true",
        )
    if ghost is not None and batch_size % (ghost * ranks):
        batch = f"the batch of {batch_size}" + (f" over {ranks} ranks" if ranks > 1 else "")
        yield Fault(
            place=f"{planned.options_place}.ghost_batch_size",
            message=f"{ghost} does not divide {batch}; make batch_size a multiple of {ghost * ranks}",
        )
    samples = ghost or _smallest_share(batch_size, ranks, sharing)
    if samples * planned.rows * math.prod(planned.input_shape[1:]) == 1 and not norm.frozen:
        more = "a larger ghost_batch_size" if ghost else "a larger batch"
        shared = ", or statistics_group_size: 0" if ranks > 1 and not ghost else ""
        yield Fault(
            place=planned.place,
            message="batch_norm would see one value for each channel, which has no variance; "
            f"use online_batch_norm or group_norm, or {more}{shared}",
        )


def _smallest_share(batch_size: int, ranks: int, sharing: int) -> int:
    """The samples of the last `sharing` ranks. The first ranks take what does not divide evenly."""
    each, extra = divmod(batch_size, ranks)
    return each * sharing + max(0, extra - (ranks - sharing))
