"""From stored photographs to the square that a network takes."""

import numpy as np
import pytest
import torch
from PIL import Image

from normlab.datasets.format import open_dataset
from normlab_workers.runtime.devices import CPU
from normlab_workers.training import load_checkpoint
from normlab_workers.training.data import samples
from normlab_workers.training.setup import Setup
from tests.datasets.prepared import from_content, saved, zipped
from tests.pretrained.test_training import file_of, first_network, succeeded

SMALL = {"preset": {"type": "convnet", "channels": [2], "hidden_channels": []}}


def photographs(folder, **options):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 4, 8, 3), np.uint8)
    files = {
        f"{n % 2}/{n}.jpg": saved(Image.fromarray(each).resize((400, 200)), "JPEG")
        for n, each in enumerate(pixels)
    }
    from_content(folder, zipped(files), **options)
    return folder


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return photographs(tmp_path_factory.mktemp("wide"))


def test_a_small_network_shrinks_them_and_its_export_takes_the_stored_size(command, wide):
    made = command(SMALL, {"training.random_crop": {}}, dataset=wide)
    run, setup = succeeded(made), Setup(made, CPU)
    stored, (shrunk, _) = torch.tensor(open_dataset(wide).val.x).float(), setup.val.take(torch.arange(3))

    assert (stored.shape, shrunk.shape) == ((3, 3, 128, 256), (3, 3, 32, 64))
    assert setup.plan.layers[0].input_shape == (3, 64, 64)
    exported = torch.export.load(file_of(run, "model.pt2")).module()
    torch.testing.assert_close(exported(stored), load_checkpoint(file_of(run)).eval()(shrunk))


def test_a_split_too_large_to_keep_shrunk_gives_the_same_batches(command, wide, monkeypatch):
    made, rows = command(SMALL, dataset=wide), torch.tensor([2, 0])
    kept = Setup(made, CPU).val.take(rows)
    monkeypatch.setattr(samples, "MAX_RESIDENT_BYTES", 0)

    torch.testing.assert_close(Setup(made, CPU).val.take(rows), kept, rtol=0, atol=0)


@pytest.mark.parametrize("network", [SMALL, {"pretrained": "test_resnet"}])
@pytest.mark.parametrize(("fit", "rows", "columns"), [("pad", 8, 8), ("crop", 16, 16), ("stretch", 16, 8)])
def test_a_square_in_a_photograph_stays_one_unless_it_is_stretched(
    command, tmp_path, network, fit, rows, columns
):
    scale = first_network(
        command(network | {"image_size": 32}, dataset=photographs(tmp_path, fit=fit))
    )._input
    image = torch.zeros(1, 3, 128, 256)
    image[..., 32:96, 96:160] = 255

    bright = scale(image)[0, 0] > 0.5

    assert (bright.shape, bright.any(1).sum(), bright.any(0).sum()) == ((32, 32), rows, columns)
