"""The same picture in several files."""

import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from normlab.datasets.images.near_copies import SIDE, group_copies, thumbnail_of
from tests.datasets.prepared import saved, zipped


def scene(number):
    blotches = np.random.default_rng(number).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(blotches).resize((64, 48), Image.Resampling.BICUBIC)


VERSIONS = {
    "original.png": saved,
    "recompressed.jpg": lambda image: saved(image, "JPEG", quality=40),
    "smaller.webp": lambda image: saved(image.resize((48, 36)), "WEBP"),
    "stretched.jpg": lambda image: saved(image.resize((300, 300)), "JPEG"),
}


def thumbnails(images):
    small = (np.atleast_3d(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)) for image in images)
    return np.stack([thumbnail_of(pixels.transpose(2, 0, 1)) for pixels in small])


def test_the_versions_of_a_picture_stay_in_one_split(read):
    rows = [(f"{n}-{name}", n, save(scene(n))) for n in range(20) for name, save in VERSIONS.items()]
    table = "\n".join(["file,label", *(f"{name},{n}.5" for name, n, _ in rows)])

    dataset = read(zipped({name: content for name, _, content in rows} | {"l.csv": table}), task="regression")

    for split in (dataset.train, dataset.val, dataset.test):
        assert set(np.unique(split.y, return_counts=True)[1]) == {len(VERSIONS)}


def test_a_given_split_is_scored_without_its_versions_of_training_pictures(read):
    files = {f"train/{n % 2}/{n}.png": saved(scene(n)) for n in range(20)}
    files |= {f"test/{n % 2}/{n}.jpg": saved(scene(n), "JPEG") for n in range(17, 27)}

    manifest = read(zipped(files)).manifest

    assert manifest.splits.test == 7
    assert any("3 of the 10" in decision for decision in manifest.decisions)


def test_copies_are_found_among_more_images_than_a_leaf_holds():
    scenes = list(map(scene, range(600)))
    again = [Image.open(io.BytesIO(saved(image, "JPEG"))) for image in scenes[:100]]

    groups = group_copies(thumbnails(scenes + again + scenes[:1] * 20))

    assert groups.tolist() == [*range(600), *range(100), *[0] * 20]


def frames_of_a_fixed_camera():
    frames = [scene(0) for _ in range(40)]
    for place, frame in enumerate(frames):
        left, top = 6 * (place % 10), 10 * (place // 10)
        frame.paste("black", (left, top, left + 2, top + 2))
    return frames


@pytest.mark.parametrize(
    "images",
    [
        lambda: [Image.fromarray((15 * digit).astype(np.uint8)) for digit in load_digits().images],
        lambda: map(Image.fromarray, np.random.default_rng(0).integers(0, 256, (600, 8, 8), np.uint8)),
        lambda: [Image.new("L", (8, 8), shade) for shade in (0, 1, *range(100, 250, 10))],
        frames_of_a_fixed_camera,
    ],
    ids=["digits", "noise", "plain", "fixed camera"],
)
def test_images_that_are_only_alike_are_no_copies(images):
    assert group_copies(thumbnails(images())) is None
