"""One look for each norm and each run, on every page. Shape and dashes say what the colour says."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from normlab.spec import norms

# The most compared come first, where the colours differ most.
NORMS = tuple(dict.fromkeys(["batch_norm", "group_norm", "layer_norm", *norms.NORMS]))
COLOURS = 8
MARKERS = ("circle", "square", "diamond", "triangle-up", "triangle-down")
DASHES = ("solid", "dash", "dot", "dashdot")


@dataclass(frozen=True)
class Style:
    colour: str
    """A token of tokens.css."""
    marker: str = MARKERS[0]
    dash: str = DASHES[0]


NEUTRAL = Style("series-neutral")


def numbered_style(number: int) -> Style:
    return Style(f"series-{number % COLOURS}", MARKERS[number % len(MARKERS)])


def run_style(run_id: int) -> Style:
    return numbered_style(run_id - 1)


def run_styles(run_ids: Sequence[int]) -> list[Style]:
    """Each run's own, unless an earlier one has its colour while another colour is free."""
    own = [run_style(run_id) for run_id in run_ids]
    colours = [style.colour for style in own]
    free = (style for style in map(numbered_style, range(COLOURS)) if style.colour not in colours)
    return told_apart(
        next(free, style) if style.colour in colours[:index] else style for index, style in enumerate(own)
    )


def norm_style(norm_type: str) -> Style:
    coloured = [name for name in NORMS if name != "none"]
    return numbered_style(coloured.index(norm_type)) if norm_type in coloured else NEUTRAL


def told_apart(styles: Iterable[Style]) -> list[Style]:
    """Lines that share a colour get different dashes."""
    earlier: Counter[str] = Counter()
    distinct = []
    for style in styles:
        distinct.append(replace(style, dash=DASHES[earlier[style.colour] % len(DASHES)]))
        earlier[style.colour] += 1
    return distinct
