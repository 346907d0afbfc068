"""The whole data folder on a small file system of its own, which really fills up."""

import subprocess
from contextlib import suppress

import pytest

from tests.support.live import LiveService
from tests.support.recovery import assert_unharmed, fingerprint, sturdy_spec, wait_until_saved
from tests.support.specs import tiny_spec
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder], capture_output=True)
    if mounted.returncode:
        pytest.skip("mounting a small file system needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_run_waits_out_a_full_disk(disk, tmp_path):
    ballast = disk / "ballast"

    def is_stuck():
        with suppress(OSError), ballast.open("ab", buffering=0) as file:
            while file.write(bytes(4096)):
                pass
        return "waits until it can write" in service.log()

    with LiveService(tmp_path, data_dir=disk / "data") as service:
        undisturbed = fingerprint(service, *service.submit(sturdy_spec()))
        (run_id,) = service.submit(sturdy_spec())
        wait_until_saved(service, run_id)

        eventually(is_stuck, service.log)
        assert service.get(f"/runs/{run_id}")["status"] == "running"
        ballast.unlink()

        assert_unharmed(service, run_id, undisturbed)
        assert service.get(f"/runs/{run_id}")["attempt"] == 1
        service.train(tiny_spec())
