from types import SimpleNamespace

import pytest
from sqlalchemy import update

from normlab.service import trash
from normlab.service.queue.leases import LeaseLost
from normlab.service.store import tables
from normlab.service.store.checkpoints import remove_unused_folders
from normlab.service.store.columns import now
from tests.support.models import fine_tuning_spec, upload
from tests.support.specs import tiny_spec
from tests.support.stores import claim
from tests.team.conftest import finish_next

WEIGHTS = "GET /runs/1/checkpoints/best/model.safetensors"
DAY = 24 * 3600


def add_dataset(team, owner):
    with team.service.database.writing() as session:  # A real upload takes seconds.
        manifest = session.get_one(tables.Dataset, "digits").manifest
        session.add(
            tables.Dataset(
                name="own", owner=owner, content_hash="", folder="d", manifest=manifest, options={}
            )
        )


def test_a_deleted_run_is_nowhere_its_summary_says_so_and_it_comes_back_whole(team_on_each):
    team = team_on_each
    team.alice.submit(2)
    finish_next(team.service)
    before = team.alice("PATCH /runs/1", json={"tags": ["production"]})

    team.alice("DELETE /runs/1")
    remove_unused_folders(team.service.database, team.service.storage, 1, up_to_attempt=1)

    for line in ("GET /runs/1", WEIGHTS, "DELETE /runs/1", "GET /curves?run=1"):
        team.alice(line, 404)
    assert [team.bob.ids(path) for path in ("/runs", "/experiments?tag=production")] == [[2], []]
    assert team.bob("GET /experiments")["items"][0]["run_counts"] == {"queued": 1}
    assert "production" not in team.bob("GET http://localhost/runs")
    warning = "This leaves out 1 run deleted from the experiment: 1."
    assert team.bob("GET /experiments/1/summary")["warnings"] == [{"place": "runs", "message": warning}]
    assert warning in team.bob("GET http://localhost/experiments/1")

    team.bob("DELETE /trash")
    team.bob("DELETE /trash?owner=alice", 403)
    team.alice("POST /trash/1/restore")

    assert (team.bob("GET /runs/1"), team.bob(WEIGHTS)) == (before, "weights")
    assert (team.bob("GET /experiments/1/summary")["warnings"], team.bob.ids("/trash")) == ([], [])


def test_an_experiment_stops_in_the_trash_and_comes_back_paused_without_what_went_before(team_on_each):
    team = team_on_each
    team.alice.submit(3)
    lease = claim(team.service)
    team.alice("DELETE /runs/3")

    team.alice("DELETE /experiments/1")

    with pytest.raises(LeaseLost), team.service.database.writing() as session:
        lease.hold(session)
    assert (claim(team.service), team.bob.ids("/experiments")) == (None, [])
    assert "normlab trash restore 2" in team.alice("POST /trash/1/restore", 409)["detail"]
    team.alice("POST /trash/2/restore")
    assert [(run["id"], run["status"]) for run in team.bob("GET /experiments/1")["runs"]] == [
        (1, "paused"),
        (2, "paused"),
    ]
    team.alice("POST /runs/1/resume")
    assert claim(team.service).job.attempt == 2
    team.alice("DELETE /experiments/1")
    team.alice("DELETE /trash/3")
    assert team.bob.ids("/trash") == []


def test_a_name_is_free_at_once_and_runs_wait_for_their_own_dataset_and_model(team_on_each):
    team = team_on_each
    add_dataset(team, "alice")
    upload(SimpleNamespace(post=lambda path, **form: team.alice(f"POST {path}", **form)), "net")
    team.bob("POST /experiments", json=fine_tuning_spec("net") | {"dataset": "own"})
    for path in ("/datasets/own", "/models/net"):
        assert "first: 1." in team.alice(f"DELETE {path}", 409)["detail"]
    team.bob("DELETE /experiments/1")
    team.alice("DELETE /datasets/own")
    team.alice("DELETE /models/net")
    assert (team.bob.ids("/datasets"), team.bob.ids("/models")) == (["digits"], [])
    model, dataset, experiment = team.bob.ids("/trash")
    team.alice("DELETE /trash")
    add_dataset(team, "bob")

    team.bob(f"POST /trash/{experiment}/restore", 409)
    assert "has its name now" in team.alice(f"POST /trash/{dataset}/restore", 409)["detail"]
    team.bob("DELETE /datasets/own")
    for entry in (dataset, model, experiment):
        team.ada(f"POST /trash/{entry}/restore")

    run = team.bob("GET /runs/1")
    assert (run["dataset"], run["model"], team.bob("GET /datasets/own")["owner"]) == ("own", "net", "alice")


def test_a_tracked_name_and_an_idempotency_key_are_free_at_once(team):
    def start(key):
        return team.alice(f"PUT /tracking/{key * 8}", json={"name": "unet"})["experiment_id"]

    def submit():
        return team.alice("POST /experiments", json=tiny_spec(), headers={"Idempotency-Key": "1"})["id"]

    for experiment in (start("a"), submit()):
        team.alice(f"DELETE /experiments/{experiment}")
    team.alice(f"POST /tracking/{'a' * 8}/events", 410, json={})
    assert (start("b"), submit()) == (3, 4)
    team.alice("POST /trash/1/restore", 409)


@pytest.mark.parametrize(("days", "is_kept"), [(6.9, True), (7.1, False)])
def test_after_seven_days_it_goes_with_its_files(team, days, is_kept):
    team.alice.submit()
    finish_next(team.service)
    team.alice("DELETE /runs/1")
    with team.service.database.writing() as session:
        session.execute(update(tables.TrashEntry).values(deleted_at=now(-days * DAY)))

    trash.empty(team.service, only_expired=True)

    assert bool(team.bob.ids("/trash")) == team.service.storage.local("runs/1").exists() == is_kept
