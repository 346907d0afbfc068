"""Folds the add, the ReLU and the max pool after a batch norm into its kernel, and a group norm's ReLU.

`convert(fuse=True)` is for models that others wrote. It leaves every layer in place, and so folds no pool and
nothing across a block's end: a step of `convnet` takes 16% longer with it (`benchmarks.stock_parts`).
"""

from torch import nn

from normlab.spec.modules import ResidualBlock
from normlab_kernels import BatchNorm1d, BatchNorm2d, GroupNorm, OnlineBatchNorm

FusingNorm = BatchNorm1d | BatchNorm2d | OnlineBatchNorm


def fuse(layers: nn.Sequential) -> None:
    """A folded layer leaves an `Identity` in its place, so that no key changes."""
    norm: FusingNorm | None = None
    for index, layer in enumerate(list(layers)):
        if index and isinstance(layer, nn.ReLU) and isinstance(before := layers[index - 1], GroupNorm):
            before.activation, layers[index] = "relu", nn.Identity()
        elif norm is not None and _fold(norm, layer):
            layers[index] = nn.Identity()
        elif isinstance(layer, ResidualBlock):
            norm = _fuse_block(layer)
        else:
            norm = layer if isinstance(layer, FusingNorm) else None


def _fuse_block(block: ResidualBlock) -> FusingNorm | None:
    """The norm that now gives the block's output, if there is one."""
    fuse(block.body)
    last = block.body[-1]
    if not isinstance(last, FusingNorm):
        return None
    block.norm_adds = True
    return last


def _fold(norm: FusingNorm, layer: nn.Module) -> bool:
    if isinstance(layer, nn.ReLU):
        norm.activation = "relu"  # also after a folded pool, with which it commutes
        return True
    if isinstance(norm, BatchNorm2d) and not norm.max_pool and _halves(layer):
        norm.max_pool = True
        return True
    return False


def _halves(layer: nn.Module) -> bool:
    return isinstance(layer, nn.MaxPool2d) and (layer.kernel_size, layer.stride, layer.padding) == (2, 2, 0)
