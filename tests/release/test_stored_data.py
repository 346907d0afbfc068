"""Each release's data folder, opened by this version."""

import hashlib
import io
import json
import re
import shutil
from contextlib import closing, nullcontext

import jsonschema
import pytest
import torch

from normlab import Client
from normlab.service.context import Service
from normlab.service.integrity import whole_folder
from normlab.service.store.tables import Dataset
from normlab.settings import Settings
from normlab_workers.training import load_checkpoint
from tests.release.record import RUN_PARTS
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
        if run["kind"] == "tracked":
            continue
        assert opened.post("/experiments/validate", run["spec"])["total_steps"] == run["total_steps"]
        if run["status"] in ("succeeded", "failed"):
            assert "Training" in opened.run_log(run["id"])
            assert opened.get(f"/runs/{run['id']}/diagnosis")["health"]


def test_every_dataset_passes_its_check(opened):
    service = Service.open(Settings(data_dir=opened.data_dir))
    with closing(service.database), service.database.reading() as session:
        assert len([whole_folder(service, row) for row in session.query(Dataset)]) >= 2


def test_every_run_that_succeeded_has_its_scores_and_its_rank(opened):
    ranked = opened.get("/runs", status="succeeded", order_by="val_rank")["items"]
    runs = [run for run in ranked if run["dataset"] in ("table", "images")]
    scores = [run["score"] for run in runs]

    assert scores == sorted(scores, reverse=True)
    for run in runs:
        name, results = run["metric"]["name"], run["results"]
        assert (run["score"], run["test_score"]) == tuple(
            results["scores"][split][name] for split in ("val", "test")
        )
        assert len(opened.get(f"/runs/{run['id']}/evaluation")["classes"]) == 2


def test_every_checkpoint_downloads_and_its_two_formats_agree(opened, tmp_path):
    compared = 0
    for run in opened.get("/runs", status="succeeded")["items"]:
        for checkpoint in opened.get(f"/runs/{run['id']}/checkpoints")["items"]:
            files = {}
            for file in checkpoint["files"]:
                files[file["name"]] = opened.download(run["id"], file["name"], checkpoint["ref"])
                assert hashlib.sha256(files[file["name"]]).hexdigest() == file["sha256"]
            if run["kind"] == "tracked":
                continue
            (tmp_path / "model.safetensors").write_bytes(files["model.safetensors"])
            x = torch.ones(3, *json.loads(files["model.json"])["input_shape"])

            exported = torch.export.load(io.BytesIO(files["model.pt2"])).module()

            torch.testing.assert_close(load_checkpoint(tmp_path / "model.safetensors").eval()(x), exported(x))
            compared += 1
    assert compared >= 9


def type_of(value):
    return float if value in ("NaN", "Infinity", "-Infinity") else type(value)


def lost_from(recorded, answer, place=""):
    """The places where `recorded` has a value, and `answer` has none or one of another type."""
    if recorded is None:
        return []
    if type_of(recorded) is not type_of(answer) or (recorded and answer == []):
        return [place]
    if isinstance(recorded, dict):
        inner = [(each, answer.get(key), f"{place}.{key}") for key, each in recorded.items()]
    elif isinstance(recorded, list):
        inner = [(*pair, f"{place}[]") for pair in zip(recorded, answer, strict=False)]
    else:
        return []
    return [lost for each in inner for lost in lost_from(*each)]


@pytest.mark.parametrize(
    ("answer", "lost"),
    [
        ({"items": [{"score": 0.9, "error": "new", "more": 1}]}, []),
        ({"items": [{"score": None}]}, [".items[].score"]),
        ({"items": [{"score": "0.9"}]}, [".items[].score"]),
        ({"items": [{}]}, [".items[].score"]),
        ({"items": []}, [".items"]),
    ],
)
def test_the_comparison_of_answers_notices_a_value_that_is_gone_null_or_retyped(answer, lost):
    assert lost_from({"items": [{"score": 0.5, "error": None}]}, answer) == lost


@pytest.fixture(scope="module")
def working(release, tmp_path_factory):
    with LiveService(unpacked(release, tmp_path_factory.mktemp("working"))) as service:
        yield service


def test_its_paused_run_goes_on(working):
    (paused,) = working.get("/runs", status="paused")["items"]
    working.post(f"/runs/{paused['id']}/resume")

    assert working.wait_for(paused["id"])["resumed_from_step"] == paused["step"] > 0


def test_its_checkpoints_predict_for_raw_data_as_their_exported_models_do(release, working, tmp_path):
    run_id = working.get("/runs", status="succeeded", dataset="table", order_by="id")["items"][0]["id"]
    exported = torch.export.load(io.BytesIO(working.download(run_id, "model.pt2"))).module()
    expected = exported(torch.tensor([[0.25, 2], [torch.nan, 0]])).softmax(1)[:, 1].tolist()
    (tmp_path / "new.csv").write_text("kind,size\nz,0.25\nx,NA\n")

    warns = (
        pytest.warns(UserWarning, match="stored by normlab 0.1.0")
        if release.name == "0.1.0"
        else nullcontext()
    )
    with Client(working.url) as client, warns:
        found = client.predict(run_id, tmp_path / "new.csv", ref="best")
    assert found["probability_b"] == pytest.approx(expected, abs=1e-6)


def test_its_specs_train_again_and_their_answers_have_every_value_that_they_had(release, working):
    recorded = json.loads((working.data_dir / "answers.json").read_text())
    runs = [run for path, run in recorded.items() if re.fullmatch(r"/runs/\d+", path)]
    overviews = {each["id"]: each for each in recorded["/experiments"]["items"]}
    ended = [
        run
        for run in runs
        if run["status"] in ("succeeded", "failed") and run["spec"] and not run.get("tuned")
    ]

    assert len(ended) >= 7
    for old in ended:
        old |= {"reruns": None, "continued_by": None}
        new = working.train(old["spec"], old["status"])
        assert new["dataset_hash"] == old["dataset_hash"]
        paths = {f"/runs/{old['id']}{part}": f"/runs/{new['id']}{part}" for part in RUN_PARTS}
        paths[f"/experiments/{old['experiment_id']}/summary"] = f"/experiments/{new['experiment_id']}/summary"
        for before in paths.keys() & recorded.keys():
            assert lost_from(recorded[before], working.get(paths[before])) == [], before
        overview = overviews[old["experiment_id"]] | {"origin_run_id": None}
        assert lost_from(overview, working.get(f"/experiments/{new['experiment_id']}")) == []
        # No diagnosis is recorded, since rules are corrected and added. It must keep the release's shape.
        diagnosis = working.get(f"/runs/{new['id']}/diagnosis")
        jsonschema.validate(diagnosis, answer_schema(release, "/runs/{run_id}/diagnosis"))


def answer_schema(release, route):
    document = json.loads((release / "openapi.json").read_text())
    content = document["paths"][f"/api/v1{route}"]["get"]["responses"]["200"]["content"]
    del document["components"]["schemas"]["Finding"]["properties"]["code"]["enum"]
    return content["application/json"]["schema"] | {"components": document["components"]}
