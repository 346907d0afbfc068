"""`convert` on the layer norms and RMS norms of other libraries."""

import copy
import pickle

import pytest
import timm.layers
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from normlab_kernels import convert, cpu, revert, use_backend
from tests.kernels.contract.harness import randomized

WIDTH = 48


class Own(nn.Module):
    """A layer norm whose names give nothing away."""

    def __init__(self, width):
        super().__init__()
        self.beta, self.g = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.ones(width))

    def forward(self, x):
        return nn.functional.layer_norm(x, self.g.shape, self.g, self.beta, 1e-6)


class GatedRMSNorm(LlamaRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate.sigmoid())


class EpsOutsideRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class DetachedRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x * (x.detach().square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()


class DroppingLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.1, self.training)


@pytest.fixture(autouse=True)
def _seeded_and_on_the_kernels():
    torch.manual_seed(0)
    with use_backend(cpu):
        yield


def step(layer, x, *others):
    x = x.detach().requires_grad_()
    y = layer(x, *others)
    grad = torch.linspace(-1, 1, y.numel()).view(y.shape).sin().to(y.dtype)
    return y, y.stride(), torch.autograd.grad(y, [x, *layer.parameters()], grad)


def runs_our_kernel(y):
    node = y.grad_fn
    return "RowNorm" in node.name() or "RowNorm" in node.next_functions[0][0].name()


@pytest.mark.parametrize(
    "make",
    [
        *(LlamaRMSNorm, GemmaRMSNorm, Olmo2RMSNorm, T5LayerNorm, CohereLayerNorm, OlmoLayerNorm, Own),
        *(timm.layers.LayerNorm, timm.layers.RmsNorm, timm.layers.LayerNorm2d, timm.layers.RmsNorm2d),
    ],
)
def test_a_recognized_norm_keeps_its_class_its_state_and_its_results(make):
    original = randomized(make(WIDTH))
    layer = pickle.loads(pickle.dumps(convert(copy.deepcopy(original))))
    x = torch.randn(2, 3, 5, WIDTH) * torch.logspace(-4, 1, 5)[:, None]
    x = x.movedim(-1, 1) if make.__name__.endswith("2d") else x

    assert (isinstance(layer, make), type(layer).__name__) == (True, make.__name__)
    assert_close(layer.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert runs_our_kernel(step(layer, x)[0])
    for each in (x, x.transpose(0, 2), x.contiguous()):
        assert_close(step(layer, each), step(original, each), rtol=1e-4, atol=2e-3)
    assert type(revert(layer)) is make


@pytest.mark.parametrize("make", [LlamaRMSNorm, GemmaRMSNorm, Olmo2RMSNorm])
def test_half_precision_is_rounded_where_the_original_rounds_it(make):
    original = randomized(make(WIDTH)).bfloat16()
    layer, x = convert(copy.deepcopy(original)), torch.randn(64, WIDTH).bfloat16()
    assert runs_our_kernel(layer(x))
    assert (layer(x) == original(x)).float().mean() > 0.995  # rounding elsewhere would change a quarter


def test_calls_that_were_not_probed_go_to_the_original():
    original = randomized(GatedRMSNorm(WIDTH))
    layer, (x, gate) = convert(copy.deepcopy(original)), torch.randn(2, 4, WIDTH)
    assert runs_our_kernel(layer(x))
    for arguments in ((x, gate), (x.bfloat16(),), (x.double(),)):
        assert_close(layer(*arguments), original(*arguments), rtol=0, atol=0)


def test_a_norm_that_computes_something_else_is_left_and_named():
    kinds = (EpsOutsideRMSNorm, DetachedRMSNorm, DroppingLayerNorm)
    model, state = nn.ModuleList(kind(WIDTH) for kind in kinds), torch.get_rng_state()
    with pytest.warns(UserWarning, match="convert left these layers") as caught:
        convert(model.eval())
    assert str(caught[0].message).splitlines()[1:] == [
        f"  {kind.__name__} was not found to compute a plain layer norm or RMS norm: {index}"
        for index, kind in enumerate(kinds)
    ]
    assert tuple(type(layer) for layer in model) == kinds
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
def test_a_recognized_norm_is_exported_compiled_and_scripted_as_the_original():
    model, x = convert(nn.Sequential(randomized(timm.layers.LayerNorm(WIDTH)))), torch.randn(3, WIDTH)
    expected = model(x)
    assert_close(torch.export.export(model, (x,)).module()(x), expected)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
    assert_close(torch.jit.script(model)(x), expected)


def test_a_small_qwen_trains_as_before():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
    config = transformers.Qwen3Config(vocab_size=50, num_attention_heads=2, num_key_value_heads=1, **sizes)
    original, tokens = transformers.Qwen3ForCausalLM(config), torch.randint(50, (2, 9))
    model = convert(copy.deepcopy(original))
    for each in (model, original):
        each(tokens, labels=tokens).loss.backward()
    assert runs_our_kernel(model.model.layers[0].self_attn.q_norm(torch.randn(3, 16)))
    assert_close(*({name: each.grad for name, each in one.named_parameters()} for one in (model, original)))
