"""Small drawings of signals and of windows, for previews."""

import base64
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

WIDTH, HEIGHT = 240, 80
COLOURS = ("#3b82c4", "#d9822b", "#3a9e6f", "#b45cc0")


def sketch(curves: NDArray[Any]) -> str:
    """The first few curves on one scale, as the data URL of an SVG. NaN leaves a gap."""
    curves = curves[: len(COLOURS)].astype(np.float64)
    low, high = np.fmin.reduce(curves, axis=None), np.fmax.reduce(curves, axis=None)
    heights = (HEIGHT - 4) * (high - curves) / (high - low or 1) + 2
    paths = "".join(
        f'<path stroke="{colour}" d="{_path(curve)}"/>'
        for curve, colour in zip(heights, COLOURS, strict=False)
    )
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" fill="none" '
        f'stroke-width="1.3" stroke-linecap="round" stroke-linejoin="round">{paths}</svg>'
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _path(heights: NDArray[np.float64]) -> str:
    commands, is_drawing = [], False
    for at in range(0, len(heights), math.ceil(len(heights) / WIDTH)):
        if not math.isnan(heights[at]):
            point = f"{2 + (WIDTH - 4) * at / max(len(heights) - 1, 1):.1f} {heights[at]:.1f}"
            commands.append(f"L{point}" if is_drawing else f"M{point}h0")
        is_drawing = not math.isnan(heights[at])
    return "".join(commands)
