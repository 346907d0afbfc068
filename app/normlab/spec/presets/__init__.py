"""The families of networks. Each makes a whole network from a few numbers."""

# isort: off
from normlab.spec.presets.base import PRESETS, Preset
from normlab.spec.presets.mlp import MLP
from normlab.spec.presets.images import ConvNet, ResNet
from normlab.spec.presets.signals import FCN
from normlab.spec.presets.transformer import Transformer
# isort: on

__all__ = ["FCN", "MLP", "PRESETS", "ConvNet", "Preset", "ResNet", "Transformer"]
