"""What only the CPU back end has: the fused pool, threads, and bare addresses."""

import copy
import ctypes
import math
import mmap

import pytest
import torch
from hypothesis import strategies as st
from torch.nn.functional import max_pool2d

from normlab_kernels import BatchNorm2d, GroupNorm, L2Norm, NormalizeScale, OnlineBatchNorm, RMSNorm, cpu
from tests.kernels.contract import Target, inputs
from tests.kernels.contract.harness import assert_identical, assert_near, randomized


class Rows(RMSNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


each_layer = pytest.mark.parametrize(
    "make",
    [
        lambda channels: BatchNorm2d(channels, activation="relu"),
        lambda channels: BatchNorm2d(channels, ghost_batch_size=2),
        lambda channels: BatchNorm2d(channels, activation="relu", max_pool=True),
        OnlineBatchNorm,
        lambda _: L2Norm(),
        NormalizeScale,
        lambda channels: GroupNorm(1, channels, activation="silu"),
        Rows,
    ],
    ids=["batch", "ghost", "pooled", "online", "l2", "scale", "group", "rows"],
)
in_both_layouts = pytest.mark.parametrize("layout", inputs.DENSE_LAYOUTS)


def step(layer, x, place=lambda tensor: tensor):
    torch.manual_seed(0)
    x = place(x).detach().requires_grad_()
    y = layer(x)
    gradients = torch.autograd.grad(y, [x, *layer.parameters()], place(torch.randn_like(y)))
    return y.detach(), gradients, layer.state_dict()


def test_the_fused_pool_matches_the_layers_apart():
    def prop(draw):
        size = draw(st.sampled_from(((4, 6), (2, 2), (2, 8), (14, 14), (30, 22), (46, 38), (7, 7), (4, 5))))
        shape, dtype = (
            (draw(st.sampled_from((2, 6))), draw(inputs.channel_counts), *size),
            draw(inputs.dtypes),
        )
        options = {
            "activation": draw(st.sampled_from(("relu", None))),
            "ghost_batch_size": draw(st.sampled_from((None, 2))),
            "frozen": draw(st.sampled_from((False, False, True))),
        }
        fused = randomized(BatchNorm2d(shape[1], max_pool=True, **options))
        apart = copy.deepcopy(fused)
        apart.max_pool = False
        # Whole numbers tie often, and a tie must go the same way.
        x = draw(st.sampled_from((torch.round, torch.clone)))(torch.randn(shape)).to(dtype)
        x = draw(st.sampled_from((inputs.channels_last,)) | inputs.layouts)(x).requires_grad_()
        y, expected = fused(x), max_pool2d(apart(x), 2)
        assert_identical(y, expected)
        assert_identical(fused.state_dict(), apart.state_dict())
        grad = draw(inputs.layouts)(torch.randn_like(y))
        ours, theirs = (
            torch.autograd.grad(out, [x, *of.parameters()], grad)
            for out, of in ((y, fused), (expected, apart))
        )
        assert_near(ours[0], theirs[0], theirs[0].abs().max().float() + 1)
        for actual, wanted in zip(ours[1:], theirs[1:], strict=True):
            assert_near(actual, wanted, grad.float().abs().sum((0, 2, 3)))

    Target(cpu, examples=100).check(prop)


def test_the_pool_is_really_fused_and_passes_nan_on():
    x = inputs.channels_last(torch.randn(1, 2, 2, 4))
    x[0, 0, 0, 0] = math.nan
    y = BatchNorm2d(2, activation="relu", max_pool=True).eval()(x)
    assert "BatchNorm" in y.grad_fn.name()
    assert y.isnan().flatten().tolist() == [True, False, False, False]


@each_layer
@in_both_layouts
@pytest.mark.parametrize("shape", [(8, 37, 16, 16), (8, 3, 64, 64), (64, 1000, 1, 1)])
def test_the_thread_count_changes_no_bit(make, layout, shape):
    torch.manual_seed(0)
    layer, x = randomized(make(shape[1])), layout(torch.randn(shape))
    if shape[2] == 1 and getattr(layer, "max_pool", False):
        x = layout(torch.randn(16, 1000, 2, 2))
    results, before = [], torch.get_num_threads()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(step(copy.deepcopy(layer), x))
    finally:
        torch.set_num_threads(before)
    assert_identical(results[1], results[0])
    assert_identical(results[2], results[0])


def before_a_guard_page(tensor):
    """A copy that ends where any access is a segmentation fault."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    values = memory[size - tensor.nbytes : size].view(tensor.dtype)
    return values.as_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


@each_layer
@in_both_layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_is_touched_past_the_end_of_a_tensor(make, layout, dtype, monkeypatch):
    def guarded(allocate):
        return lambda *arguments, **options: before_a_guard_page(allocate(*arguments, **options))

    layer, x = randomized(make(19)), layout(torch.randn(4, 19, 2, 6).to(dtype))
    expected = step(copy.deepcopy(layer), x)
    for tensor in (*layer.parameters(), *layer.buffers()):
        tensor.data = before_a_guard_page(tensor)
    for owner, name in (
        (torch, "empty"),
        (torch, "empty_like"),
        (torch.Tensor, "new_empty"),
        (torch.Tensor, "new_zeros"),
    ):
        monkeypatch.setattr(owner, name, guarded(getattr(owner, name)))
    results = step(layer, x, before_a_guard_page)
    monkeypatch.undo()
    assert_identical(results, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_as_pytorch_does(dtype):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 1, 256, 256)
    layer = BatchNorm2d(1, eps=0).eval()
    layer.weight.data.fill_(1.5)  # exact in float32, and often halfway between two halves
    assert_identical(layer(every_value).detach(), (every_value.float() * 1.5).to(dtype))
