import errno
import hashlib
import json
import math
import os

import pytest

from normlab.records import LayerStatistics, RunError, Scores, Series
from normlab.web.api.events import Position, RunFeed
from normlab_workers.protocol import CheckpointWritten, Logged, Progress, StateSaved, StatisticsRecorded
from normlab_workers.supervisor.recovery import rewind_to_saved_state
from tests.api.conftest import assert_problem
from tests.support.stores import journal_of_next_claim

WEIGHTS = bytes(range(100))
FILE = "/runs/1/checkpoints/best/model.safetensors"


def report_losses(journal, steps, values):
    journal.record(Progress(step=steps[-1], series={"train/loss": Series(steps=steps, values=values)}))


@pytest.fixture
def checkpoint(journal, tmp_path):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(WEIGHTS)
    journal.record(
        CheckpointWritten(
            refs=["best", "last"], step=20, scores=Scores(val={"loss": math.nan}), folder=folder
        )
    )


def events_of(answer):
    blocks = [dict(line.split(": ", 1) for line in block.splitlines()) for block in answer.text.split("\n\n")]
    return [block | {"data": json.loads(block["data"])} for block in blocks if "event" in block]


def test_non_finite_numbers_travel_as_strings(api, journal):
    report_losses(journal, [1, 2, 3], [0.5, math.inf, math.nan])
    layer = LayerStatistics(
        layer="a.b", type="batch_norm", channels=2, series={"running_var": [1, -math.inf]}
    )
    journal.record(StatisticsRecorded(step=0, layers=[layer]))
    journal.record(StatisticsRecorded(step=3, layers=[layer.model_copy(update={"series": {"gap": [2]}})]))

    assert api.get("/runs/1/metrics").json()["series"]["train/loss"]["values"] == [0.5, "Infinity", "NaN"]
    assert api.get("/runs/1/statistics").json()["items"] == [
        {"layer": "a.b", "type": "batch_norm", "channels": 2}
    ]
    history = api.get("/runs/1/statistics/a.b").json()
    assert history["steps"] == [0, 3]
    assert history["series"] == {"gap": [["NaN"], [2]], "running_var": [[1, "-Infinity"], ["NaN", "NaN"]]}
    assert_problem(api.get("/runs/1/statistics/c"), 404, "a.b")


def test_what_is_not_measured_yet_says_when_it_will_be(api, journal):
    for path in ("diagnosis", "confusion-matrix"):
        assert_problem(api.get(f"/runs/1/{path}"), 409, "when a run succeeds")


def test_a_checkpoint_downloads_by_name_or_step(api, checkpoint):
    digest = hashlib.sha256(WEIGHTS).hexdigest()
    best, _ = api.get("/runs/1/checkpoints").json()["items"]
    assert best["files"] == [{"name": "model.safetensors", "size": 100, "sha256": digest}]
    assert best["scores"]["val_loss"] == "NaN"

    answer = api.get(FILE)
    assert answer.content == api.get(FILE.replace("best", "20")).content == WEIGHTS
    assert answer.headers["etag"] == f'"{digest}"'
    assert answer.headers["content-disposition"] == 'attachment; filename="run-1-best-model.safetensors"'
    assert api.get(FILE, headers={"If-None-Match": answer.headers["etag"]}).status_code == 304
    assert (api.head(FILE).headers["content-length"], api.head(FILE).content) == ("100", b"")
    assert_problem(api.get(FILE.replace("best", "7")), 404, "best (step 20)")
    assert_problem(api.get(FILE.replace("safetensors", "onnx")), 404, "--onnx")


@pytest.mark.parametrize(
    ("headers", "status", "content"),
    [
        ({"Range": "bytes=0-0"}, 206, WEIGHTS[:1]),
        ({"Range": "bytes=90-"}, 206, WEIGHTS[90:]),
        ({"Range": "bytes=90-500"}, 206, WEIGHTS[90:]),
        ({"Range": "bytes=-5"}, 206, WEIGHTS[-5:]),
        ({"Range": "bytes=0-1,5-6"}, 200, WEIGHTS),
        ({"Range": "bytes=90-", "If-Range": '"an older file"'}, 200, WEIGHTS),
    ],
)
def test_a_download_can_be_taken_up_again(api, checkpoint, headers, status, content):
    answer = api.get(FILE, headers=headers)
    assert (answer.status_code, answer.content) == (status, content)
    assert_problem(api.get(FILE, headers={"Range": "bytes=100-"}), 416, "100 bytes")


def test_a_damaged_checkpoint_is_not_served(api, checkpoint, settings):
    (stored,) = settings.data_dir.rglob("model.safetensors")
    stored.write_bytes(WEIGHTS[:50])
    assert_problem(api.get(FILE), 409, "damaged")


def test_deleting_an_experiment_removes_its_files(api, checkpoint, settings):
    assert api.delete("/experiments/1").status_code == 204
    assert api.delete("/trash").status_code == 204
    assert list(settings.data_dir.rglob("model.safetensors")) == []
    assert_problem(api.get(FILE), 404, "no run 1")


def test_events_go_on_from_the_last_one_heard(api, journal):
    report_losses(journal, [1, 2], [0.5, math.nan])
    journal.record(Logged(message="two\nlines"))
    journal.fail(RunError(code="diverged", message="The loss is NaN."), None)

    points, line, *rest = events_of(api.get("/runs/1/events"))

    assert points["data"] == {"series": {"train/loss": {"steps": [1, 2], "values": [0.5, "NaN"]}}}
    assert line["data"]["message"] == "two\nlines"
    assert [event["event"] for event in rest] == ["log", "run", "end"]
    assert events_of(api.get("/runs/1/events", headers={"Last-Event-ID": line["id"]})) == rest


def test_a_score_that_is_stored_after_its_steps_loss_is_still_sent(api, journal):
    feed = RunFeed(1, Position())

    def series_sent():
        with api.service.database.reading() as session:
            return [list(event.data.series) for event in feed.news(session) if event.event == "metrics"]

    report_losses(journal, [1, 2], [0.5, 0.4])
    assert series_sent() == [["train/loss"]]
    journal.record(Progress(step=2, series={"val/loss": Series(steps=[2], values=[0.6])}))
    assert [series_sent(), series_sent()] == [[["val/loss"]], []]


def test_cancelling_an_experiment_removes_the_saved_states_of_its_paused_runs(
    api, journal, tmp_path, settings
):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "optimizer").touch()
    journal.record(StateSaved(step=1, folder=tmp_path / "state"))
    api.post("/runs/1/pause")
    journal.interrupt("pause", "")
    assert len(list(settings.data_dir.rglob("optimizer"))) == 1

    api.post("/experiments/1/cancel").raise_for_status()
    assert list(settings.data_dir.rglob("optimizer")) == []


def test_an_outage_of_the_storage_is_a_503_and_a_worker_waits_for_its_end(
    api, journal, checkpoint, monkeypatch
):
    storage, stat = api.service.storage, os.stat
    failures = iter([OSError(errno.ESTALE, "Stale file handle")] * 2)

    def flaky_stat(path, **options):
        if "runs" in str(path) and (failure := next(failures, None)):
            raise failure
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", flaky_stat)
    assert_problem(api.get(FILE), 503, "storage")
    assert journal.patiently(lambda: storage.size("runs/1/1-1/model.safetensors")) == len(WEIGHTS)


def test_points_that_a_crash_undid_are_sent_again(api, journal, tmp_path):
    report_losses(journal, [1, 2, 3], [9, 9, 9])
    journal.interrupt("crash", "")
    second = journal_of_next_claim(api.service)
    rewind_to_saved_state(second, api.service.storage, tmp_path)
    report_losses(second, [1, 2], [5, 4])
    second.fail(RunError(code="internal", message=""), None)

    points = events_of(
        api.get("/runs/1/events", headers={"Last-Event-ID": '{"attempt": 1, "steps": {"train/loss": 3}}'})
    )[0]
    assert points["data"]["series"]["train/loss"] == {"steps": [1, 2], "values": [5, 4]}
