"""Weights in the layout of a model's authors, as the Hub has those of Swin."""

import re

import pytest
import safetensors.torch
import torch

from normlab.pretrained.converting import convert
from normlab.pretrained.weights import count_misfits
from tests.support.models import stand_in, traced

RENAMED = {
    r"^stem\.": "downsample_layers.0.",
    r"^stages\.(\d)\.downsample\.": r"downsample_layers.\1.",
    r"^stages\.(\d)\.blocks\.": r"stages.\1.",
    r"conv_dw": "dwconv",
    r"mlp\.fc": "pwconv",
    r"^head\.norm": "norm",
    r"^head\.fc": "head",
}


def original_convnext():
    weights = stand_in("test_convnext").state_dict()
    for pattern, replacement in RENAMED.items():
        weights = {re.sub(pattern, replacement, key): tensor for key, tensor in weights.items()}
    return weights


@pytest.mark.slow
def test_an_upload_in_the_original_layout_is_stored_in_timms(api):
    fields = {"name": "mine", "architecture": "timm/Test_ConvNeXt"}

    answer = api.post("/models", data=fields, files={"file": safetensors.torch.save(original_convnext())})

    assert answer.json()["architecture"] == "test_convnext", answer.text
    (file,) = api.service.settings.data_dir.rglob("model.safetensors")
    expected = {key: stand_in("test_convnext").state_dict()[key] for key in traced("test_convnext").tensors}
    torch.testing.assert_close(safetensors.torch.load_file(file), expected, rtol=0, atol=0)


def test_converting_makes_up_no_missing_weight(tmp_path):
    weights = original_convnext()
    del weights["stages.0.0.dwconv.weight"]
    safetensors.torch.save_file(weights, tmp_path / "source")

    convert(tmp_path / "source", tmp_path / "target", traced("test_convnext"))

    assert count_misfits(tmp_path / "target", traced("test_convnext")) == 1
