import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from normlab.datasets.format import open_dataset, read_manifest
from normlab.spec import plan_network
from normlab_workers import protocol
from normlab_workers.models.files import write_tensors
from normlab_workers.models.network import build_network
from normlab_workers.models.pt2 import Pt2Writer
from normlab_workers.training import load_checkpoint
from tests.training.runs import make_command, run_here

PLAIN_PYTORCH = """
import sys
for package in ("normlab", "normlab_kernels", "normlab_workers", "numba"):
    sys.modules[package] = None
import numpy as np, torch

for path, data, split in zip(*[iter(sys.argv[1:])] * 3):
    model = torch.export.load(path).module()
    x, y = (torch.from_numpy(np.load(f"{data}/{split}_{name}.npy")) for name in "xy")
    logits = model(x.float())
    torch.testing.assert_close(model(x[:1].float()), logits[:1], rtol=1e-4, atol=1e-4)
    print((logits.argmax(1) == y).double().mean().item())
"""


@pytest.fixture(scope="module")
def run(command):
    """Its large, constant learning rate makes the last weights worse than the best."""
    patch = {
        "training": {"epochs": 6, "schedule": "constant", "optimizer": {"lr": 1.5}},
        "network.norm.momentum": 0.9,
    }
    run = run_here(command(patch))
    assert run.checkpoint("best").step < run.checkpoint("last").step
    return run


@pytest.fixture(scope="module")
def table_run(table, tmp_path_factory):
    patch = {"network": {"preset": "mlp"}, "training.epochs": 10, "checkpoints.onnx": True}
    return run_here(make_command(table, tmp_path_factory.mktemp("work"), patch))


def test_exported_models_give_their_scores_where_normlab_cannot_be_imported(run, table_run, digits, table):
    cases = [
        (run.checkpoint("best"), digits, "test"),
        (run.checkpoint("last"), digits, "val"),
        (run.checkpoint("recalibrated"), digits, "val"),
        (run.checkpoint("recalibrated"), digits, "test"),
        (table_run.checkpoint("best"), table, "test"),
    ]
    arguments = [part for written, *data in cases for part in (written.folder / "model.pt2", *data)]
    printed = subprocess.check_output([sys.executable, "-c", PLAIN_PYTORCH, *arguments], text=True)
    reported = [getattr(written.scores, f"{split}_accuracy") for written, _, split in cases]
    assert list(map(float, printed.split())) == pytest.approx(reported)
    assert (reported[0], reported[-1]) == (
        run.outcome.results.test_accuracy,
        table_run.outcome.results.test_accuracy,
    )
    assert reported[-1] > 0.85


def test_a_run_that_reuses_a_trace_exports_its_own_weights(command):
    first, second = (run_here(command({"training.steps": 2, "seeds": [seed]})) for seed in (1, 2))
    for run in (first, second):
        exported = torch.export.load(run.checkpoint("last").folder / "model.pt2").state_dict
        torch.testing.assert_close(exported, run.weights("last"), rtol=0, atol=0)


def test_each_onnx_model_has_its_own_checkpoints_weights(table_run, table):
    val = open_dataset(table).val
    assert np.isnan(val.x).any()
    for written in table_run.of(protocol.CheckpointWritten):
        session = onnxruntime.InferenceSession(written.folder / "model.onnx")
        (logits,) = session.run(["logits"], {"input": np.array(val.x)})
        loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(val.y))
        assert loss.item() == pytest.approx(written.scores.val_loss, rel=1e-4)


def test_the_files_hold_no_pickle_and_no_path_of_the_worker(table_run):
    folder = table_run.of(protocol.CheckpointWritten)[-1].folder
    with zipfile.ZipFile(folder / "model.pt2") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    assert not any(b"data.pkl" in content for content in entries.values())
    for content in [*entries.values(), *(file.read_bytes() for file in folder.iterdir())]:
        for path in (Path(torch.__file__).parent, Path(protocol.__file__).parent, folder.parent):
            assert bytes(path) not in content


def test_model_json_describes_the_input(run, table_run):
    image, table = (
        json.loads((r.checkpoint("best").folder / "model.json").read_text()) for r in (run, table_run)
    )
    assert image == {
        "format_version": 2,
        "thresholds": None,
        "torch_version": torch.__version__,
        "kind": "image",
        "input_shape": [1, 8, 8],
        "horizon": None,
        "task": "classification",
        "label": None,
        "classes": list("0123456789"),
        "columns": [],
        "image": {
            "size": [8, 8],
            "mode": "L",
            "resize": None,
            "fit": "stretch",
            "depth": 8,
            "background": None,
            "network_size": None,
            "square_fit": "stretch",
        },
    }
    assert (table["input_shape"], table["classes"], table["image"]) == ([3], ["no", "yes"], None)
    assert table["columns"] == [
        {"name": "größe", "categories": None, "has_other": False},
        {"name": "colour", "categories": ["blue", "green", "red"], "has_other": False},
        {"name": "mass", "categories": None, "has_other": False},
    ]


def test_recalibration_changes_only_the_running_statistics(run):
    last, recalibrated = run.weights("last"), run.weights("recalibrated")
    changed = {key.rpartition(".")[2] for key in last if not torch.equal(last[key], recalibrated[key])}
    assert changed == {"running_mean", "running_var"}


def test_load_checkpoint_rebuilds_a_trainable_module_from_the_one_file(run, digits, tmp_path):
    path = tmp_path / "renamed.safetensors"
    path.write_bytes((run.checkpoint("last").folder / "model.safetensors").read_bytes())
    with safe_open(path, "pt") as file:
        assert file.metadata()["format_version"] == "2"
        assert json.loads(file.metadata()["spec"])["training"]["epochs"] == 6
    model, val = load_checkpoint(str(path)), open_dataset(digits).val

    def loss():
        return torch.nn.functional.cross_entropy(model(torch.tensor(val.x).float()), torch.tensor(val.y))

    assert model.training
    model.eval()
    assert loss().item() == pytest.approx(run.checkpoint("last").scores.val_loss, rel=1e-4)
    model.train()
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.05), loss()
    before.backward()
    optimizer.step()
    assert loss() < before


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: write_tensors(path, {}, {}, version=3), "format version 3.*Upgrade normlab"),
        (lambda path: write_tensors(path, {}, {}, version=1), "not a normlab checkpoint"),
        (lambda path: write_tensors(path, {}, {"spec": '{"new": 1}', "dataset": "{}"}, 2), "Upgrade normlab"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "not written by normlab"),
        (lambda path: path.write_text("{}"), "not a safetensors file"),
    ],
)
def test_load_checkpoint_refuses_other_files_clearly(tmp_path, write, message):
    write(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path / "model.safetensors")


def test_metadata_keeps_any_text(tmp_path):
    text = {"z": 'größe "\\ \n\x01\x7f\u2028 😀', "a": ""}
    write_tensors(tmp_path / "file", {"weight": torch.ones(3)}, text, version=1)
    with safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata() == {**text, "format_version": "1"}
        assert file.get_tensor("weight").tolist() == [1, 1, 1]


def test_a_kept_graph_with_new_weights_is_the_archive_that_pytorch_would_write():
    def records(content):
        """All but the archive's id, which depends on their order."""
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {name: archive.read(name) for name in archive.namelist() if not name.endswith("_id")}

    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2)).eval()
    program = torch.export.export(model, (torch.zeros(2, 1, 4, 4),))
    torch.export.save(program, saved := io.BytesIO())
    writer = Pt2Writer(program, saved.getvalue())
    before = writer.write()
    for tensor in program.state_dict.values():
        tensor.data.random_(2, 100)

    torch.export.save(program, expected := io.BytesIO())
    assert records(writer.write()) == records(expected.getvalue()) != records(before)


@pytest.mark.parametrize("norm", ["l2_norm", "batch_norm"])
def test_a_first_version_checkpoint_keeps_the_bias_that_was_then_the_default(command, tmp_path, norm):
    network = {"preset": {"type": "mlp", "hidden_channels": [4], "bias": norm == "l2_norm"}, "norm": norm}
    train = command({"network": network})
    manifest = read_manifest(train.dataset_folder)
    model = build_network(plan_network(train.spec.network, manifest.facts()), manifest)
    spec = train.spec.model_dump(mode="json")
    spec["network"]["preset"]["bias"] = None
    metadata = {"spec": json.dumps(spec), "dataset": manifest.model_dump_json()}
    write_tensors(tmp_path / "old", model.state_dict(), metadata, 1)

    torch.testing.assert_close(load_checkpoint(tmp_path / "old").state_dict(), model.state_dict())
