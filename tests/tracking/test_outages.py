"""Nothing is lost or doubled, whatever happens to the service or to the training process."""

import json
import math
import socket
import subprocess
import sys

import pytest
from torch import nn

from normlab import Client
from normlab.tracking import TrackingWarning, outbox, track
from tests.support.live import LiveService
from tests.support.nginx import BareNginx
from tests.support.programs import free_port
from tests.support.waiting import eventually
from tests.tracking.conftest import Loop, Net


def test_a_kill_of_the_service_half_way_loses_no_point(tmp_path, spools):
    with LiveService(tmp_path, workers=0) as service, Client(service.url) as client:
        loop = Loop()
        with track(loop.model, url=service.url, offline=False) as run:
            losses = loop.train(run, 30)
            eventually(lambda: client.run(run.id).step == 30, "the first points")
            losses += loop.train(run, 20)
            service.kill()
            losses += loop.train(run, 50)
            run.save()
            service.start()
            losses += loop.train(run, 20)

        series = client.metrics(run.id)["train/loss"]
        assert (series.steps, series.values) == (list(range(1, 121)), [loss.item() for loss in losses])
        assert (client.run(run.id).status, client.checkpoints(run.id)[0].step) == ("succeeded", 100)
    assert list(spools.iterdir()) == []


def test_a_service_that_never_answers_holds_up_no_step(client, name, normlab, monkeypatch):
    monkeypatch.setattr(outbox, "START_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(outbox, "END_PATIENCE_SECONDS", 0.1)
    loop = Loop()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        with pytest.warns(TrackingWarning, match="broke off"):
            run = track(loop.model, name, url=f"127.0.0.1:{silent.getsockname()[1]}")
        loop.train(run, 50)
        run.finish()

    normlab("sync")
    assert client.runs(limit=1)[0].step == 50


def test_sync_sends_a_run_that_was_offline_throughout(client, name, normlab, spools):
    loop = Loop()
    with pytest.warns(TrackingWarning, match="Cannot reach"):
        run = track(loop.model, name, url=f"127.0.0.1:{free_port()}")
    with run:
        loop.train(run, 10)
        run.save()
        losses = loop.train(run, 10)
        run.save()
        assert "still going" in normlab("sync").out
    assert run.id is None
    assert len(list(spools.glob("*/*.weights"))) == 1
    with max(spools.glob("*/*.jsonl")).open("ab") as segment:
        segment.write(b'{"kind":"progress","st')

    assert "(succeeded)" in normlab("sync").out

    (stored,) = client.runs(limit=1)
    assert (stored.experiment_name, client.checkpoints(stored.id)[0].step) == (name, 20)
    assert stored.started_at < stored.finished_at < stored.created_at
    assert client.metrics(stored.id)["train/loss"].values[10:] == [loss.item() for loss in losses]
    assert "Nothing is waiting" in normlab("sync").out


def test_series_past_the_limit_hold_back_neither_the_others_nor_the_score(client, name, normlab, spools):
    with track(Net(), name) as run:
        for step in (1, 2, 3):
            run.log({str(index): step for index in range(22)}, step=step)
        eventually(lambda: client.run(run.id).missing, "a note of what is missing")
        run.log({"0": 4, "21": 4, "val/acc": 0.9}, step=4)

    stored = client.run(run.id)
    assert (stored.status, stored.step, stored.score) == ("succeeded", 4, 0.9)
    assert client.metrics(run.id)["0"].values == [1, 2, 3, 4]
    assert stored.missing == [
        "Points of 2 series, such as 20, were not stored. "
        "A run may have 20 series (NORMLAB_MAX_SERIES_PER_RUN)."
    ]
    assert "NORMLAB_MAX_SERIES_PER_RUN" in normlab("sync", status=1).err
    (kept,) = (json.loads(path.read_text())["series"] for path in spools.glob("*/*.jsonl"))
    assert {name: series["values"] for name, series in kept.items()} == {"20": [1, 2, 3], "21": [1, 2, 3, 4]}


class FullDisk(BareNginx):
    """It answers for weights as a service with a full disk does."""

    def server_block(self):
        problem = json.dumps({"title": "Unavailable", "status": 503, "detail": "The disk is full."})
        weights = f"client_max_body_size 0; location ~ /checkpoints/ {{ return 503 '{problem}'; }}"
        return super().server_block().replace("location /", f"{weights} location /")


@pytest.mark.parametrize(
    ("proxy", "cause"), [(BareNginx, "client_max_body_size"), (FullDisk, "disk is full")]
)
def test_weights_that_cannot_be_stored_hold_back_nothing(client, name, normlab, monkeypatch, proxy, cause):
    monkeypatch.setattr(outbox, "SEND_SECONDS", 0.05)
    with proxy(client.url) as nginx, track(nn.Linear(1000, 1000), name, url=nginx.url) as run:
        run.save()
        eventually(lambda: client.run(run.id).missing, "a note of what is missing")
        run.log({"a": 1}, step=1)
        eventually(lambda: client.run(run.id).step == 1, "the curve")
        run.save()

    stored = client.run(run.id)
    assert stored.status == "succeeded"
    assert stored.missing[0].startswith("The weights `last` of step 1 were not stored.")
    assert cause in stored.missing[0]
    normlab("sync")
    assert (client.run(run.id).missing, client.checkpoints(run.id)[0].step) == ([], 1)


def test_a_deleted_run_costs_its_script_no_wait_and_is_not_brought_back(
    client, name, spools, caplog, monkeypatch
):
    monkeypatch.setattr(outbox, "END_PATIENCE_SECONDS", math.inf)
    with track(Net(), name) as run:
        client.delete_run(run.id)
        run.save()
    run.log({"a": 1})

    assert caplog.messages == [
        f"normlab: run {run.id} was deleted. Training goes on, and is no longer tracked."
    ]
    assert list(spools.iterdir()) == client.experiments(search=name) == []


SCRIPT = """
import os, sys, time, torch, normlab.tracking
run = normlab.tracking.track(torch.nn.BatchNorm1d(2), sys.argv[1], offline=sys.argv[2] == "killed")
run.log({"a": 1}, step=3)
if sys.argv[2] == "killed":
    while not any(b'"a"' in path.read_bytes() for path in run._folder.glob("*.jsonl")):
        time.sleep(0.1)
    os.kill(os.getpid(), 9)
sys.exit("loss is NaN")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "message"), [("killed", "was killed"), ("exits", "loss is NaN")])
def test_a_script_that_never_finishes_its_run(client, name, normlab, ending, message):
    subprocess.run([sys.executable, "-c", SCRIPT, name, ending], capture_output=True, timeout=120)
    normlab("sync")

    (stored,) = client.runs(limit=1)
    assert (stored.experiment_name, stored.status, stored.step) == (name, "failed", 3)
    assert message in stored.error.message
