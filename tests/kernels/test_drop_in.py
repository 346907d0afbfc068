"""Whatever works with PyTorch's norms works with ours, and gives the same result.

Each use is written once, and runs on both. `norm(channels, dims=2, **options)` makes a layer. Uses that
need no running statistics run for every kind of norm, and the others for batch norm.
"""

import copy
import functools
import io
import pickle
import warnings
from collections import OrderedDict

import pytest
import torch
from torch import fx, nn
from torch.ao import quantization
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normlab_kernels
from normlab_kernels import convert, cpu, revert, use_backend
from tests.kernels.contract.harness import randomized
from tests.kernels.contract.inputs import channels_last, every_other, reversed_dimensions

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated"),
    pytest.mark.filterwarnings("ignore:.*(torch.ao.quantization|quantize_per_tensor|reduce_range)"),
]

USES = {}


def use(**variants):
    """Register a use, once for each variant of its argument if it takes one."""

    def register(function):
        USES.update({} if variants else {function.__name__: function})
        for name, value in variants.items():
            USES[f"{function.__name__}-{name}"] = lambda norm, value=value: function(norm, value)

    return register


# (library, channels, dims, **options) -> layer. Rows are the last dimension of `images`.
KINDS = {
    "batch": lambda of, channels, dims, **options: getattr(of, f"BatchNorm{dims}d")(channels, **options),
    "layer": lambda of, channels, dims, **_: of.LayerNorm(4 if dims == 2 else channels, eps=0.1),
    "rms": lambda of, channels, dims, **_: of.RMSNorm(4 if dims == 2 else channels, eps=0.1),
    "group": lambda of, channels, dims, **_: of.GroupNorm(1, channels, eps=0.1),
    "instance": lambda of, channels, dims, **_: (
        of.InstanceNorm2d(channels, affine=True) if dims == 2 else of.InstanceNorm1d(5)
    ),
    "tracked_instance": lambda of, channels, dims, **_: of.InstanceNorm2d(channels, 1e-5, 0.1, True, True),
}
FOR_EVERY_KIND = {
    *("built_on_the_meta_device", "copying", "inference_mode", "an_in_place_relu_after_it", "pruning"),
    *("hooks_and_attributes", "parametrization", "gradient_penalty", "meta_learning", "forward_mode"),
    *("an_ensemble_under_vmap", "checkpointed_gradients", "fx_tracing", "make_fx_tracing", "jit_tracing"),
    *("counting_operations", "scripting-default", "compiling", "exporting", "autocasting", "offloading"),
    "training_steps",
}
WITHOUT_STATE = {"vectorized_jacobian_and_hessian", "torch_func", "per_sample_gradients"}


class Norms:
    """Makes layers of one kind: PyTorch's, or ours by their constructor or by `convert`."""

    def __init__(self, kind, origin):
        self.kind, self.origin = kind, origin

    def __call__(self, channels, dims=2, **options):
        library = normlab_kernels if self.origin == "constructed" else nn
        layer = randomized(KINDS[self.kind](library, channels, dims, **options))
        return convert(layer) if self.origin == "converted" else layer

    @property
    def is_ours(self):
        return self.origin != "stock"

    @functools.cached_property
    def stock(self):
        return Norms(self.kind, "stock")


def images(*shape):
    return torch.randn(shape or (4, 3, 4, 4)) * 2 + 1


def network(norm, **options):
    layers = {"conv": nn.Conv2d(3, 3, 1), "norm": norm(3, **options), "relu": nn.ReLU()}
    return nn.Sequential(OrderedDict(layers))


def step(model, x=None, run=None):
    """All that a training step gives: the output, the gradients and the state."""
    x = (images() if x is None else x).requires_grad_()
    y = (run or model)(x)
    y.backward(torch.randn(y.shape).to(y.dtype))
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return y, x.grad, gradients, {name: each.float() for name, each in model.state_dict().items()}


def as_ours_if(norm, model, **options):
    """For the uses that set a model up first, and convert it afterwards."""
    return convert(model, verbose=False, **options) if norm.is_ours else model


in_both_modes = use(train=True, eval=False)
OPTIONS = {
    "default": {},
    "cumulative": {"momentum": None},
    "no_affine": {"affine": False},
    "no_state": {"track_running_stats": False},
}


# Training, and what is done to a layer


@use(**OPTIONS)
def training_then_evaluating(norm, options):
    results = []
    for dims, shape in ((1, (8, 5)), (1, (8, 5, 3)), (2, (8, 5, 3, 3)), (3, (4, 5, 2, 3, 2))):
        layer = norm(5, dims, **options)
        results += [step(layer, images(*shape)) for _ in range(3)]
        results.append(step(layer.eval(), images(*shape)))
    return results


@use()
def training_steps(norm):
    layer = norm(3)
    return step(layer), step(layer, channels_last(images())), step(layer.eval())


@use()
def autocasting(norm):
    with torch.autocast("cpu"), warnings.catch_warnings(action="ignore"):
        y = network(norm)(images())
    return Rounded([y])


@use()
def offloading(norm):
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each.contiguous(), lambda each: each):
        return step(norm(3), images().transpose(0, 2))


@use()
def freezing_by_class(norm):
    model = nn.ModuleList([norm(3, 1), norm(3, 2), norm(3, 3)])
    for layer, kind in zip(model, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), strict=True):
        if isinstance(layer, kind):
            layer.eval().requires_grad_(False)
    return [layer.training for layer in model], step(model[1])


@use()
def adapting_at_test_time(norm):
    layer = norm(3).eval()
    layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
    return step(layer)


@use()
def pausing_the_statistics(norm):
    layer = norm(3)
    layer.track_running_stats = False
    return step(layer), step(layer.eval())


@use()
def averaging_weights_and_update_bn(norm):
    averaged = AveragedModel(network(norm), use_buffers=True)
    update_bn([images() for _ in range(3)], averaged)
    return averaged.state_dict()


@use()
def keyword_input(norm):
    return norm(3)(input=images())


@use(moving=0.1, cumulative=None)
def no_batch_counter(norm, momentum):
    layer = norm(3, momentum=momentum)
    layer.num_batches_tracked = None
    return step(layer), step(layer.eval())


@use(first=slice(3), every_other=slice(None, None, 2))
def sliced_channels(norm, kept):
    layer = norm(6)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        tensor.data = tensor.data[kept]
    return step(layer), step(layer.eval())


@use()
def statistics_as_plain_attributes(norm):
    layer = norm(3)
    del layer.running_mean
    layer.running_mean = torch.zeros(3)
    return step(layer), layer.running_mean


@use()
def cast_with_type(norm):
    return step(norm(3).type(torch.FloatTensor))  # the counter too


@in_both_modes
def assigned_half_precision(norm, training):
    with torch.device("meta"):
        layer = norm(3).train(training)
    layer.load_state_dict(norm.stock(3).bfloat16().state_dict(), assign=True)
    return Rounded(step(layer, images().bfloat16()))


@use()
def half_precision_state_in_a_functional_call(norm):
    state = norm.stock(3).bfloat16().state_dict()
    return Rounded([torch.func.functional_call(norm(3), state, images().bfloat16()), state])


@use()
def built_on_the_meta_device(norm):
    with torch.device("meta"):
        layer = norm(3)
    layer.to_empty(device="cpu").reset_parameters()
    return step(layer)


@use(deepcopy=copy.deepcopy, pickle=lambda model: pickle.loads(pickle.dumps(model)))
def copying(norm, copied):
    return step(copied(network(norm)))


@use()
def inference_mode(norm):
    layer = norm(3)
    with torch.inference_mode():
        return layer(images()), layer.eval()(images())


@use()
def an_in_place_relu_after_it(norm):
    return step(nn.Sequential(norm(3), nn.ReLU(inplace=True)))


@use(
    contiguous=torch.Tensor.contiguous,
    channels_last=channels_last,
    every_other=every_other,
    reversed=reversed_dimensions,
    cropped=lambda x: channels_last(torch.cat([x, x], -1))[..., : x.shape[-1]],
    permuted=lambda x: x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1),
    expanded=lambda x: x[:1].expand_as(x),
)
def output_strides(norm, layout):
    results = []
    for shape in (
        (4, 3),
        (4, 3, 5),
        (4, 3, 1),
        (4, 3, 2, 5),
        (4, 1, 2, 1),
        (4, 1, 2, 5),
        (4, 3, 1, 1),
        (4, 3, 2, 5, 2),
    ):
        y = norm(shape[1], max(len(shape) - 2, 1)).eval()(layout(images(*shape)))
        results.append((y, y.stride()))
    return results


# What was set up before `convert`


@use()
def hooks_and_attributes(norm):
    layer, seen = norm.stock(3), []
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    doubling = layer.register_forward_hook(lambda _, inputs, y: 2 * y)
    layer.register_full_backward_hook(lambda _, grad_input, grad_output: seen.append(grad_input))
    layer.register_buffer("scratch", torch.ones(1), persistent=False)
    layer.qconfig, layer.learning_rate_factor = None, 0.5
    layer = as_ours_if(norm, layer)
    hooked = step(layer)
    doubling.remove()
    return hooked, step(layer), seen, layer.qconfig is None, layer.learning_rate_factor, layer.scratch


@use()
def pruning(norm):
    layer = as_ours_if(norm, prune.l1_unstructured(norm.stock(3), "weight", amount=1))
    return step(layer), step(prune.remove(layer, "weight"))


@use()
def parametrization(norm):
    layer = as_ours_if(norm, parametrize.register_parametrization(norm.stock(3), "weight", nn.Softplus()))
    results = step(layer), step(parametrize.remove_parametrizations(layer, "weight"))
    assert type(layer).__module__.startswith("normlab_kernels") is norm.is_ours
    return results


@use(one=(4, 3), two=(4, 3, 2, 2), three=(4, 3, 2, 2, 2))
def lazy_layers(norm, shape):
    layer = as_ours_if(norm, getattr(nn, f"LazyBatchNorm{max(len(shape) - 2, 1)}d")())
    first = step(layer, images(*shape))
    assert ("BatchNormFunction" in first[0].grad_fn.name()) is norm.is_ours
    return first, step(layer, images(*shape))


@use()
def sync_batch_norm(norm):
    layer = as_ours_if(norm, randomized(nn.SyncBatchNorm(3)))
    return isinstance(layer, nn.SyncBatchNorm), step(layer), step(layer, images(4, 3))


@use()
def convert_sync_batchnorm_after_fusing(norm):
    return step(nn.SyncBatchNorm.convert_sync_batchnorm(as_ours_if(norm, network(norm), fuse=True)))


# Derivatives


@in_both_modes
def gradient_penalty(norm, training):
    model, x = network(norm).train(training), images().requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().mean(), [x, *model.parameters()]), model.state_dict()


@use()
def gradient_penalty_after_the_statistics_have_moved(norm):
    layer, x = norm(3).eval(), images().requires_grad_()
    state = {name: each.clone() for name, each in layer.named_buffers()}
    y = layer(x) if norm.is_ours else torch.func.functional_call(layer, state, x)
    layer.train()(images())
    (gradient,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().mean(), [x, layer.weight])


@use()
def meta_learning(norm):
    model = network(norm)
    slow = dict(model.named_parameters())
    inner = torch.autograd.grad(model(images()).square().mean(), [*slow.values()], create_graph=True)
    fast = {name: each - 0.1 * gradient for (name, each), gradient in zip(slow.items(), inner, strict=True)}
    loss = torch.func.functional_call(model, fast, images()).square().mean()
    return torch.autograd.grad(loss, [*slow.values()]), model.state_dict()


@use()
def a_weight_computed_from_the_input(norm):
    x = images().requires_grad_()
    y = torch.func.functional_call(norm(3), {"weight": x.mean((0, 2, 3))}, x)
    return torch.autograd.grad(y.sin().sum(), x, create_graph=True)


@in_both_modes
def forward_mode(norm, training):
    layer = norm(3).train(training)
    with forward_ad.dual_level():
        return tuple(
            forward_ad.unpack_dual(layer(forward_ad.make_dual(images(), images())))
        ), layer.state_dict()


@in_both_modes
def vectorized_jacobian_and_hessian(norm, training):
    layer, x = norm(2, 1).train(training), images(5, 2)
    jacobian = torch.autograd.functional.jacobian(layer, x, vectorize=True)
    hessian = torch.autograd.functional.hessian(lambda x: layer(x).sin().sum(), x, vectorize=True)
    return jacobian, hessian, layer.state_dict()


@use(grad=torch.func.grad, jacrev=torch.func.jacrev, jacfwd=torch.func.jacfwd, hessian=torch.func.hessian)
def torch_func(norm, transform):
    layers = norm(2, 1).eval(), norm(2, 1, track_running_stats=False)
    return [transform(lambda x, layer=layer: layer(x).sin().sum())(images(5, 2)) for layer in layers]


@use()
def torch_func_with_the_buffers_passed_in(norm):
    layer = norm(3)

    def loss(parameters, buffers):
        return torch.func.functional_call(layer, (parameters, buffers), images()).sin().sum()

    return torch.func.grad(loss)(
        dict(layer.named_parameters()), dict(layer.named_buffers())
    ), layer.state_dict()


@use()
def per_sample_gradients(norm):
    model = torch.func.replace_all_batch_norm_modules_(network(norm))

    def loss(parameters, x):
        return torch.func.functional_call(model, parameters, x[None]).square().mean()

    return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), images())


@in_both_modes
def an_ensemble_under_vmap(norm, training):
    layers = [norm(3).train(training) for _ in range(2)]
    state, x = torch.func.stack_module_state(layers), images()
    return torch.vmap(lambda state: torch.func.functional_call(layers[0], state, x))(state), state


@use(reentrant=True, non_reentrant=False)
def checkpointed_gradients(norm, reentrant):
    model = network(norm)
    return step(model, run=lambda x: checkpoint(model, x, use_reentrant=reentrant))[:3]


# Tracing, scripting and folding


@use()
def fx_tracing(norm):
    model = network(norm)
    model.norm.register_forward_hook(lambda _, inputs, y: y + 1)
    traced = fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == [
        "conv",
        "norm",
        "relu",
    ]
    return step(traced), step(traced.eval())


@use()
def make_fx_tracing(norm):
    return make_fx(norm(3).eval().requires_grad_(False))(images())(images())


@use()
def counting_operations(norm):
    with FlopCounterMode(display=False) as counter:
        return step(network(norm)), counter.get_total_flops()


@use(**OPTIONS)
def scripting(norm, options):
    model, file = network(norm, **options), io.BytesIO()
    layer = model.norm
    torch.jit.save(torch.jit.script(model), file)
    assert model.norm is layer
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    return step(loaded), step(loaded), step(loaded.eval()), torch.jit.freeze(loaded)(images())


@use()
def compiling(norm):
    torch.compiler.reset()
    model = network(norm)
    return step(model, run=torch.compile(model, backend="eager", fullgraph=True))


@use()
def exporting(norm):
    batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(network(norm).eval(), (images(),), dynamic_shapes=batch)
    assert "normlab" not in str(program.graph)
    return program.module()(images(7, 3, 4, 4))


@use()
def jit_tracing(norm):
    return torch.jit.trace(network(norm).eval(), images())(images(7, 3, 2, 4))


@use(conv_norm=["conv", "norm"], conv_norm_relu=["conv", "norm", "relu"], norm_relu=["norm", "relu"])
def folding_after_revert(norm, names):
    folded = quantization.fuse_modules(revert(network(norm).eval()), [names])
    return isinstance(folded.norm, nn.Identity), folded(images())


@use()
def folding_by_hand(norm):
    return nn.utils.fuse_conv_bn_eval(nn.Conv2d(3, 3, 1).eval(), norm(3).eval())(images())


@use()
def quantization_aware_training_after_revert(norm):
    model = quantization.fuse_modules_qat(revert(network(norm)), [["conv", "norm", "relu"]])
    model.qconfig = quantization.get_default_qat_qconfig()
    return step(quantization.prepare_qat(model))


@use()
def tools_that_match_the_exact_class_after_revert(norm):
    from torch.fx.experimental.optimization import fuse

    folded = fuse(revert(network(norm).eval()))
    quantized = quantization.QuantWrapper(revert(network(norm).eval()))
    quantized.qconfig = quantization.get_default_qconfig()
    quantization.prepare(quantized, inplace=True)(images())
    return len(folded.graph.nodes), folded(images()), quantization.convert(quantized)(images())


class Rounded(list):
    """Results in bfloat16, where ours round once and PyTorch's several times."""


def cases():
    for name in USES:
        # A converted layer differs from a constructed one only in how its attributes got there.
        yield "batch", "converted", name
        if name.startswith(("training", "scripting", "copying", "built", "assigned")):
            yield "batch", "constructed", name
        for kind in list(KINDS)[1:]:
            uses = FOR_EVERY_KIND | (set() if kind == "tracked_instance" else WITHOUT_STATE)
            if {name, name.partition("-")[0]} & uses:
                yield kind, "constructed" if name.startswith(("training", "built")) else "converted", name


@pytest.mark.parametrize(("kind", "origin", "name"), list(cases()))
def test_each_use_gives_pytorchs_result(kind, origin, name):
    results = []
    for norm in (Norms(kind, origin), Norms(kind, "stock")):
        torch.manual_seed(0)
        with use_backend(cpu):  # or inputs as small as these would go to PyTorch's own operators
            results.append(USES[name](norm))
    tolerance = 2e-2 if isinstance(results[0], Rounded) else 2e-5
    assert_close(*results, atol=tolerance, rtol=tolerance)
