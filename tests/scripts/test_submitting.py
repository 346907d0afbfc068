"""The API and the queue, with no worker."""

import io
import zipfile

import pytest
from sqlalchemy import update

from normlab.limits import Limits
from normlab.service.queue import claims
from normlab.service.scripts import code
from normlab.service.store import tables, workers
from normlab.service.store.columns import now
from normlab.spec.script import plan_script
from normlab_workers.supervisor.capacity import Allocation
from normlab_workers.supervisor.scripts.variables import run_variables
from normlab_workers.supervisor.scripts.workspace import Workspace
from tests.support.stores import PLENTY
from tests.team.conftest import team as team


def zipped(name="train.py"):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), "print(1)")
    return content.getvalue()


def spec(person, command="python train.py", **fields):
    script = {"command": command, "code": person("POST /code", 201, content=zipped())["hash"]}
    return {**fields, "script": script | fields.get("script", {})}


def announce(team, scripts_from):
    with team.service.database.writing() as session:
        facts = {"cores": 2, "gpus": 0, "memory_bytes": PLENTY, "devices": [], "seconds": 600}
        workers.announce(session, scripts_from, scripts_from=scripts_from, **facts)


def claimed_by(team, scripts_from):
    with team.service.database.writing() as session:
        run = claims.claim(session, claims.cpu_runs(2, 0, PLENTY, scripts_from), 2, PLENTY, scripts_from, 600)
        return run and run.owner


def test_a_members_script_goes_only_to_a_worker_that_isolates_it(team):
    announce(team, "nobody")
    for person in (team.alice, team.ada):
        (run,) = person("POST /experiments", json=spec(person))["runs"]
        assert "NORMLAB_RUN_CODE=1" in run["waiting_for"]
    assert claimed_by(team, "nobody") is None

    announce(team, "admins")
    assert "separate user" in team.alice("GET /runs/1")["waiting_for"]
    assert "Only administrators" in team.alice("POST /experiments", 403, json=spec(team.alice))["detail"]
    team.alice("POST /runs/2/rerun", 403, json={})
    assert [claimed_by(team, each) for each in ("admins", "admins", "members")] == ["ada", None, "alice"]


@pytest.mark.parametrize(
    ("fields", "place", "words"),
    [
        (
            {"command": "python t.py --norm={nrom}", "sweep": {"norm": [1, 2]}},
            "script.command",
            "mean {norm}",
        ),
        ({"command": "python t.py {dataset}"}, "script.dataset", "is required"),
        ({"command": "python 'open"}, "script.command", "closing quotation"),
        ({"script": {"dataset": "nothing"}}, "script.dataset", "nothing"),
        ({"script": {"code": "abc"}}, "script.code", "POST /code"),
        ({"sweep": {"seed": [1, 2]}}, "sweep.seed", "under seeds"),
        ({"sweep": {"lr": [1, 2]}, "tune": {"lr": [1, 2]}}, "tune.lr", "is swept too"),
        ({"sweep": {"training.steps": [1, 2]}}, "sweep.training.steps", "no parameter's name"),
        ({"gpus": 1}, "gpus", "resources.gpus"),
        ({"resources": {"memory": "1TB"}}, "resources.memory", "MAX_RUN_MEMORY_BYTES"),
    ],
)
def test_a_faulty_spec_is_refused_at_its_place(team, fields, place, words):
    (fault,) = team.alice("POST /experiments", 422, json=spec(team.alice, **fields))["errors"]
    assert fault["place"] == place
    assert words in fault["message"]


def test_placeholders_are_filled_once_and_other_braces_stay():
    command = ["sh", "-c", " echo ${lr} {LR} f'{x}' ", "{text}", "--seed={seed}", "{output}/a"]
    script = {"command": command, "code": "c", "parameters": {"text": "{lr}; rm"}}
    plan = plan_script({"script": script, "sweep": {"lr": ["1e-3"], "depth": [1, 2]}}, Limits())
    assert plan.spec.of_run(plan.points[0], 7).arguments(output="/o") == [
        *("sh", "-c", " echo ${lr} 0.001 f'{x}' ", "{lr}; rm", "--seed=7", "/o/a")
    ]
    assert [warning.place for warning in plan.warnings] == ["sweep.depth"]


def test_a_script_sees_just_its_own_cards(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-ab,7")
    run = plan_script({"script": {"command": "x", "code": "c"}}, Limits()).spec
    space = Workspace(tmp_path, tmp_path, None)
    seen = (run_variables(space, run, Allocation(claims.EXPORTS, gpus), 1) for gpus in [(1, 2), ()])
    assert [each["CUDA_VISIBLE_DEVICES"] for each in seen] == ["GPU-ab,7", ""]


def test_code_is_stored_once_and_goes_after_its_last_run(team):
    for bad in (b"text", zipped("../up.py"), zipped().replace(b"print(1)", b"print(2)")):
        team.alice("POST /code", 422, content=bad)
    for person in (team.alice, team.bob):
        person("POST /experiments", json=spec(person))
    stored = team.service.settings.data_dir / "files" / "code"
    assert len(list(stored.iterdir())) == 1
    with team.service.database.writing() as session:
        session.execute(update(tables.Code).values(sent_at=now(-(10**6))))
    for experiment in (1, 2):
        code.remove_unused(team.service)
        assert team.vera.ask("GET /runs/2/code").content == zipped()
        team.admin(f"DELETE /experiments/{experiment}")
        team.admin("DELETE /trash")
    code.remove_unused(team.service)
    assert not list(stored.iterdir())
