"""The families of networks. Each makes a whole network from a few numbers."""

from normlab.spec.presets.base import PRESETS, Preset
from normlab.spec.presets.mlp import MLP

# isort: split
from normlab.spec.presets.images import ConvNet, ResNet

__all__ = ["DEFAULT_PRESETS", "MLP", "PRESETS", "ConvNet", "Preset", "ResNet"]

DEFAULT_PRESETS = {
    "table": "mlp",
    "image": "convnet",
    "text": "transformer",
    "signal": "fcn",
    "series": "mlp",
}
"""By the kind of data."""
