"""The training loop and its parts."""

from os import PathLike
from pathlib import Path

from torch import nn

from normlab_workers.models.weights import restore_network


def load_checkpoint(path: str | PathLike[str]) -> nn.Module:
    """Rebuilds the network in a model.safetensors, on the CPU and in train mode.

    It takes a batch in the data's own units and returns logits or, for regression, a column of predictions.
    Raises ValueError if normlab did not write the file, or a newer version did.
    """
    return restore_network(Path(path)).module
