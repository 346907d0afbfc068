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


def fill(ballast):
    with suppress(OSError), ballast.open("ab", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


def test_a_run_waits_out_a_full_disk(disk, tmp_path):
    ballast = disk / "ballast"

    def is_stuck():
        """At once, or at its end if SQLite's log still has room that it can use again."""
        fill(ballast)
        return "waits until it can write" in service.log() or "once there is room" in service.run_log(run_id)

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


def test_on_a_full_disk_the_service_starts_and_one_can_log_in_and_delete(disk, tmp_path):
    table = "x,label\n" + "".join(f"{row * 37 % 23 / 7},{row % 2}\n" for row in range(100))
    with LiveService(tmp_path, workers=0, data_dir=disk / "data", token="a long secret") as service:
        service.api.post(
            "/datasets", data={"name": "table", "label": "label"}, files={"file": table.encode()}
        ).raise_for_status()
        service.submit(tiny_spec(seeds=list(range(1000)), dataset="table"))
        (run_id,) = service.submit(tiny_spec())
        service.stop()
        fill(disk / "ballast")
        service.start()
        fill(disk / "ballast")
        assert service.api.post("/experiments", json=tiny_spec(seeds=list(range(100)))).status_code == 503

        assert service.api.post(f"{service.url}/login", data={"token": "a long secret"}).status_code == 303
        for path in (f"/runs/{run_id}", "/experiments/1", "/datasets/table"):
            fill(disk / "ballast")
            assert service.api.delete(path).status_code == 204
            assert service.api.get(path).status_code == 404
            fill(disk / "ballast")
            assert service.api.delete("/trash").status_code == 204
