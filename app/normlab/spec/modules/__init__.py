"""The modules that torch.nn has no class for. Only they import torch here, so reach them by `lazy`."""

from normlab.spec.modules.blocks import GlobalAvgPool, ResidualBlock
from normlab.spec.modules.signals import SignalAvgPool, SignalConv, SignalMaxPool
from normlab.spec.modules.transformer import Attention, Encoder, Sublayer, TokenEmbedding, TokenHead

__all__ = [
    "Attention",
    "Encoder",
    "GlobalAvgPool",
    "ResidualBlock",
    "SignalAvgPool",
    "SignalConv",
    "SignalMaxPool",
    "Sublayer",
    "TokenEmbedding",
    "TokenHead",
]
