"""Spools that are copied or moved to another machine, also while their run goes on."""

import json
import os
import shutil
import socket
import uuid

import pytest

from normlab.tracking import track
from tests.support.tracked import SUCCEEDED, progress
from tests.support.waiting import eventually
from tests.tracking.conftest import Loop, Net


def carry(spools, target, *, remove):
    """As `rsync -a` does, which with `--remove-source-files` leaves the folders."""
    shutil.copytree(spools, target, dirs_exist_ok=True)
    for path in spools.glob("*/*") if remove else ():
        path.unlink()


def written(spools, step):
    def has_step():
        return any(b'"progress","step":%d,' % step in path.read_bytes() for path in spools.glob("*/*.jsonl"))

    eventually(has_step, f"step {step} in the spool")


@pytest.mark.parametrize("remove", [True, False])
@pytest.mark.parametrize("sync_between", [True, False])
def test_a_run_arrives_whole_in_several_copies(client, name, normlab, spools, tmp_path, remove, sync_between):
    loop, home, losses = Loop(), tmp_path / "home", []
    with track(loop.model, name, offline=True) as run:
        for step in (10, 20):
            losses += loop.train(run, 10)
            written(spools, step)
            carry(spools, home, remove=remove)
            if sync_between:
                assert "(running)" in normlab("sync", home).out
                assert "copied before it ended" in client.runs(limit=1)[0].missing[0]
        losses += loop.train(run, 10)
        run.save()
    carry(spools, home, remove=remove)
    run.log({"test/accuracy": 0.5})
    carry(spools, home, remove=remove)

    assert "(succeeded)" in normlab("sync", home).out
    (stored,) = client.runs(limit=1)
    assert client.metrics(stored.id)["train/loss"].values == [loss.item() for loss in losses]
    assert client.metrics(stored.id)["test/accuracy"].values == [0.5]
    assert (stored.missing, client.checkpoints(stored.id)[0].step) == ([], 30)
    assert list(home.iterdir()) == []


def test_a_copy_from_another_machine_is_running_until_its_records_are_old(
    client, name, normlab, spools, tmp_path, monkeypatch
):
    with track(Net(), name, offline=True) as run:
        run.log({"a": 1}, step=1)
        written(spools, 1)
        monkeypatch.setattr(socket, "gethostname", lambda: "home")
        for copy in ("fresh", "old"):
            carry(spools, tmp_path / copy, remove=False)
    for path in (tmp_path / "old").glob("*/*"):
        os.utime(path, (1e9, 1e9))

    assert "(running)" in normlab("sync", tmp_path / "fresh").out
    assert "(failed)" in normlab("sync", tmp_path / "old").out
    assert "(succeeded)" in normlab("sync").out


def test_a_spool_of_version_1_syncs_and_so_does_the_rest_that_it_stranded(client, name, normlab, spools):
    folder = spools / f"20260101-000000-{uuid.uuid4().hex}"
    request = {"name": name, "parameters": {"lr": 0.1, "hub_token": "left-in-the-spool"}}
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "request": request, "run_id": None}))
    (folder / "000001.jsonl").write_text(json.dumps(progress({"a": {1: 1}})) + "\n")
    assert "(failed)" in normlab("sync").out

    folder.mkdir()
    (folder / "000001.jsonl").write_text(f"{json.dumps(progress({'a': {2: 2}}))}\n{json.dumps(SUCCEEDED)}\n")
    assert "(succeeded)" in normlab("sync").out

    (stored,) = client.runs(limit=1)
    assert stored.parameters == {"hub_token": "[hidden]", "lr": 0.1}
    assert client.metrics(stored.id)["a"].values == [1, 2]
