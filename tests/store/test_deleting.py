"""Deleting, while files are being written, storage is away, or the process is killed."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from normlab.errors import Unavailable
from normlab.service import trash
from normlab.service.store import discards
from normlab.service.store.checkpoints import remove_unused_folders
from tests.support.stores import claim, queue_runs


@pytest.fixture
def run_folder(store):
    queue_runs(store)
    claim(store)
    folder = store.storage.local("runs/1")
    (folder / "1-1").mkdir(parents=True)
    (folder / "1-1" / "weights").touch()
    return folder


def impatient(service):
    """Its discards are due at once."""
    return replace(service, settings=service.settings.model_copy(update={"lease_seconds": -1}))


@pytest.mark.parametrize("worker_survives", [True, False])
def test_what_a_worker_writes_during_a_deletion_goes_too(store, run_folder, monkeypatch, worker_survives):
    def save_just_before(path, rmdir=os.rmdir, **options):
        if Path(path) == run_folder:
            (run_folder / "1-2").mkdir()
        rmdir(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", save_just_before)
        trash.delete_experiment(impatient(store), 1)
        trash.empty(impatient(store))
    assert [path.name for path in run_folder.iterdir()] == ["1-2"]

    if worker_survives:
        remove_unused_folders(store.database, store.storage, 1, up_to_attempt=1)
    else:
        discards.remove_due(store.database, store.storage)
    assert not run_folder.exists()


def test_a_deletion_succeeds_while_the_storage_is_away_and_its_files_go_later(store, run_folder, monkeypatch):
    def away(_):
        raise Unavailable("The storage cannot be reached.")

    with monkeypatch.context() as patch:
        patch.setattr(store.storage, "remove", away)
        trash.delete_run(impatient(store), 1)
        trash.empty(impatient(store))
    assert run_folder.exists()

    discards.remove_due(store.database, store.storage)
    assert not run_folder.exists()


@pytest.mark.parametrize(("seconds", "left"), [(-1, ["kept"]), (60, ["cut off", "kept"])])
def test_an_upload_that_no_row_came_to_name_goes_once_it_is_overdue(
    store, tmp_path, monkeypatch, seconds, left
):
    monkeypatch.setattr(discards, "LONGEST_UPLOAD_SECONDS", seconds)
    for name in ("kept", "cut off"):
        (tmp_path / name).mkdir()
        discards.put_provisionally(store.database, store.storage, tmp_path / name, f"uploads/{name}")
    with store.database.writing() as session:
        discards.keep(session, "uploads/kept")

    discards.remove_due(store.database, store.storage)

    assert sorted(store.storage.names("uploads")) == left
