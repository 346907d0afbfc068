"""Plans for tensors far larger than the emulator can run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normlab_kernels.cuda import tiling
from normlab_kernels.cuda.launch import Card
from normlab_kernels.cuda.tiling import Pack, Planner, Slices
from tests.kernels.cuda.emulator import H100

CARDS = [Card("T4", 40, 64 * 1024), Card("RTX 4090", 128, 99 * 1024), Card("A100", 108, 163 * 1024), H100]

extents = st.integers(0, 33).flatmap(lambda bits: st.sampled_from([2**bits, 2**bits + 1, 3 * 2**bits]))
small_extents = st.sampled_from([1, 2, 3, 7, 8, 64, 196, 1000])


@st.composite
def tensors(draw):
    """Up to 2³⁶ values, which is as many as the largest cards hold."""
    sizes = draw(st.permutations([draw(extents), *draw(st.tuples(*[small_extents] * 3))]))
    while sizes[0] * sizes[1] * sizes[2] * sizes[3] > 2**36:
        sizes[sizes.index(min(size for size in sizes if size > 1))] = 1
    slices = Slices(*sizes)
    return slices, Pack.widest(slices, draw(st.sampled_from([2, 4])), draw(st.booleans()))


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from(CARDS), tensors())
def test_every_plan_can_launch_and_covers_its_tensor(card, tensor):
    slices, pack = tensor
    planner = Planner.of(card)
    plans = [
        tiling.streamed(planner, slices, pack),
        tiling.streamed_by_group(planner, slices, pack),
        *(tiling.on_chip(planner, slices, pack, n) for n in (1, 2)),
    ]
    for plan in filter(None, plans):
        x, y = plan.grid.threads
        team, width = (y, x * pack.width) if slices.interleaved else (x, y)
        values_per_pack = 1 if slices.interleaved else pack.width
        assert x * y in {32, 64, 128, 256, 512}
        assert plan.tiles < 2**31
        assert plan.splits < 2**16
        assert plan.grid.shared_bytes <= card.shared_bytes
        assert (plan.tiles - 1) * width < slices.number <= plan.tiles * width
        assert slices.size <= plan.splits * team * plan.steps * values_per_pack
        assert plan.steps <= tiling.MAX_STEPS or plan.splits == tiling.MAX_SPLITS


@pytest.mark.parametrize("slices", [Slices(1, 64, 3, 224 * 224), Slices(1, 64 * 224 * 224, 4, 1)])
def test_few_channels_still_fill_the_card(slices):
    planner, pack = Planner.of(H100), Pack(4, 4)
    assert tiling.on_chip(planner, slices, pack, 1) is None
    plan = tiling.streamed(planner, slices, pack)
    assert plan.tiles * plan.splits == 3 * H100.multiprocessors


@pytest.mark.parametrize(
    ("slices", "share"),
    [
        (Slices(1, 128, 256, 14 * 14), 1),
        (Slices(1, 512, 1024, 1), 1),
        (Slices(32, 512, 38 * 38, 1), 1),
        (Slices(1, 1, 100_000, 512), 1),
        (Slices(1, 128, 128, 28 * 28), 26 / 49),
    ],
)
def test_usual_channels_and_rows_stay_on_chip(slices, share):
    plan = tiling.on_chip(Planner.of(H100), slices, Pack(4, 4), 1)
    assert plan.stashed / plan.steps == share


@pytest.mark.parametrize(
    ("slices", "element_bytes", "aligned", "width"),
    [
        (Slices(1, 2, 3, 8), 4, True, 4),
        (Slices(1, 2, 3, 8), 2, True, 8),
        (Slices(1, 2, 3, 8), 4, False, 1),
        (Slices(1, 2, 8, 49), 4, True, 1),
        (Slices(1, 49, 8, 1), 2, True, 8),
        (Slices(1, 8, 6, 1), 4, True, 1),
    ],
)
def test_packs_are_16_bytes_wherever_those_divide_the_memory(slices, element_bytes, aligned, width):
    assert Pack.widest(slices, element_bytes, aligned).width == width
