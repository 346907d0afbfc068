"""Disk space comes back: from SQLite's file, and from the cache of remote storage."""

import os
import sqlite3
from contextlib import closing

import pytest

from normlab.records import Series
from normlab.service import trash
from normlab.service.context import Service
from normlab.service.store import cache, metrics
from normlab.service.store.files import Storage
from normlab.service.store.tables import Dataset
from normlab.web.serve import migrate
from tests.support.stores import claim, queue_runs
from tests.support.waiting import eventually

MEGABYTE = 2**20


def log_megabytes(service, megabytes):
    (run_id,) = queue_runs(service)
    steps = list(range(megabytes * MEGABYTE // metrics.POINT.itemsize))
    with service.database.writing() as session:
        metrics.append(session, run_id, "loss", Series(steps=steps, values=steps))
    return run_id


@pytest.mark.parametrize("is_older", [False, True], ids=["new", "made without auto_vacuum"])
def test_sqlites_file_shrinks_after_a_deletion(settings, is_older):
    file = settings.data_dir / "normlab.sqlite"
    if is_older:
        with closing(sqlite3.connect(file)) as older:
            older.executescript("PRAGMA auto_vacuum=NONE; VACUUM")
    service = Service.open(settings)
    kept, deleted = log_megabytes(service, 1), log_megabytes(service, 8)
    service.database.close()
    migrate(settings)
    assert file.stat().st_size > 9 * MEGABYTE

    trash.delete_run(service, deleted)
    trash.empty(service)
    with service.reconciler.running():
        eventually(lambda: file.stat().st_size < 3 * MEGABYTE, "a smaller file")

    with service.database.reading() as session:
        assert metrics.read_values(session, kept, "loss").tolist() == list(range(MEGABYTE // 16))


def test_the_cache_loses_what_is_deleted_and_then_the_least_recently_used(store, tmp_path):
    remote = Storage(f"memory://{tmp_path.name}", tmp_path / "cache")
    with store.database.writing() as session:
        digits = session.get_one(Dataset, "digits")
        columns = {column.key: getattr(digits, column.key) for column in Dataset.__table__.columns}
        for name in ("old", "used again", "newer"):
            session.add(Dataset(**columns | {"name": name, "folder": f"datasets/{name}"}))
    folders = [digits.folder, "datasets/used again", "datasets/old", "datasets/newer", "models/deleted"]
    for used_at, folder in enumerate(folders):
        (source := tmp_path / "source").mkdir()
        (source / "file").write_bytes(bytes(100))
        remote.put(source, folder)
        os.utime(remote.local(folder), (used_at, used_at))
    remote.local("datasets/used again")
    queue_runs(store)
    claim(store)

    def left_within(most_bytes):
        cache.trim(store.database, remote, most_bytes)
        return {copy.folder for copy in remote.cached_copies()}

    assert left_within(400) == set(folders[:4])
    assert left_within(300) == {digits.folder, "datasets/used again", "datasets/newer"}
    assert left_within(1) == {digits.folder, "datasets/used again"}
    assert (remote.local("datasets/old") / "file").read_bytes() == bytes(100)
