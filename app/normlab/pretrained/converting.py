"""Brings weights from the layout of a model's authors, or of an older timm, to that of today's timm."""

import sys
from pathlib import Path
from unittest import mock

import timm
from safetensors.torch import load_file, save_file
from torch import nn

from normlab.spec.architecture import Architecture


def convert(source: Path, target: Path, architecture: Architecture) -> None:
    """Each family has a filter of its own, such as `checkpoint_filter_fn`, which only loading calls."""
    size = architecture.image_size
    overlay = {"state_dict": load_file(source), "input_size": (3, size, size)}
    # What timm would load, and not the loaded model, in which a missing key would have a random value.
    with mock.patch.object(nn.Module, "load_state_dict") as load:
        timm.create_model(architecture.name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=1)
    filtered = load.call_args.args[0]
    save_file({key: tensor.contiguous().clone() for key, tensor in filtered.items()}, target)


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]), Architecture.model_validate_json(sys.stdin.buffer.read()))
