import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms

from normlab.datasets.format import Split, open_dataset
from normlab.spec import Spec, Training
from normlab.spec.training import RandomResizedCrop
from normlab_workers.runtime.devices import CPU
from normlab_workers.training.data import samples
from normlab_workers.training.data.batches import Augmentation, Batches
from normlab_workers.training.data.resized_crops import crop_and_resize, draw_boxes
from normlab_workers.training.data.samples import DeviceSplit
from normlab_workers.training.ranks.group import Ranks, SeveralRanks


def numbered_batches(rows, **training):
    """Each sample's label is its row."""
    split = Split(np.arange(rows * 16, dtype=np.float32).reshape(rows, 1, 4, 4), np.arange(rows))
    return Batches(DeviceSplit(split, CPU), Spec(dataset="d", network={"preset": "mlp"}, training=training))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(9, 40), st.integers(1, 9), st.integers(2, 5), st.booleans(), st.booleans())
def test_ranks_share_out_each_batch_and_an_epoch_visits_each_row_once(rows, size, ranks, drop_last, shuffle):
    augmented = {"random_crop": {"padding": 1}, "random_horizontal_flip": {}}
    batches = numbered_batches(rows, batch_size=size, drop_last=drop_last, shuffle=shuffle, **augmented)
    steps = rows // size if drop_last else -(-rows // size)
    visited = []
    for step in range(steps + 1, 2 * steps + 1):
        whole = batches.at(step, Ranks())
        parts = [batches.at(step, SeveralRanks(rank, ranks)) for rank in range(ranks)]
        assert torch.equal(torch.cat([part.inputs for part in parts]), whole.inputs)
        assert len(parts[0].targets) - len(parts[-1].targets) in (0, 1)
        visited += whole.targets.tolist()
    assert len(set(visited)) == len(visited) == (rows // size * size if drop_last else rows)
    assert visited == batches.order_at(2 * steps)[: len(visited)].tolist()
    assert shuffle or visited == sorted(visited)
    assert batches.samples_up_to(2 * steps) == 2 * len(visited)


def test_each_epoch_has_its_own_order_whichever_was_asked_for_before():
    batches = numbered_batches(30, batch_size=10)
    first, second = batches.order_at(3), batches.order_at(4)
    assert not torch.equal(first, second)
    assert torch.equal(batches.order_at(1), first)


def augment(images, **training):
    augmentation = Augmentation.draw(Training(**training), images.shape, np.random.default_rng(0), CPU)
    return augmentation.apply(images, slice(0, len(images)))


def test_a_crop_is_any_window_of_the_padded_image():
    image = torch.arange(1, 41, dtype=torch.uint8).view(2, 4, 5)
    padded = torch.nn.functional.pad(image, [1] * 4)
    windows = {str(padded[:, top : top + 4, left : left + 5]) for top in range(3) for left in range(3)}
    assert set(map(str, augment(image.expand(100, -1, -1, -1), random_crop={"padding": 1}))) == windows


def test_a_flip_mirrors_its_share_of_the_images():
    images = torch.tensor([1.0, 2.0]).expand(2000, 1, 1, 2)
    flipped = augment(images, random_horizontal_flip={"p": 0.25}).view(-1, 2)
    assert flipped.sum(1).eq(3).all()
    assert flipped[:, 0].eq(2).float().mean() == pytest.approx(0.25, abs=0.03)


def test_a_split_that_is_resident_on_the_device_gives_the_same_batches(digits, monkeypatch):
    split, rows = open_dataset(digits).train, torch.tensor([5, 0, 1200, 700])
    mapped = DeviceSplit(split, CPU)
    monkeypatch.setattr(samples, "_fits", lambda split, device: True)
    monkeypatch.setattr(samples, "UPLOAD_BYTES", 10_000)
    torch.testing.assert_close(DeviceSplit(split, CPU).take(rows), mapped.take(rows))


def test_a_resized_crop_covers_the_areas_and_ratios_that_torchvisions_does():
    shape, options = (4000, 1, 300, 400), {"scale": (0.08, 1.0), "ratio": (0.75, 1.3333)}
    torch.manual_seed(0)
    theirs = [
        transforms.RandomResizedCrop.get_params(torch.empty(shape[1:]), **options) for _ in range(shape[0])
    ]

    boxes = draw_boxes(RandomResizedCrop(**options), shape, np.random.default_rng(0))

    sides = boxes[:, 0, ::-1] * shape[2:]
    corners = (boxes[:, 1, ::-1] + 1) / 2 * shape[2:] - sides / 2
    deciles = [
        np.quantile(each, np.linspace(0.1, 0.9, 9), axis=0) for each in (np.hstack([corners, sides]), theirs)
    ]
    np.testing.assert_allclose(*deciles, atol=10)


def test_a_resized_crop_shows_its_box():
    image = torch.arange(48, dtype=torch.uint8).view(1, 1, 6, 8)
    top_right_quarter = torch.tensor([[[0.5, 0.5], [0.5, -0.5]]])

    enlarged = torch.nn.functional.interpolate(image.float(), scale_factor=2, mode="bilinear")

    torch.testing.assert_close(crop_and_resize(image, top_right_quarter), enlarged[:, :, :6, 8:])
