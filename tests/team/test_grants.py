"""Every route, with every role."""

import re
from types import SimpleNamespace

from fastapi.routing import iter_route_contexts

from normlab.service.store import tables
from normlab.web.access import OPEN_PATHS
from normlab.web.grants import GRANTS
from tests.support.models import upload
from tests.support.specs import tiny_spec
from tests.team.conftest import Person, finish_next

ROOT = "http://localhost"
KEY = "a-key-of-alices"
# Written out again, so that one slip in `GRANTS` opens nothing.
FOR_ADMINS = r"\w+ /api/v1/(users|audit).*"
FOR_ANYONE = r"(?!GET /experiments/new)(GET|HEAD) .*|\w+ /api/v1/tokens.*"
MAKES_SOMETHING_NEW = (
    r"GET .*|DELETE /api/v1/trash|POST .*/(experiments|validate|preview|compare|train|rerun|continue|"
    r"predictions|predict|generate|onnx|datasets|models|code)"
)
VALUES = {
    "name": "hers",
    "model": "hers",
    "key": KEY,
    "ref": "best",
    "file": "model.safetensors",
    "split": "val",
    "token_id": 1,
}


def routes(api):
    for route in iter_route_contexts(api.app.routes):
        if route.methods and route.path not in (*OPEN_PATHS, "/openapi.json"):
            yield from ((route.name, method, route.path) for method in route.methods)


def give_alice_one_of_everything(team):
    team.alice.submit()
    finish_next(team.service)
    team.alice.submit()
    team.alice(f"DELETE /runs/{team.alice.submit()[0]}")
    team.alice("POST /published", json={"name": "hers", "run_id": 1})
    team.alice("POST /runs/1/predictions", content=b"1,2")
    team.alice(f"PUT /tracking/{KEY}", json={"name": "unet"})
    with team.service.database.writing() as session:  # A real upload takes seconds.
        digits = session.get_one(tables.Dataset, "digits")
        shared = {"name": "hers", "owner": "alice", "content_hash": ""}
        session.add(tables.Dataset(**shared, folder=digits.folder, manifest=digits.manifest, options={}))
    upload(SimpleNamespace(post=lambda path, **form: team.alice(f"POST {path}", **form)), "hers")


def test_each_route_is_granted_and_each_grant_has_a_route(api):
    assert {name for name, _, _ in routes(api)} == GRANTS.keys()


def test_a_route_that_nobody_was_granted_is_refused_even_to_the_administrator(api):
    api.app.get("/api/v1/forgotten")(lambda: "secret")
    assert api.get("/forgotten").status_code == 403


def test_every_route_with_every_role(team):
    give_alice_one_of_everything(team)
    team.app.state.watcher.close()  # Streams then end by themselves.
    people = {"stranger": Person(team, "nlt_wrong"), "vera": team.vera, "bob": team.bob}
    wrong = []
    for _, method, template in routes(team):
        path = re.sub(r"\{(\w+).*?\}", lambda match: str(VALUES.get(match[1], 1)), template)
        line = f"{method} {path}"
        if re.fullmatch(FOR_ADMINS, line) or line == "DELETE /api/v1/tokens/1":
            allowed = []
        elif re.fullmatch(FOR_ANYONE, line):
            allowed = ["vera", "bob"]
        else:
            allowed = ["bob"] if re.fullmatch(MAKES_SOMETHING_NEW, line) else []
        body = {"json": {"name": "hers"} if method == "PUT" else {}}
        if line == "POST /api/v1/published":
            body = {"json": {"name": "his", "run_id": 1}}
        if line.endswith("/predict"):
            body = {}  # With data, it would start a process.
        if "/tracking/" in path and "checkpoints" in path:
            path, body = f"{path}?step=1", {"content": b"\x02" + bytes(7) + b"{}"}
        for name, person in people.items():
            status = person.ask(f"{method} {ROOT}{path}", **body).status_code
            refusal = 401 if name == "stranger" else None if name in allowed else 403
            if status != refusal and (refusal or status in (401, 403, 500)):
                wrong.append((name, line, status))
    assert wrong == []


def test_an_owner_and_an_administrator_may_do_what_a_colleague_may_not(team):
    for person in (team.alice, team.ada, team.admin):
        (run,) = team.alice.submit()
        person(f"PATCH /runs/{run}", json={"notes": "seen"})
        for step in ("pause", "resume", "cancel"):
            assert "belongs to alice" in team.bob(f"POST /runs/{run}/{step}", 403)["detail"]
            assert person(f"POST /runs/{run}/{step}")["owner"] == "alice"
        person(f"DELETE /runs/{run}")


def test_what_a_colleague_makes_from_a_run_is_the_colleagues(team):
    team.alice.submit()
    finish_next(team.service)
    again = team.bob("POST /runs/1/rerun", json={})
    assert (again["owner"], again["runs"][0]["owner"]) == ("bob", "bob")
    assert team.bob("POST /runs/1/predictions", content=b"1,2")["owner"] == "bob"


def test_two_people_with_one_key_or_one_tracked_name_get_an_experiment_each(team):
    for person, experiment in ((team.alice, 1), (team.bob, 2), (team.alice, 1)):
        assert (
            person("POST /experiments", json=tiny_spec(), headers={"Idempotency-Key": "1"})["id"]
            == experiment
        )
    for index, (person, experiment) in enumerate(((team.alice, 3), (team.bob, 4), (team.alice, 3))):
        assert person(f"PUT /tracking/{KEY}{index}", json={"name": "unet"})["experiment_id"] == experiment
