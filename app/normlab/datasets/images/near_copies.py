"""Finds the same picture saved again, resized or recompressed.

No fixed distance tells these from distinct images: two handwritten ones can be closer than a JPEG is to its
original. But such images have many close neighbours, while a copy is far closer than any other image.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.archive import Files
from normlab.datasets.copies import fingerprints
from normlab.datasets.format import ImageFormat
from normlab.datasets.images.pixels import open_image, to_pixels
from normlab.datasets.splits import Ids, as_ids

SIDE, COLOUR_SIDE = 16, 4  # JPEG keeps far less of the colours than of the brightness.
BRIGHTNESS = np.array([0.299, 0.587, 0.114], np.float32)
# A picture in more versions than this is taken for a crowd of similar ones.
NEIGHBOURS = 8
# How near a copy is, as a share of the distance to the last of those neighbours, and of its own contrast.
SHARE_OF_NEIGHBOURS, SHARE_OF_CONTRAST = 0.15, 0.2
TREES, LEAF_SIZE = 6, 256

Thumbnails = NDArray[np.float32]
Rows = NDArray[np.intp]


def find_copies(files: Files, names: list[str], stored: ImageFormat) -> Ids | None:
    """None if there are none. Images that are equal in every pixel are the writer's to find."""
    target = stored.model_copy(update={"size": (SIDE, SIDE), "fit": "stretch"})
    shape = (len(names), SIDE**2 + 3 * COLOUR_SIDE**2)
    thumbnails = np.memmap(files.scratch.new_file(), np.float32, "w+", shape=shape).view(np.ndarray)
    for row, name in zip(thumbnails, names, strict=True):
        with open_image(files, name) as image:
            image.draft(None, (8 * SIDE, 8 * SIDE))  # A JPEG then decodes several times faster.
            row[:] = thumbnail_of(to_pixels(image, target, name))
    return group_copies(thumbnails)


def thumbnail_of(pixels: NDArray[np.number]) -> Thumbnails:
    """From grey or RGB of `SIDE`: the brightness of each pixel, and then the tint of each block."""
    colours, block = np.broadcast_to(pixels, (3, SIDE, SIDE)), SIDE // COLOUR_SIDE
    brightness = np.tensordot(BRIGHTNESS, colours, 1)
    tints = (colours - brightness).reshape(3, COLOUR_SIDE, block, COLOUR_SIDE, block).mean((2, 4))
    return np.concatenate([brightness.ravel(), block / 2 * tints.ravel()], dtype=np.float32)


def group_copies(thumbnails: Thumbnails) -> Ids | None:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    _, distinct, kinds = np.unique(fingerprints(thumbnails), return_index=True, return_inverse=True)
    if not len((pairs := _close_pairs(thumbnails, distinct))[0]):
        return None
    links = coo_array((np.ones(len(pairs[0]), np.bool), pairs), (len(thumbnails),) * 2)
    groups, originals = connected_components(links, directed=False)[1], distinct[kinds]
    return as_ids(np.where(np.isin(originals, pairs), groups[originals], groups))


def _close_pairs(thumbnails: Thumbnails, among: Rows) -> tuple[Rows, Rows]:
    reach, found = np.full(len(thumbnails), np.inf), []
    for rows in _leaves(thumbnails, among):
        leaf = thumbnails[rows].astype(np.float64)
        squares = np.square(leaf).sum(1)
        distances = np.sqrt(np.maximum(squares[:, None] + squares - 2 * leaf @ leaf.T, 0))
        last = min(NEIGHBOURS, len(rows) - 1)
        reach[rows] = np.minimum(reach[rows], np.partition(distances, last)[:, last])
        contrast = SIDE * leaf[:, : SIDE**2].std(1)
        limits = np.minimum(SHARE_OF_NEIGHBOURS * reach[rows], SHARE_OF_CONTRAST * contrast)
        one, other = np.nonzero(np.triu(distances < np.minimum(limits[:, None], limits), 1))
        found.append((rows[one], rows[other], distances[one, other]))
    first, second, distance = map(np.concatenate, zip(*found, strict=True))
    # A later leaf may have held nearer neighbours.
    is_close = distance < SHARE_OF_NEIGHBOURS * np.minimum(reach[first], reach[second])
    return first[is_close], second[is_close]


def _leaves(thumbnails: Thumbnails, among: Rows) -> Iterator[Rows]:
    """Of random projection trees. One tree may part two copies, but hardly all of them will."""
    random = np.random.RandomState(0)
    pending = [among] * (TREES if len(among) > LEAF_SIZE else 1)
    while pending:
        if len(rows := pending.pop()) <= LEAF_SIZE:
            yield rows
            continue
        direction = np.subtract(*thumbnails[random.choice(rows, 2, replace=False)])
        parts = np.array_split(rows, len(rows) // LEAF_SIZE)
        along = np.concatenate([thumbnails[part] @ direction for part in parts])
        pending += np.array_split(rows[np.argsort(along, kind="stable")], 2)
