"""Stored datasets that something has damaged."""

import os
import shutil

import pytest
import s3fs

from normlab.datasets import integrity
from normlab.datasets.format import Manifest
from normlab.service import datasets
from normlab.service.integrity import Damaged, whole_folder
from normlab.service.store.tables import Dataset
from normlab.settings import Settings
from normlab.web.serve import migrate
from tests.support.in_process import api_client
from tests.support.s3 import s3_bucket


def row_of(service, name="digits"):
    with service.database.reading() as session:
        return session.get_one(Dataset, name)


def zero_the_end(file):
    """It keeps its size and its time of modification."""
    status = file.stat()
    with file.open("r+b") as content:
        content.seek(status.st_size // 2)
        content.write(bytes(status.st_size - content.tell()))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def change_the_scaling(file):
    manifest = Manifest.model_validate_json(file.read_bytes())
    manifest.scaling.std[0] += 1
    file.write_text(manifest.model_dump_json())


DAMAGES = {
    "zeroed": ("train_x.npy", zero_the_end),
    "labels zeroed": ("test_y.npy", zero_the_end),
    "truncated": ("val_x.npy", lambda file: os.truncate(file, 200)),
    "missing": ("train_y.npy", os.remove),
    "all missing": ("", shutil.rmtree),
    "unreadable manifest": ("manifest.json", zero_the_end),
    "another manifest": ("manifest.json", change_the_scaling),
    "preview": ("preview.json", zero_the_end),
}


@pytest.mark.parametrize("kind", DAMAGES)
def test_damage_is_found_also_after_a_check_that_passed_and_digits_is_installed_anew(api, settings, kind):
    file, damage = DAMAGES[kind]
    damage(whole_folder(api.service, row_of(api.service)) / file)

    with pytest.raises(Damaged, match=r"dataset 'digits' is damaged: .*normlab migrate"):
        whole_folder(api.service, row_of(api.service))

    assert api.get("/datasets/digits").json()["damaged"]
    assert "is damaged" in api.get("http://localhost/datasets/digits").text
    migrate(settings)
    assert not api.get("/datasets/digits").json()["damaged"]
    assert whole_folder(api.service, row_of(api.service)).exists()


def test_a_dataset_is_hashed_once_for_all_runs(api, monkeypatch):
    checked = []
    monkeypatch.setattr(
        "normlab.service.integrity.find_damage", lambda *args: checked.append(integrity.find_damage(*args))
    )
    for _ in range(3):
        whole_folder(api.service, row_of(api.service))
    assert checked == [None]


def test_a_restored_backup_clears_the_mark(api):
    file = whole_folder(api.service, row_of(api.service)) / "preview.json"
    backup = file.read_bytes()
    file.unlink()
    assert "is damaged" in api.get("/datasets/digits/preview").json()["detail"]
    assert row_of(api.service).damaged

    file.write_bytes(backup)
    whole_folder(api.service, row_of(api.service))
    assert not row_of(api.service).damaged


def test_a_bad_cached_copy_is_fetched_anew_and_a_bad_original_is_reported(tmp_path, monkeypatch):
    with s3_bucket() as (url, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        migrate(settings := Settings(data_dir=tmp_path, storage_url=url))
        with api_client(settings) as api:
            service, row = api.service, row_of(api.service)
            file = whole_folder(service, row) / "train_x.npy"
            content = file.read_bytes()

            zero_the_end(file)
            whole_folder(service, row)
            assert file.read_bytes() == content
            assert not datasets.describe(row_of(service)).damaged

            zero_the_end(file)
            s3fs.S3FileSystem().put_file(str(file), f"{url}/{row.folder}/train_x.npy")
            with pytest.raises(Damaged, match="checksum"):
                whole_folder(service, row)
