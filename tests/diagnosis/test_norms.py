"""Norms are found by what they do."""

import torch
from torch import nn
from torch.nn import functional

from normlab.diagnosis.measuring.norms import find_norms


class Calling(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.zeros(shape)) if shape else None

    def forward(self, x):
        return self.function(x) if self.weight is None else self.function(x) * self.weight


def standardized(*dims):
    return lambda x: (x - x.mean(dims, keepdim=True)) / (x.std(dims, keepdim=True) + 1e-5)


def types(*modules):
    found = {norm.module: norm.type for norm in find_norms(nn.Sequential(*modules))}
    return [found.get(module) for module in modules]


def test_the_norms_of_published_models():
    from timm.layers import RmsNorm2d
    from timm.layers.grn import GlobalResponseNorm
    from transformers.activations import NewGELUActivation
    from transformers.models.cohere.modeling_cohere import CohereLayerNorm
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    rms = [LlamaRMSNorm(16).half(), GemmaRMSNorm(16).to("meta"), T5LayerNorm(16), RmsNorm2d(16)]
    assert types(*rms) == ["rms_norm"] * 4
    assert types(CohereLayerNorm(16), OlmoLayerNorm(24)) == ["layer_norm"] * 2
    assert types(NewGELUActivation(), GlobalResponseNorm(16)) == [None] * 2


def test_hand_written_norms_are_told_apart_by_the_values_that_they_cover():
    assert types(
        Calling(standardized(-1), 8),
        Calling(standardized(1), 8, 1, 1),
        Calling(standardized(2, 3)),
        Calling(standardized(1, 2), 8, 1),
        Calling(lambda x: functional.batch_norm(x, None, None, training=True), 8),
    ) == ["layer_norm", "layer_norm", "instance_norm", "group_norm", "batch_norm"]


def test_other_layers_are_no_norms_and_trying_them_leaves_no_trace():
    functions = [torch.tanh, torch.sign, torch.zeros_like, functional.dropout, lambda x: x.softmax(-1)]
    modules, calls = [Calling(function) for function in functions], []
    modules[0].register_forward_pre_hook(lambda *_: calls.append(1))
    before = torch.get_rng_state()

    assert types(*modules) == [None] * 5
    assert torch.equal(torch.get_rng_state(), before)
    assert not calls
