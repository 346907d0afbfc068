import hashlib
import subprocess
import sys

import pytest
import s3fs

from normlab.errors import CannotStart, Unavailable
from normlab.service.scratch import scratch_folder
from normlab.service.store.files import CHUNK_BYTES, Storage, describe_files
from tests.support.s3 import Outage, s3_bucket

CONTENT = bytes(range(256)) * (CHUNK_BYTES // 100)


@pytest.fixture(params=["folder", "s3"])
def storage(request, tmp_path, monkeypatch):
    if request.param == "folder":
        yield Storage(str(tmp_path / "files [1]"), tmp_path / "cache")
        return
    with s3_bucket() as (url, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield Storage(url, tmp_path / "cache")


def test_a_folder_is_stored_read_cached_and_removed(storage, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    (source / "weights").write_bytes(CONTENT)
    (source / "empty").touch()
    files = describe_files(source)
    assert files[1].sha256 == hashlib.sha256(CONTENT).hexdigest()

    storage.put(source, "runs/1/1-1")

    assert not source.exists()
    assert (storage.names("runs/1"), storage.names("runs/2")) == (["1-1"], [])
    assert storage.size("runs/1/1-1/weights") == len(CONTENT)
    assert b"".join(storage.read("runs/1/1-1/weights", 5, len(CONTENT) - 1)) == CONTENT[5:-1]
    local = storage.local("runs/1/1-1")
    assert describe_files(local) == files
    assert storage.local("runs/1/1-1") == local

    storage.remove("runs/1")
    storage.remove("runs/1")
    assert storage.names("runs/1") == []
    assert not local.exists()
    with pytest.raises(FileNotFoundError):
        storage.get("runs/1/1-1", tmp_path / "copy")


@pytest.mark.parametrize("status", [500, 502, 503, 504])
def test_an_error_of_the_s3_server_is_an_outage_and_loses_nothing(tmp_path, monkeypatch, status):
    outage, source = Outage(), tmp_path / "source"
    with s3_bucket(outage) as (url, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        storage = Storage(url, tmp_path / "cache")
        source.mkdir()
        (source / "weights").write_bytes(b"weights")
        for operation in [
            lambda: storage.put(source, "runs/1"),
            lambda: storage.names("runs/1"),
            lambda: storage.size("runs/1/weights"),
            lambda: list(storage.read("runs/1/weights", 0, 7)),
            lambda: storage.get("runs/1", tmp_path / "copy"),
            lambda: storage.local("runs/1"),
            lambda: storage.remove("runs/1"),
        ]:
            outage.status = status
            with pytest.raises(Unavailable):
                operation()
            outage.status = None
            operation()
    assert (tmp_path / "copy" / "weights").read_bytes() == b"weights"


def test_a_folder_that_cannot_be_written_is_named_with_its_remedy(tmp_path, monkeypatch):
    storage = Storage(str(tmp_path), tmp_path / "cache")
    monkeypatch.setattr("os.access", lambda path, mode: False)  # Root may write anywhere.
    storage.require_writable("runs")
    (tmp_path / "runs").mkdir()
    with pytest.raises(CannotStart, match=rf"chown -R \d+ {tmp_path}$"):
        storage.require_writable("runs")


def test_scratch_of_a_dead_process_is_removed_and_that_of_a_live_one_is_not(settings):
    die_inside = (
        "import os; from normlab.service.scratch import *; "
        "held = scratch_folder(Settings()); print(held.__enter__(), flush=True); os._exit(0)"
    )
    with scratch_folder(settings) as live:
        orphan = subprocess.check_output(
            [sys.executable, "-c", die_inside], env=settings.as_environment(), text=True
        )
        assert {str(folder) for folder in settings.scratch_dir.iterdir()} == {str(live), orphan.strip()}
        with scratch_folder(settings) as another:
            assert set(settings.scratch_dir.iterdir()) == {live, another}
    assert list(settings.scratch_dir.iterdir()) == []
