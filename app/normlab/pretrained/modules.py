"""timm's modules for an architecture. Tracing and training both make them here, so they agree."""

from typing import Any

import timm
from timm.layers.norm_act import BatchNormAct2d
from torch import nn

# Exact classes: a subclass may compute something else.
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, BatchNormAct2d)


def create(name: str, own_size: int | None, outputs: int) -> Any:
    """With random weights. Some architectures size their position embeddings by `own_size`."""
    overlay = {"input_size": (3, own_size, own_size)} if own_size else None
    return timm.create_model(name, pretrained=False, pretrained_cfg_overlay=overlay, num_classes=outputs)


def has_fixed_size(model: Any) -> bool:
    return bool(model.pretrained_cfg.get("fixed_input_size"))


def resize(model: Any, present_size: int, size: int) -> None:
    """Resamples the weights that are tied to the image's size, as a ViT's position embedding is."""
    if size != present_size and has_fixed_size(model):
        model.set_input_size(img_size=(size, size))
