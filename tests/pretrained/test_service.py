"""Fine-tuning and continuing through a real service, its client and its commands."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

from benchmarks.fashion_mnist import DEBIAN_FOLDER, train_split
from normlab.errors import Conflict, Invalid
from tests.cli.conftest import client, normlab  # noqa: F401
from tests.support.models import fine_tuning_spec, weights_file
from tests.support.specs import ENDLESS, tiny_spec
from tests.support.waiting import PATIENCE_SECONDS

# The fixtures above are taken by name.
# ruff: noqa: F811


def finished(client, experiment):
    runs = client.wait(experiment.id, timeout=PATIENCE_SECONDS).runs
    assert [run.error for run in runs] == [None] * len(runs)
    return runs


def weights(service, run_id, ref):
    return safetensors.torch.load(service.download(run_id, "model.safetensors", ref))


def test_from_a_file_to_a_continued_run(normlab, client, service, tmp_path):
    (tmp_path / "own weights.safetensors").write_bytes(weights_file("test_resnet"))

    added = normlab(
        "models", "add", "own weights.safetensors", "--architecture", "test_resnet", "--std", 1, 1, 1
    )
    spec = fine_tuning_spec("own-weights")
    spec["network"]["norm"] = "batch_norm"  # Live statistics count their steps.
    (first,) = finished(client, client.submit(spec))
    printed = normlab("continue", first.id, "--steps", 2, "--wait", "--json").out

    assert "std [1.0, 1.0, 1.0]" in added.out
    assert "own-weights" in normlab("models", "list").out
    assert first.model_hash in normlab("models", "show", "own-weights").out
    (second,) = json.loads(printed)["runs"]
    assert (second["step"], second["model"], second["backend"]) == (2, "own-weights", "cpu")
    assert weights(service, second["id"], "last")["bn1.num_batches_tracked"] == 10_000 + 3 + 2
    digits = np.random.default_rng(0).integers(17, size=(20, 1, 8, 8), dtype=np.uint8)
    (exported,) = client.download(first.id, tmp_path, ref="best", files=["model.pt2"])
    expected = torch.export.load(exported).module()(torch.tensor(digits).float()).argmax(1)
    assert client.predict(first.id, digits, ref="best")["prediction"] == list(map(str, expected.tolist()))
    assert "is in use" in normlab("models", "delete", "own-weights", "--yes", status=1).err


def test_a_run_outlives_the_one_that_it_continues(client, service):
    (first,) = finished(client, client.submit(tiny_spec(30)))
    last, still = (
        weights(service, first.id, "last"),
        {"training.optimizer.lr": 0, "network.norm.frozen": True},
    )
    blocker = client.submit(tiny_spec(ENDLESS, resources={"threads": 1024}, priority=1))
    second = client.continue_run(first.id, steps=2, patch=still)
    (queued,) = second.runs
    copies = service.data_dir / "files/starting_points"
    kept = set(copies.iterdir())

    assert client.run(first.id).continued_by == [queued.id]
    assert (queued.started_from.run_id, queued.started_from.ref, queued.started_from.step) == (
        first.id,
        "last",
        30,
    )
    with pytest.raises(Conflict, match="may still change"):
        client.continue_run(blocker.runs[0].id)
    client.delete_run(first.id)
    assert client.run(queued.id).status == "queued"
    client.delete_experiment(blocker.id)

    finished(client, second)
    (again,) = finished(client, client.rerun(queued.id))
    for run in (queued, again):
        torch.testing.assert_close(weights(service, run.id, "last"), last, rtol=0, atol=0)
    client.delete_run(queued.id)
    client.empty_trash(client.trash()[0].id)
    assert set(copies.iterdir()) == kept
    client.delete_run(again.id)
    client.empty_trash(client.trash()[0].id)
    assert len(kept - set(copies.iterdir())) == 1
    with pytest.raises(Invalid, match=f"network.start_from: There is no run {first.id}"):
        client.submit(again.spec)


@pytest.mark.slow
def test_the_features_of_a_model_from_the_hub_tell_clothes_apart(normlab, client, tmp_path):
    pixels, labels = train_split(DEBIAN_FOLDER)
    np.savez(tmp_path / "few.npz", x=pixels[:600], y=labels[:600])
    client.add_dataset(tmp_path / "few.npz", "few-clothes")
    spec = fine_tuning_spec("resnet18.a1_in1k", image_size=64, freeze="backbone", norm={"frozen": True})
    spec["training"] = {"steps": 30, "batch_size": 32, "optimizer": {"type": "adamw", "lr": 0.01}}

    fetched = normlab("models", "fetch", "timm/resnet18.a1_in1k").out
    (run,) = finished(client, client.submit(spec))

    assert "11,176,512 parameters below its head and 20 batch norms" in fetched
    assert run.test_score > 0.6
