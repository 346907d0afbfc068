"""Each release's data folder, opened by this version."""

import hashlib
import io
import json
import shutil

import pytest
import torch

from normlab_workers.training import load_checkpoint
from tests.support.live import LiveService


def unpacked(release, folder):
    shutil.unpack_archive(release / "data.zip", folder / "data")
    return folder


@pytest.fixture(scope="module")
def opened(release, tmp_path_factory):
    with LiveService(unpacked(release, tmp_path_factory.mktemp("release")), workers=0) as service:
        yield service


def cut_to(shape, value):
    """`value` without the fields that were added since `shape` was recorded."""
    if isinstance(shape, dict) and isinstance(value, dict):
        return {key: cut_to(shape[key], value[key]) for key in shape if key in value}
    if isinstance(shape, list) and isinstance(value, list) and len(shape) == len(value):
        return list(map(cut_to, shape, value))
    return pytest.approx(value, rel=1e-9) if isinstance(value, float) else value


def test_every_answer_is_as_it_was(opened):
    answers = json.loads((opened.data_dir / "answers.json").read_text())

    assert len(answers) > 50
    for path, recorded in answers.items():
        assert recorded == cut_to(recorded, opened.get(path)), path


def test_every_run_has_its_page_its_log_and_a_spec_that_is_still_valid(opened):
    for run in opened.get("/runs")["items"]:
        assert opened.api.get(f"{opened.url}/runs/{run['id']}").is_success
        assert opened.post("/experiments/validate", run["spec"])["total_steps"] == run["total_steps"]
        if run["status"] in ("succeeded", "failed"):
            assert "Training" in opened.run_log(run["id"])
            assert opened.get(f"/runs/{run['id']}/diagnosis")["health"]


def test_every_checkpoint_downloads_and_its_two_formats_agree(opened, tmp_path):
    compared = 0
    for run in opened.get("/runs", status="succeeded")["items"]:
        for checkpoint in opened.get(f"/runs/{run['id']}/checkpoints")["items"]:
            files = {}
            for file in checkpoint["files"]:
                files[file["name"]] = opened.download(run["id"], file["name"], checkpoint["ref"])
                assert hashlib.sha256(files[file["name"]]).hexdigest() == file["sha256"]
            (tmp_path / "model.safetensors").write_bytes(files["model.safetensors"])
            x = torch.ones(3, *json.loads(files["model.json"])["input_shape"])

            exported = torch.export.load(io.BytesIO(files["model.pt2"])).module()

            torch.testing.assert_close(load_checkpoint(tmp_path / "model.safetensors").eval()(x), exported(x))
            compared += 1
    assert compared >= 9


def test_its_paused_run_goes_on_and_its_datasets_train(release, tmp_path):
    with LiveService(unpacked(release, tmp_path)) as service:
        (paused,) = service.get("/runs", status="paused")["items"]
        service.post(f"/runs/{paused['id']}/resume")

        assert service.wait_for(paused["id"])["resumed_from_step"] == paused["step"] > 0
        for run in service.get("/runs", status="succeeded")["items"]:
            assert service.train(run["spec"])["dataset_hash"] == run["dataset_hash"]
