"""`swap_norms` on models that others wrote."""

import copy
import pickle

import pytest
import timm
import timm.layers
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.mamba2.modeling_mamba2 import Mamba2RMSNormGated

import normlab_kernels as kernels
from normlab.spec.norms import NORMS
from normlab_kernels import swap_norms

WIDTH = 12


def trained(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.dim() == 1 and tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) / 4)
    return model


def swapped(layer, norm):
    return swap_norms(nn.Sequential(layer), norm)[0]


def gemma():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "vocab_size": 50}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.Gemma3TextModel(transformers.Gemma3TextConfig(**sizes, **heads))


IMAGES, TOKENS = torch.randn(2, 3, 32, 32), torch.arange(14).view(2, 7)
MODELS = {
    "torchvision's Swin": (
        lambda: torchvision.models.SwinTransformer([4, 4], 8, [1, 1], [2, 2], [4, 4]),
        IMAGES,
        "layer_norm",
    ),
    "timm's EfficientNet": (lambda: timm.create_model("test_efficientnet"), IMAGES, "batch_norm"),
    "timm's ConvNeXt": (lambda: timm.create_model("test_convnext"), IMAGES, "layer_norm"),
    "transformers' Gemma": (gemma, TOKENS, "rms_norm"),
}


def output_of(model, x):
    y = model(x)
    return y if isinstance(y, torch.Tensor) else y[0]


@pytest.mark.filterwarnings("ignore:This model is causal")
@pytest.mark.parametrize(("build", "x", "own"), MODELS.values(), ids=MODELS)
def test_a_model_is_unchanged_by_its_own_norm_and_trains_with_each_other(build, x, own):
    model = trained(build()).eval()
    expected, keys = output_of(model, x), list(model.state_dict())

    assert_close(output_of(swap_norms(model, own), x), expected, rtol=1e-4, atol=1e-4)
    assert list(model.state_dict()) == keys
    for norm in NORMS.keys() - {own}:
        other = swap_norms(copy.deepcopy(model), norm).train()
        output_of(other, x).square().mean().backward()
        assert all(each.grad.isfinite().all() for each in other.parameters()), norm
        assert not torch.allclose(output_of(other.eval(), x), expected), norm


@pytest.mark.parametrize("shape", [(WIDTH,), (WIDTH, 3, 5)])
@pytest.mark.parametrize(
    "options",
    [
        *({"type": name} for name in NORMS),
        {"type": "batch_norm", "decay": 0.5, "ghost_batch_size": 2},
        {"type": "normalize_scale", "p": "Infinity"},
        {"type": "group_norm", "groups": 3, "affine": False},
    ],
    ids=str,
)
def test_in_a_batch_norms_place_each_norm_is_that_of_the_spec(options, shape):
    spec, x = NORMS[options["type"]].model_validate(options), torch.randn(4, *shape)

    for given in (options, spec.model_dump(mode="json")):
        expected, layer = (
            spec.build(shape),
            swapped((nn.BatchNorm2d if shape[1:] else nn.BatchNorm1d)(WIDTH), given),
        )

        assert_close(layer(x), expected(x))
        assert_close(layer.state_dict(), expected.state_dict())


class ChannelsLastBatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


@pytest.mark.parametrize(
    ("layer", "rank", "axis"),
    [
        (nn.LayerNorm(WIDTH), 3, -1),
        (nn.RMSNorm(WIDTH), 4, -1),
        (GemmaRMSNorm(WIDTH), 3, -1),
        (ChannelsLastBatchNorm(WIDTH), 3, -1),
        (timm.layers.LayerNorm2d(WIDTH), 4, 1),
        (kernels.convert(timm.layers.RmsNorm2d(WIDTH)), 4, 1),
        (nn.GroupNorm(2, WIDTH), 5, 1),
        (nn.InstanceNorm1d(WIDTH), 3, 1),
        (torchvision.ops.FrozenBatchNorm2d(WIDTH), 4, 1),
    ],
    ids=lambda each: type(each).__name__,
)
def test_the_channels_are_found_where_every_axis_is_as_long(layer, rank, axis):
    x = torch.randn([WIDTH] * rank)

    y = pickle.loads(pickle.dumps(swapped(layer, "batch_norm")))(x)

    assert_close(y, functional.batch_norm(x.movedim(axis, 1), None, None, training=True).movedim(1, axis))
    assert y.is_contiguous()


@pytest.mark.parametrize("norm", sorted(NORMS.keys() - {"batch_norm", "online_batch_norm", "instance_norm"}))
def test_no_token_sees_a_later_one(norm):
    model = swap_norms(gemma(), norm)

    assert_close(output_of(model, TOKENS)[:, :3], output_of(model, TOKENS[:, :3]))


def test_a_causal_model_is_warned_of_norms_that_see_later_tokens():
    with pytest.warns(UserWarning, match=r"(?s)causal.*q_norm"):
        swap_norms(gemma(), "instance_norm")


@pytest.mark.parametrize(("channels", "asked", "groups"), [(48, 32, 24), (7, 4, 1), (3, 32, 3), (64, 32, 32)])
def test_the_groups_divide_the_channels(channels, asked, groups):
    assert swapped(nn.BatchNorm2d(channels), {"type": "group_norm", "groups": asked}).num_groups == groups


@pytest.mark.parametrize("norm", ["instance_norm", {"type": "group_norm", "groups": 32}])
def test_a_pooled_image_is_not_normalized_to_nothing(norm):
    x = torch.randn(2, WIDTH, 1, 1)

    assert_close(swapped(nn.BatchNorm2d(WIDTH), norm)(x), functional.group_norm(x, 1))


@pytest.mark.parametrize(
    ("layer", "after"),
    [
        (timm.layers.BatchNormAct2d(WIDTH), functional.relu),
        (timm.layers.GroupNormAct(WIDTH, 2, act_layer="gelu"), functional.gelu),
        (timm.layers.LayerNormAct2d(WIDTH, act_layer="silu"), functional.silu),
        (kernels.GroupNorm(2, WIDTH, activation="silu"), functional.silu),
        (
            kernels.BatchNorm2d(WIDTH, activation="relu", max_pool=True),
            lambda y: functional.max_pool2d(y.relu(), 2),
        ),
    ],
)
def test_what_ran_inside_the_norm_outlasts_any_number_of_swaps(layer, after):
    model, x = nn.Sequential(layer), torch.randn(2, WIDTH, 4, 4)

    for norm in ("batch_norm", "layer_norm", "none"):
        swap_norms(model, norm)

    assert_close(model(x.clone()), after(x))


def test_pytorchs_encoder_runs_the_new_norms_in_eval_mode_too():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True)
    model, x = swap_norms(nn.TransformerEncoder(layer, 2), "rms_norm"), torch.randn(2, 5, WIDTH)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)

    with torch.no_grad():
        assert_close(model.eval()(x, src_key_padding_mask=padding), expected)


def test_the_dtype_the_mode_the_freezing_and_the_sharing_stay():
    shared = nn.BatchNorm1d(WIDTH).requires_grad_(False)
    model = nn.Sequential(shared, nn.InstanceNorm1d(WIDTH), shared).double().eval()

    first, second, third = swap_norms(model, "group_norm")

    assert first is third
    assert (first.weight.requires_grad, second.weight.requires_grad) == (False, True)
    assert (first.weight.dtype, second.weight.dtype, first.training) == (torch.float64, torch.float64, False)


class BatchNormWithSecretReLU(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (BatchNormWithSecretReLU(WIDTH), "not found to compute a plain norm"),
        (timm.layers.EvoNorm2dS0(32), "not found to compute a plain norm"),
        (Mamba2RMSNormGated(WIDTH, group_size=WIDTH), "second argument"),
        (nn.LayerNorm([WIDTH, 4, 4]), "several dimensions"),
        (nn.LazyBatchNorm2d(), "lazy"),
    ],
)
def test_what_it_cannot_replace_is_left_and_named(layer, reason):
    model = nn.ModuleDict({"odd": layer, "plain": nn.BatchNorm2d(WIDTH)})

    with pytest.warns(UserWarning, match=f"{reason}.*: odd$"):
        swap_norms(model, "group_norm")

    assert model["odd"] is layer
    assert isinstance(model["plain"], nn.GroupNorm)


@pytest.mark.parametrize(
    ("norm", "only", "message"),
    [
        ("batchnorm", None, "must be one of 'batch_norm'"),
        ({"groups": 2}, None, "must be one of"),
        ({"type": "group_norm", "group": 2}, None, "cannot take the options {'group': 2}"),
        ({"type": "layer_norm", "eps": -1}, None, "eps must be"),
        (nn.GroupNorm, None, "a name, a dict of options, or a function"),
        ("none", "2", "no such module"),
        ("none", ["0"], "found no norm"),
    ],
)
def test_a_refusal_changes_nothing(norm, only, message):
    model = nn.Sequential(nn.Linear(2, WIDTH), before := nn.LayerNorm(WIDTH))

    with pytest.raises(ValueError, match=message):
        swap_norms(model, norm, only=only)

    assert model[1] is before
