"""Each release's data folder, opened by this version."""

import hashlib
import io
import json
import re
import shutil
from contextlib import closing, nullcontext

import pytest
import torch

from normlab import Client
from normlab.service.context import Service
from normlab.service.integrity import whole_folder
from normlab.service.store.tables import Dataset
from normlab.settings import Settings
from normlab_workers.training import load_checkpoint
from tests.support.live import LiveService

# What the service concludes or words anew for each answer. A later version may do that better.
DERIVED = re.compile(
    r"""
      /experiments/\d+/summary
    | /experiments\.items\[]\.(metric|best_\w+)
    | .*\.(health|recommended|waiting_for|metric\.label)
    """,
    re.VERBOSE,
)


def recorded_answers(service):
    return json.loads((service.data_dir / "answers.json").read_text())


def unpacked(release, folder):
    shutil.unpack_archive(release / "data.zip", folder / "data")
    return folder


@pytest.fixture(scope="module")
def opened(release, tmp_path_factory):
    with LiveService(unpacked(release, tmp_path_factory.mktemp("release")), workers=0) as service:
        yield service


def changes(recorded, answer, place=""):
    """The places where `answer` has lost or changed a stored fact of `recorded`. It may have more fields."""
    if DERIVED.fullmatch(place):
        return []
    if isinstance(recorded, dict) and isinstance(answer, dict):
        inner = [(each, answer.get(key, ...), f"{place}.{key}") for key, each in recorded.items()]
    elif isinstance(recorded, list) and isinstance(answer, list) and len(recorded) == len(answer):
        inner = [(*pair, f"{place}[]") for pair in zip(recorded, answer, strict=True)]
    else:
        same = pytest.approx(recorded, rel=1e-9) if isinstance(recorded, float) else recorded
        return [] if answer == same else [f"{place}: {recorded!r} became {answer!r}"]
    return [change for each in inner for change in changes(*each)]


@pytest.mark.parametrize(
    ("items", "is_whole"),
    [
        ([{"score": 0.5, "error": None, "health": "error", "new": 1}], True),
        ([{"score": 0.6, "error": None}], False),
        ([{"score": None, "error": None}], False),
        ([{"score": 0.5}], False),
        ([], False),
    ],
)
def test_the_comparison_tells_a_changed_fact_from_a_new_judgment_or_field(items, is_whole):
    recorded = {"items": [{"score": 0.5, "error": None, "health": "healthy"}]}

    assert (changes(recorded, {"items": items}) == []) == is_whole


def test_every_stored_fact_is_as_it_was(opened):
    answers = recorded_answers(opened)

    assert len(answers) > 50
    for path, recorded in answers.items():
        assert changes(recorded, opened.get(path), path) == []


def test_every_experiment_has_a_summary_of_all_its_runs(opened):
    for experiment in opened.get("/experiments")["items"]:
        summary = opened.get(f"/experiments/{experiment['id']}/summary")
        runs = opened.get(f"/experiments/{experiment['id']}")["runs"]

        assert {each for row in summary["items"] for each in row["run_ids"]} == {run["id"] for run in runs}


def test_every_run_has_its_page_its_log_and_a_spec_that_is_still_valid(opened):
    for run in opened.get("/runs")["items"]:
        assert opened.api.get(f"{opened.url}/runs/{run['id']}").is_success
        if run["kind"] != "trained":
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

    for dataset in ("table", "images"):
        scores = [run["score"] for run in runs if run["dataset"] == dataset]
        assert scores == sorted(scores, reverse=True) != []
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
            if run["kind"] != "trained":
                continue
            (tmp_path / "model.safetensors").write_bytes(files["model.safetensors"])
            x = torch.ones(3, *(size or 8 for size in json.loads(files["model.json"])["input_shape"]))
            x = x.long() if run["dataset"] == "text" else x

            exported = torch.export.load(io.BytesIO(files["model.pt2"])).module()

            torch.testing.assert_close(load_checkpoint(tmp_path / "model.safetensors").eval()(x), exported(x))
            compared += 1
    assert compared >= 9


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


def test_its_specs_train_the_same_network_on_the_same_data_again(working):
    recorded = recorded_answers(working)
    runs = [run for path, run in recorded.items() if re.fullmatch(r"/runs/\d+", path)]
    ended = [
        run
        for run in runs
        if run["status"] in ("succeeded", "failed")
        and run.get("kind", "trained") == "trained"
        and not run.get("tuned")
    ]

    assert len(ended) >= 7
    for old in ended:
        new = working.train(old["spec"], old["status"])
        assert (new["dataset_hash"], new["total_steps"]) == (old["dataset_hash"], old["total_steps"])
        assert (
            changes(recorded[f"/runs/{old['id']}/network"], working.get(f"/runs/{new['id']}/network")) == []
        )
