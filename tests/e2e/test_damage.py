"""Damage and deletion while a real worker trains."""

import pytest

from tests.store.test_damage import zero_the_end
from tests.support.specs import ENDLESS, tiny_spec
from tests.support.waiting import eventually

TABLE = "x,label\n" + "".join(f"{row / 8},{'ab'[row % 2]}\n" for row in range(200))


def upload(service, name, table=TABLE):
    return service.api.post(
        "/datasets", data={"name": name, "label": "label"}, files={"file": table.encode()}
    )


def damage(service, dataset):
    manifests = (service.data_dir / "files" / "datasets").glob("*/manifest.json")
    for manifest in manifests:
        if dataset["content_hash"] in manifest.read_text():
            zero_the_end(manifest.with_name("train_x.npy"))


def test_a_run_on_a_damaged_dataset_fails_by_its_name_and_the_same_upload_repairs_it(service):
    spec = tiny_spec(dataset="fragile")
    damage(service, upload(service, "fragile").json())

    run = service.train(spec, "failed")

    assert (run["attempt"], run["step"]) == (1, 0)
    assert "'fragile' is damaged" in run["error"]["message"]
    assert "Upload the same file again" in run["error"]["message"]
    assert "not the data that 'fragile' had" in upload(service, "fragile", TABLE + "0.5,a").json()["detail"]
    repaired = upload(service, "fragile").raise_for_status().json()
    assert service.train(spec)["dataset_hash"] == run["dataset_hash"]

    (run_id,) = service.submit(tiny_spec(1500, dataset="fragile"))
    service.wait_until(run_id, lambda run: run["step"])
    trainers = service.family("normlab_workers.process")
    for trainer in trainers:
        trainer.suspend()
    damage(service, repaired)
    for trainer in trainers:
        trainer.resume()
    assert "'fragile' is damaged" in service.wait_for(run_id, "failed")["error"]["message"]


@pytest.mark.slow
def test_deleting_runs_that_save_all_the_time_leaves_no_folder(service):
    for _ in range(3):
        spec = tiny_spec(ENDLESS, checkpoints={"every_seconds": 0.001})
        (run,) = service.post("/experiments", spec)["runs"]
        folder = service.data_dir / "files" / "runs" / str(run["id"])
        eventually(folder.exists, "a save")

        assert service.api.delete(f"/experiments/{run['experiment_id']}").status_code == 204
        assert service.api.delete("/trash").status_code == 204

        eventually(lambda run=run: f"run={run['id']} attempt=1 is no longer" in service.log(), service.log)
        eventually(lambda folder=folder: not folder.exists(), "the folder to go", 10)
