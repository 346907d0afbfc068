from contextlib import contextmanager

import pytest
from pydantic import SecretStr

from normlab.records import Scores
from normlab.service import ingest
from normlab.service.queue import transitions
from normlab.service.store.files import describe_files
from tests.support.in_process import api_client
from tests.support.specs import tiny_spec
from tests.support.stores import claim
from tests.support.stores import store as store

TOKEN = "the token of this test"
ROLES = {"alice": "member", "bob": "member", "vera": "viewer", "ada": "admin"}


class Person:
    """The API with one person's token."""

    def __init__(self, api, token):
        self.api, self.token = api, token

    def __call__(self, line, status=None, headers=None, **request):
        """The answer's JSON. It must have `status`, or else be a success."""
        answer = self.ask(line, headers, **request)
        assert answer.status_code == status if status else answer.is_success, answer.text
        return answer.json() if answer.content and "json" in answer.headers["content-type"] else answer.text

    def ask(self, line, headers=None, **request):
        method, path = line.split(" ", 1)
        headers = {"Authorization": f"Bearer {self.token}", **(headers or {})}
        return self.api.request(method, path, headers=headers, **request)

    def submit(self, count=1, **fields):
        """The ids of its runs."""
        made = self("POST /experiments", json=tiny_spec(seeds=list(range(count)), **fields))
        return [run["id"] for run in made["runs"]]

    def ids(self, path):
        return [item.get("id", item.get("name")) for item in self(f"GET {path}")["items"]]


@contextmanager
def team_of(settings, **changes):
    """The API, with `admin` and each of `ROLES` as an attribute."""
    with api_client(settings.model_copy(update={"token": SecretStr(TOKEN), **changes})) as api:
        api.admin = Person(api, TOKEN)
        for name, role in ROLES.items():
            added = api.admin("POST /users", 201, json={"name": name, "role": role})
            setattr(api, name, Person(api, added["token"]))
        yield api


@pytest.fixture
def team(settings):
    with team_of(settings) as api:
        yield api


@pytest.fixture
def team_on_each(store):
    """On SQLite and on PostgreSQL."""
    with team_of(store.settings) as api:
        yield api


def finish_next(service, weights=b"weights"):
    """Plays a worker that trains the next run. Returns that run's id."""
    lease = claim(service)
    (files := service.settings.data_dir / "made").mkdir()
    (files / "model.safetensors").write_bytes(weights)
    described, folder = describe_files(files), f"runs/{lease.job.id}/1-1"
    service.storage.put(files, folder)
    with service.database.writing() as session:
        run = lease.hold(session)
        ingest.keep_checkpoint(
            session, run, ["best"], step=1, scores=Scores(), folder=folder, files=described
        )
        transitions.succeed(session, run)
    return run.id
