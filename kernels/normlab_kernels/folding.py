"""Lets `torch.ao.quantization.fuse_modules`, which matches exact classes, fold our batch norms."""

import contextlib
import copy

from torch import nn

from normlab_kernels.batch_norm import BatchNormBase, options_lost_in_stock
from normlab_kernels.conversion import OURS, make_stock


def register() -> None:
    """Beside each entry of PyTorch's table that names a batch norm, add one that names ours."""
    with contextlib.suppress(ImportError):  # the package is deprecated, and ours must outlive it
        from torch.ao.quantization.fuser_method_mappings import _DEFAULT_OP_LIST_TO_FUSER_METHOD as table

        for classes in list(table):
            table.setdefault(tuple(OURS.get(each, each) for each in classes), _fold)


def _fold(is_qat: bool, *modules: nn.Module) -> nn.Module:
    from torch.ao.quantization.fuser_method_mappings import get_fuser_method

    stock = [_stock_twin(each, is_qat) if isinstance(each, BatchNormBase) else each for each in modules]
    folded: nn.Module = get_fuser_method(tuple(map(type, stock)))(is_qat, *stock)
    return folded


def _stock_twin(layer: BatchNormBase, will_train: bool) -> nn.Module:
    lost = options_lost_in_stock(layer)
    if layer.activation or layer.max_pool or (will_train and lost):
        raise ValueError(f"fuse_modules would drop {lost} from {layer}")
    twin = copy.deepcopy(layer, memo={id(parameter): parameter for parameter in layer.parameters()})
    make_stock(twin)
    return twin
