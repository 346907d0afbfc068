"""Every kernel under every kind of plan, against the reference."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from normlab_kernels.cuda import backend_for, catalog
from normlab_kernels.cuda.backend import CudaBackend
from normlab_kernels.cuda.tiling import Pack, Planner, Slices, on_chip
from tests.kernels.cuda import operations
from tests.kernels.cuda.emulator import Emulator
from tests.kernels.cuda.markers import needs_gpu
from tests.kernels.cuda.operations import OPERATIONS, Inputs, assert_matches_reference
from tests.kernels.cuda.plans import PLANNERS, emulated

LAYOUTS = pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])


class Recorder(Emulator):
    def __init__(self):
        super().__init__()
        self.names = []

    def __call__(self, kernel, grid, *arguments):
        super().__call__(kernel, grid, *arguments)
        self.names.append(kernel.name)


@pytest.mark.emulated
@LAYOUTS
@pytest.mark.parametrize("plan", PLANNERS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_plan(operation, plan, channels_last):
    assert_matches_reference(
        operation, emulated(plan), Inputs.random((6, 12, 14, 14), channels_last=channels_last)
    )


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("operation", "plan", "shape", "kernels"),
    [
        (operations.batch_norm, "h100", (6, 4, 14, 14), "normalize_on_chip backward_on_chip"),
        (
            operations.batch_norm,
            "streaming",
            (6, 4, 14, 14),
            "measure merge_moments normalize sum_gradients merge_sums input_gradient",
        ),
        (operations.eval_batch_norm, "h100", (6, 4, 14, 14), "normalize_with_running backward_on_chip"),
        (operations.l2_norm, "h100", (6, 4, 14, 14), "vector_norm_backward vector_norm_forward"),
        (
            operations.l2_norm,
            "streaming",
            (2, 8, 14, 14),
            "vector_norm_backward vector_norm_backward vector_norm_forward vector_norm_forward",
        ),
    ],
)
def test_plans_launch_what_they_promise(operation, plan, shape, kernels):
    recorder = Recorder()
    assert_matches_reference(operation, emulated(plan, recorder), Inputs.random(shape))
    assert recorder.names == kernels.split()


@pytest.mark.emulated
@pytest.mark.parametrize("operation", [operations.batch_norm, operations.l2_norm])
@pytest.mark.parametrize("tensors", [1, 2], ids=["forward", "backward"])
def test_a_slice_that_is_only_partly_on_chip(operation, tensors):
    planner = Planner(multiprocessors=1, stash_bytes=5 * 128 * 16 * tensors)
    for slices in (Slices(1, 4, 4, 120), Slices(1, 1, 4, 480)):  # of batch norm, and of the L2 norm
        plan = on_chip(planner, slices, Pack(4, 4), tensors)
        assert (plan.stashed, plan.steps) == (5, 8)
    assert_matches_reference(operation, CudaBackend(Emulator(), planner), Inputs.random((4, 4, 10, 12)))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("operation", "shape", "channels_last"),
    [
        (operations.batch_norm, (2, 1, 150, 301), False),  # more splits than a warp has threads
        (operations.online, (2, 4, 70, 70), True),
        (operations.online, (19, 8), False),  # more samples than the scan fetches at once
        (operations.normalize_scale, (1, 300, 2, 4), False),  # blocks split interleaved vectors
        (operations.maximum_normalize_scale, (2, 1100), False),
    ],
)
def test_long_slices_and_scans(operation, shape, channels_last):
    assert_matches_reference(
        operation, emulated("streaming"), Inputs.random(shape, channels_last=channels_last)
    )


@st.composite
def inputs(draw):
    sizes = st.sampled_from([1, 2, 3, 4, 5, 8, 12, 33, 64])
    shape = draw(
        st.lists(sizes, min_size=2, max_size=4).filter(lambda shape: torch.Size(shape).numel() <= 6000)
    )
    return Inputs.random(shape, channels_last=draw(st.booleans()), offset=draw(st.sampled_from([0, 0, 1, 4])))


planners = st.builds(
    Planner,
    st.sampled_from([1, 4, 132]),
    st.sampled_from([0, 4096, 16384, 200_000]),
    st.sampled_from([1, 3, 8]),
)


@pytest.mark.emulated
@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.sampled_from(OPERATIONS), planners, inputs())
def test_any_shape_alignment_and_card(operation, planner, inputs):
    assert_matches_reference(operation, CudaBackend(Emulator(), planner), inputs)


@pytest.mark.emulated
@pytest.mark.parametrize("operation", [operations.batch_norm, operations.online, operations.normalize_scale])
def test_the_order_of_threads_and_blocks_changes_no_bit(operation):
    backend, inputs = emulated("streaming"), Inputs.random((6, 4, 14, 14))
    first, second = operation(backend, inputs), operation(backend, inputs)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("dtype", catalog.ELEMENTS, ids=str)
def test_every_instantiation_runs_and_no_other_is_asked_for(dtype):
    emulator = Emulator()
    for channels_last, offset in itertools.product((False, True), (0, 1)):
        inputs = Inputs.random((6, 16, 12, 16), dtype, channels_last, offset)
        for operation, plan in itertools.product(OPERATIONS, PLANNERS):
            assert_matches_reference(operation, emulated(plan, emulator), inputs)
    templates = {each for each in catalog.all_kernels() if f"<{catalog.ELEMENTS[dtype]}," in each.expression}
    assert emulator.launched == templates | set(catalog.PER_CHANNEL.values())


@pytest.mark.gpu
@needs_gpu
@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape", [(12, 64, 56, 56), (96, 256, 7, 7), (2, 3, 500, 501), (1024, 1000)], ids=str
)
@pytest.mark.parametrize(
    "operation",
    [
        *(operations.batch_norm, operations.online, operations.normalize_scale, operations.l2_norm),
        *(operations.layer_norm, operations.masked_group_norm),
    ],
)
def test_sizes_that_fill_a_gpu(operation, shape, dtype, channels_last):
    device = torch.device("cuda")
    assert_matches_reference(
        operation, backend_for(device), Inputs.random(shape, dtype, channels_last), device
    )


@pytest.mark.emulated
def test_an_online_sample_that_blocks_split_has_the_same_bits_in_any_batch():
    batch = Inputs.random((3, 1, 190, 191))
    first = Inputs(*(tensor[:1] for tensor in batch[:3]), *batch[3:])
    backend = CudaBackend(Emulator(), Planner(multiprocessors=21, stash_bytes=0, packs_per_thread=1))
    together, alone = operations.online(backend, batch), operations.online(backend, first)
    assert torch.equal(together["y"][:1], alone["y"])
    assert torch.equal(together["x"][:1], alone["x"])
