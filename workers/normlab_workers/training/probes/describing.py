"""One layer's measurements, in the form that is stored."""

from normlab.diagnosis.measurements import Averaging, LayerMeasurements
from normlab.probes.moments import ChannelMoments
from normlab.spec import Spec
from normlab_kernels import OnlineBatchNorm
from normlab_workers.training.probes.layers import NormLayer
from normlab_workers.training.probes.observing import StatefulNorm, is_frozen


def describe(
    layer: NormLayer,
    module: StatefulNorm,
    spec: Spec,
    train: ChannelMoments,
    val: ChannelMoments | None = None,
) -> LayerMeasurements:
    return LayerMeasurements(
        layer=layer.name,
        place=layer.place,
        dropouts=list(layer.dropouts),
        eps=module.eps,
        frozen=is_frozen(module),
        averaging=_averaging(module, spec),
        batch_size=normalized_together(module, spec),
        ghost_batches=getattr(module, "ghost_batch_size", None) is not None,
        positions=train.positions,
        weight=None if module.weight is None else module.weight.tolist(),
        bias=None if module.bias is None else module.bias.tolist(),
        rectified=module.activation == "relu",
        running_mean=module.get_buffer("running_mean").tolist(),
        running_var=module.get_buffer("running_var").tolist(),
        true_mean=train.mean.float().tolist(),
        true_var=train.variance.float().tolist(),
        val_mean=None if val is None else val.mean.float().tolist(),
        val_var=None if val is None else val.variance.float().tolist(),
        mean_spread=train.mean_spread,
        variance_spread=train.variance_spread,
    )


def normalized_together(module: StatefulNorm, spec: Spec) -> int | None:
    if isinstance(module, OnlineBatchNorm) or module.frozen:
        return None
    if module.ghost_batch_size is not None:
        return module.ghost_batch_size
    ranks = spec.resources.ranks
    return max(spec.training.batch_size * (module.statistics_group_size or ranks) // ranks, 1)


def _averaging(module: StatefulNorm, spec: Spec) -> Averaging:
    batches = int(module.get_buffer("num_batches_tracked"))
    if isinstance(module, OnlineBatchNorm):
        samples = batches * max(spec.training.batch_size // spec.resources.ranks, 1)
        return Averaging(
            momentum=module.momentum,
            updates=samples,
            samples_per_update=1,
            initial_variance=1,
            tracks_variance=module.track_variance,
        )
    # Without a momentum the layer takes the plain mean of all batches.
    momentum = 1 / max(batches, 1) if module.momentum is None else module.momentum
    return Averaging(
        momentum=0 if module.frozen else momentum,
        updates=batches,
        # Ghost batches and ranks are averaged, so all of a batch goes into the running values.
        samples_per_update=spec.training.batch_size,
        initial_variance=0 if module.momentum is None and batches else module.initial_variance,
    )
