"""Plans: how a card's threads share out a tensor. Pure arithmetic; source/tile.cuh explains the terms."""

import functools
from typing import NamedTuple, Self

from normlab_kernels.cuda.launch import Card, Grid

WARP = 32
PACK_BYTES = 16
# These three mirror KERNEL in pack.cuh and the sizes in tile.cuh.
MAX_THREADS = 512
PARTIAL_BYTES = 16
RESULT_BYTES = 32
# The most that the reductions take of shared memory: 16 warps, each with 64 slices of half precision.
MAX_REDUCTION_BYTES = (16 * PARTIAL_BYTES + RESULT_BYTES) * 64

MIN_THREADS = 128
STREAMING_THREADS = 256
MAX_SPLITS = 2**16 - 1  # the limit of gridDim.y
# A thread adds up its own packs one after another in float32, so the error grows with their number.
MAX_STEPS = 1024
# How much of each row an interleaved tile may span: a cache line at best, one sector of it at least.
ROW_BYTES = (128, 64, 32)


class Slices(NamedTuple):
    """A tensor in memory. A slice is the outer × inner values of one group and channel."""

    groups: int
    outer: int
    channels: int
    inner: int

    @property
    def number(self) -> int:
        return self.groups * self.channels

    @property
    def size(self) -> int:
        return self.outer * self.inner

    @property
    def interleaved(self) -> bool:
        return self.inner == 1


class Pack(NamedTuple):
    width: int
    element_bytes: int

    @classmethod
    def widest(cls, slices: Slices, element_bytes: int, aligned: bool) -> Self:
        width = PACK_BYTES // element_bytes
        run = slices.channels if slices.interleaved else slices.inner
        return cls(width if aligned and run % width == 0 else 1, element_bytes)

    @property
    def bytes(self) -> int:
        return self.width * self.element_bytes


class Tiling(NamedTuple):
    grid: Grid
    width: int  # slices in a tile
    steps: int  # the most packs that a thread handles
    stashed: int = 0  # how many of them stay in shared memory between two passes

    @property
    def tiles(self) -> int:
        return self.grid.blocks[0]

    @property
    def splits(self) -> int:
        return self.grid.blocks[1]


class Planner(NamedTuple):
    multiprocessors: int
    stash_bytes: int
    packs_per_thread: int = 8  # fewer, and setting a thread up costs more than its loads

    @classmethod
    def of(cls, card: Card) -> Self:
        return cls(card.multiprocessors, card.shared_bytes - MAX_REDUCTION_BYTES)


@functools.lru_cache(maxsize=1024)
def on_chip(planner: Planner, slices: Slices, pack: Pack, tensors: int) -> Tiling | None:
    """A block for each tile, which stashes its part of `tensors` tensors. None if streaming is better."""
    for row_bytes in ROW_BYTES:
        tiling = _stashing(
            planner, _tiling(planner, slices, pack, MAX_THREADS, row_bytes), tensors * pack.bytes
        )
        if tiling.stashed == tiling.steps and tiling.tiles >= planner.multiprocessors:
            return tiling
    if tiling.stashed == tiling.steps:
        return tiling  # too few tiles for the card, but so small that more launches would cost more
    # Half a slice on chip still saves a part of a pass, if about half the card is there to pull the data.
    mostly_fits = 2 * tiling.stashed >= tiling.steps and 2 * tiling.tiles >= planner.multiprocessors
    return tiling if mostly_fits and not slices.interleaved else None


@functools.lru_cache(maxsize=1024)
def unsplit(planner: Planner, slices: Slices, pack: Pack, tensors: int) -> Tiling:
    """A block for each tile, however little of its part of `tensors` tensors it can stash."""
    return _stashing(planner, _tiling(planner, slices, pack, MAX_THREADS, ROW_BYTES[0]), tensors * pack.bytes)


@functools.lru_cache(maxsize=1024)
def streamed(planner: Planner, slices: Slices, pack: Pack) -> Tiling:
    """Tiles split over enough blocks to fill the card, however few the slices."""
    return _split(planner, slices, pack, planner.packs_per_thread)


@functools.lru_cache(maxsize=1024)
def streamed_by_group(planner: Planner, slices: Slices, pack: Pack) -> Tiling:
    """The same, but each group is summed in an order that does not depend on how many there are."""
    # There are usually many groups to fill the card with, so one need not be split as finely.
    alone = _split(planner, slices._replace(groups=1), pack, 4 * planner.packs_per_thread)
    return alone._replace(
        grid=alone.grid._replace(blocks=(_ceil_div(slices.number, alone.width), alone.splits))
    )


@functools.lru_cache(maxsize=1024)
def channel_teams(channels: int, splits: int = 1) -> Grid:
    """The grid of a kernel that is written around `ChannelTeam`."""
    team = min(WARP, _power_of_two(splits))
    teams = 2 * WARP // team
    return Grid((_ceil_div(channels, teams), 1), (team, teams))


def _split(planner: Planner, slices: Slices, pack: Pack, fewest_steps: int) -> Tiling:
    whole = _tiling(planner, slices, pack, STREAMING_THREADS, ROW_BYTES[0])
    # As many blocks as the registers hold at once, so that none runs late and alone. Eight lanes need more.
    resident = 2 if slices.interleaved and pack.width == 8 else 3
    to_fill = planner.multiprocessors * resident // whole.tiles
    worthwhile = min(to_fill, _ceil_div(whole.steps, fewest_steps))
    splits = min(max(worthwhile, _ceil_div(whole.steps, MAX_STEPS)), MAX_SPLITS)
    grid = whole.grid._replace(blocks=(whole.tiles, splits))
    return whole._replace(grid=grid, steps=_ceil_div(whole.steps, splits))


def _tiling(planner: Planner, slices: Slices, pack: Pack, max_threads: int, row_bytes: int) -> Tiling:
    """One block for each tile."""
    lanes = pack.width if slices.interleaved else 1
    packs = slices.size * lanes // pack.width
    team = _power_of_two(_ceil_div(packs, planner.packs_per_thread))
    if slices.interleaved:
        columns = max(row_bytes // pack.bytes, MIN_THREADS // team)
        columns = min(columns, WARP, _power_of_two(slices.number // lanes))
        team = max(min(team, max_threads // columns), WARP // columns)
        threads, parts = (columns, team), team * columns // WARP
    else:
        team = min(max(team, 4), max_threads)  # four neighbours, so that a load covers whole sectors
        columns = max(MIN_THREADS // team, 1)
        threads, parts = (team, columns), _ceil_div(team, WARP)
    width = columns * lanes
    grid = Grid((_ceil_div(slices.number, width), 1), threads, (parts * PARTIAL_BYTES + RESULT_BYTES) * width)
    return Tiling(grid, width, _ceil_div(packs, team))


def _stashing(planner: Planner, tiling: Tiling, bytes_per_pack: int) -> Tiling:
    grid = tiling.grid
    step_bytes = grid.threads[0] * grid.threads[1] * bytes_per_pack
    stashed = min(tiling.steps, planner.stash_bytes // step_bytes)
    return tiling._replace(
        grid=grid._replace(shared_bytes=grid.shared_bytes + stashed * step_bytes), stashed=stashed
    )


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
