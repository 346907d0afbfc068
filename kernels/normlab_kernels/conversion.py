"""Swaps the batch norms into a model that was built with PyTorch's."""

from torch import nn

from normlab_kernels.batch_norm import BatchNorm1d, BatchNorm2d
from normlab_kernels.buffers import is_half

# Exact types: a subclass may compute something else.
_REPLACEMENTS: dict[type[nn.Module], type[BatchNorm1d | BatchNorm2d]] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
}


def convert(model: nn.Module, *, statistics_group_size: int | None = None) -> nn.Module:
    """Replace every `nn.BatchNorm1d` and `nn.BatchNorm2d` in place, and return the model.

    The new layers hold the same parameters, so an optimizer made earlier goes on working, and a layer
    that was used in two places still is. Hooks on the old layers are not carried over.
    `statistics_group_size`, where given, also applies to the layers that are this package's already.
    """
    converted: dict[nn.Module, nn.Module] = {}

    def visit(module: nn.Module) -> nn.Module:
        if module in converted:
            return converted[module]
        if isinstance(module, BatchNorm1d | BatchNorm2d):
            if statistics_group_size is not None:
                module.statistics_group_size = _checked(statistics_group_size, module)
            converted[module] = module
        elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and type(module) in _REPLACEMENTS:
            converted[module] = _replacement(
                module, 1 if statistics_group_size is None else statistics_group_size
            )
        else:
            converted[module] = module
            # named_children() would skip the second use of a shared layer.
            for name, child in module._modules.items():
                if child is not None:
                    module._modules[name] = visit(child)
        return converted[module]

    return visit(model)


def _checked(size: int, layer: BatchNorm1d | BatchNorm2d) -> int:
    """The constructor knows which sizes are valid, and that ghost batches rule them out."""
    type(layer)(1, statistics_group_size=size, ghost_batch_size=layer.ghost_batch_size)
    return size


def _replacement(old: nn.BatchNorm1d | nn.BatchNorm2d, statistics_group_size: int) -> nn.Module:
    new = _REPLACEMENTS[type(old)](
        old.num_features,
        old.eps,
        old.momentum,
        old.affine,
        old.track_running_stats,
        statistics_group_size=statistics_group_size,
    )
    new.weight, new.bias = old.weight, old.bias
    for name, buffer in old._buffers.items():
        new.register_buffer(name, buffer.float() if buffer is not None and is_half(buffer) else buffer)
    return new.train(old.training)
