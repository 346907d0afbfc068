"""One function for each layer class of the spec."""

from functools import singledispatch
from typing import Any

from torch import nn

import normlab_kernels as kernels
from normlab.spec import Shape, layers, norms
from normlab_workers.models.network.modules import GlobalAvgPool, RMSNorm


@singledispatch
def build_layer(layer: layers.BaseLayer, shape: Shape) -> nn.Module:
    """The module for a layer whose input, for one sample, has this shape."""
    raise NotImplementedError(f"no builder for the layer type {layer.type}")


def _options(layer: layers.BaseLayer) -> dict[str, Any]:
    """For the layers whose fields are named as their module's arguments."""
    return layer.model_dump(exclude={"type", "name"})


@build_layer.register
def _linear(layer: layers.Linear, shape: Shape) -> nn.Module:
    return nn.Linear(shape[0], layer.output_shape(shape)[0], bias=layer.bias)


@build_layer.register
def _conv(layer: layers.Conv, shape: Shape) -> nn.Module:
    return nn.Conv2d(shape[0], layer.channels, layer.kernel, layer.stride, layer.padding, bias=layer.bias)


@build_layer.register
def _max_pool(layer: layers.MaxPool, shape: Shape) -> nn.Module:
    return nn.MaxPool2d(layer.kernel, layer.stride, layer.padding)


@build_layer.register
def _avg_pool(layer: layers.AvgPool, shape: Shape) -> nn.Module:
    return nn.AvgPool2d(layer.kernel, layer.stride, layer.padding)


@build_layer.register
def _global_avg_pool(layer: layers.GlobalAvgPool, shape: Shape) -> nn.Module:
    return GlobalAvgPool()


@build_layer.register
def _flatten(layer: layers.Flatten, shape: Shape) -> nn.Module:
    return nn.Flatten()


@build_layer.register
def _dropout(layer: layers.Dropout, shape: Shape) -> nn.Module:
    return nn.Dropout(layer.p)


@build_layer.register
def _relu(layer: layers.ReLU, shape: Shape) -> nn.Module:
    return nn.ReLU()


@build_layer.register
def _gelu(layer: layers.GELU, shape: Shape) -> nn.Module:
    return nn.GELU()


@build_layer.register
def _sigmoid(layer: layers.Sigmoid, shape: Shape) -> nn.Module:
    return nn.Sigmoid()


@build_layer.register
def _tanh(layer: layers.Tanh, shape: Shape) -> nn.Module:
    return nn.Tanh()


@build_layer.register
def _batch_norm(layer: norms.BatchNorm, shape: Shape) -> nn.Module:
    module = kernels.BatchNorm2d if len(shape) == 3 else kernels.BatchNorm1d
    return module(shape[0], **_options(layer))


@build_layer.register
def _online_batch_norm(layer: norms.OnlineBatchNorm, shape: Shape) -> nn.Module:
    return kernels.OnlineBatchNorm(shape[0], **_options(layer))


@build_layer.register
def _l2_norm(layer: norms.L2Norm, shape: Shape) -> nn.Module:
    return kernels.L2Norm()


@build_layer.register
def _normalize_scale(layer: norms.NormalizeScale, shape: Shape) -> nn.Module:
    return kernels.NormalizeScale(shape[0], **_options(layer))


@build_layer.register
def _group_norm(layer: norms.GroupNorm, shape: Shape) -> nn.Module:
    return nn.GroupNorm(layer.groups, shape[0], layer.eps, layer.affine)


@build_layer.register
def _layer_norm(layer: norms.LayerNorm, shape: Shape) -> nn.Module:
    # On an image, nn.LayerNorm would learn a weight for each position.
    if len(shape) == 1:
        return nn.LayerNorm(shape[0], layer.eps, layer.affine)
    return nn.GroupNorm(1, shape[0], layer.eps, layer.affine)


@build_layer.register
def _rms_norm(layer: norms.RMSNorm, shape: Shape) -> nn.Module:
    return RMSNorm(shape[0], layer.eps, layer.affine)


@build_layer.register
def _instance_norm(layer: norms.InstanceNorm, shape: Shape) -> nn.Module:
    # The same function and keys as nn.InstanceNorm2d, which would leave the channels-last layout.
    if len(shape) == 1:
        return nn.LayerNorm(shape[0], layer.eps, layer.affine)
    return nn.GroupNorm(shape[0], shape[0], layer.eps, layer.affine)


@build_layer.register
def _no_norm(layer: norms.NoNorm, shape: Shape) -> nn.Module:
    return nn.Identity()
