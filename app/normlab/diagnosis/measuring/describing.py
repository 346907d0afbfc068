"""One layer's measurements, in the form that is stored."""

from normlab.diagnosis.measurements import Averaging, LayerMeasurements
from normlab.diagnosis.measuring.moments import ChannelMoments
from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.measuring.splits import Regime

_MANY_UPDATES = 10**6


def describe(
    norm: Norm, frozen: bool, regime: Regime, train: ChannelMoments, val: ChannelMoments | None = None
) -> LayerMeasurements:
    def variance(moments: ChannelMoments) -> list[float]:
        kept = moments.variance_within_samples if norm.type == "instance_norm" else moments.variance
        return kept.float().tolist()

    weight, bias = norm.tensor("weight"), norm.tensor("bias")
    running_mean, running_var = norm.statistics
    return LayerMeasurements(
        layer=norm.name,
        place=norm.name,
        dropouts=[],
        eps=norm.eps,
        frozen=frozen,
        averaging=_averaging(norm, frozen, regime),
        batch_size=None if frozen else norm.normalized_together(regime.batch_size, regime.ranks),
        is_instance_norm=norm.type == "instance_norm",
        ghost_batches=getattr(norm.module, "ghost_batch_size", None) is not None,
        positions=train.positions,
        weight=None if weight is None else weight.flatten().tolist(),
        bias=None if bias is None else bias.flatten().tolist(),
        rectified=getattr(norm.module, "activation", None) == "relu",
        running_mean=running_mean.tolist(),
        running_var=running_var.tolist(),
        true_mean=train.mean.float().tolist(),
        true_var=variance(train),
        val_mean=None if val is None else val.mean.float().tolist(),
        val_var=None if val is None else variance(val),
        mean_spread=train.mean_spread,
        variance_spread=train.variance_spread,
    )


def _averaging(norm: Norm, frozen: bool, regime: Regime) -> Averaging:
    module, momentum = norm.module, getattr(norm.module, "momentum", 0)
    batches = _updates(norm)
    if norm.type == "online_batch_norm":
        return Averaging(
            momentum=momentum,
            updates=batches * max(regime.batch_size // regime.ranks, 1),
            samples_per_update=1,
            initial_variance=1,
            tracks_variance=getattr(module, "track_variance", True),
        )
    is_cumulative = momentum is None  # The layer then takes the plain mean of all batches.
    is_updated = not frozen and getattr(module, "track_running_stats", True)
    return Averaging(
        momentum=(1 / max(batches, 1) if is_cumulative else momentum) if is_updated else 0,
        updates=batches,
        # Ghost batches and ranks are averaged, so all of a batch goes into the running values.
        samples_per_update=regime.batch_size,
        initial_variance=0 if is_cumulative and batches else getattr(module, "initial_variance", 1),
    )


def _updates(norm: Norm) -> int:
    """Instance norms and many published weights count none, though their statistics have long moved."""
    counter = norm.tensor("num_batches_tracked")
    if counted := 0 if counter is None else int(counter):
        return counted
    return _MANY_UPDATES if bool(norm.statistics[0].any()) else 0
