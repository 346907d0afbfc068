import asyncio
from contextlib import aclosing
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import SecretStr

from normlab.errors import CannotStart
from normlab.service import accounts
from normlab.service.news import ActivityTopic
from normlab.web.watcher import Watcher
from tests.support.in_process import api_client
from tests.support.specs import tiny_spec
from tests.team.conftest import TOKEN, Person, team_of

PAGE = {"Accept": "text/html"}
PROXY = {"proxy_user_header": "X-User", "proxy_addresses": "10.0.0.0/30, 192.0.2.7"}


def log_in(api, token):
    answer = api.post("http://localhost/login", data={"token": token}, follow_redirects=False)
    api.cookies.clear()
    return {"Cookie": answer.headers["set-cookie"].partition(";")[0]}


def test_an_accounts_life_and_its_trace_in_the_audit_log(team_on_each):
    team = team_on_each
    assert team.admin.ids("/users") == ["ada", "alice", "bob", "vera"]
    for name, status in [("Alice", 409), ("admin", 409), ("a b", 422), ("", 422), ("a/b", 422)]:
        team.admin("POST /users", status, json={"name": name})
    (run,) = team.alice.submit(name="churn", tags=["production"])
    team.alice(f"POST /runs/{run}/cancel")
    team.ada("PATCH /users/alice", json={"role": "viewer"})
    team.alice("DELETE /experiments/1", 403)

    team.ada("DELETE /users/alice", 204)

    team.alice("GET /runs", 401)
    team.ada("DELETE /users/alice", 404)
    team.ada("DELETE /users/admin", 409)
    assert team.bob(f"GET /runs/{run}")["owner"] == "alice"
    team.admin("DELETE /experiments/1")
    log = [
        (each["user"], each["action"], each["subject"], each["detail"])
        for each in team.ada("GET /audit?limit=5")["items"]
    ]
    assert log == [
        ("admin", "deleted", "experiment 1", "churn, of alice, tagged production"),
        ("ada", "removed", "user alice", ""),
        ("ada", "granted", "user alice", "viewer"),
        ("alice", "cancelled", "run 1", "churn, of alice"),
        ("admin", "granted", "user ada", "admin"),
    ]
    back = Person(team, team.ada("POST /users", json={"name": "alice"})["token"])
    assert back("GET /me")["role"] == "member"
    team.alice("GET /runs", 401)


def test_a_revoked_token_ends_its_logins_and_streams_and_no_others(team_on_each):
    team = team_on_each
    made = team.vera("POST /tokens", 201, json={"name": "laptop"})
    assert [each["name"] for each in team.vera("GET /tokens")["items"]] == ["first token", "laptop"]
    ending, staying = log_in(team, made["token"]), log_in(team, team.vera.token)
    assert team.get("/me", headers=ending).json()["name"] == "vera"

    async def listen():
        caller = accounts.caller_with_token(team.service, made["token"])
        async with aclosing(Watcher(team.service.database).follow(ActivityTopic(None), caller)) as states:
            async for _ in states:
                team.vera(f"DELETE /tokens/{made['id']}", 204)

    asyncio.run(asyncio.wait_for(listen(), 60))

    Person(team, made["token"])("GET /me", 401)
    assert [team.get("/me", headers=each).status_code for each in (ending, staying)] == [401, 200]


def test_only_an_administrator_deals_in_other_peoples_tokens_and_none_is_stored(team):
    team.bob("POST /tokens", 403, json={"user": "ada"})
    team.bob("GET /tokens?user=ada", 403)
    token = team.ada("POST /tokens", json={"user": "bob"})["token"]
    assert Person(team, token)("GET /me")["name"] == "bob"
    stored = b"".join(path.read_bytes() for path in team.service.settings.data_dir.glob("normlab.sqlite*"))
    assert token[4:].encode() not in stored
    assert team.get(f"http://localhost/login?token={token}", follow_redirects=False).status_code == 403


def test_on_the_owners_own_connection_a_token_still_says_who_is_asking(api):
    assert "Owner" not in api.get("http://localhost/runs", headers=PAGE).text
    vera = Person(api, api.post("/users", json={"name": "vera", "role": "viewer"}).json()["token"])
    vera("POST /experiments", 403, json=tiny_spec())
    api.delete("/users/vera")
    vera("GET /runs", 401)


def from_address(api, host, headers):
    api._transport.client = (host, 1234)
    return api.get("/me", headers=headers)


def test_a_proxys_header_counts_only_from_that_proxy(settings):
    with team_of(settings, **PROXY) as team:
        assert from_address(team, "10.0.0.1", {"X-User": "Bob"}).json()["role"] == "member"
        assert from_address(team, "192.0.2.7", {"X-User": "new@example.org"}).json()["role"] == "viewer"
        team.admin("DELETE /users/bob")
        for host, headers, status in [
            ("10.0.0.4", {"X-User": "ada", "X-Forwarded-For": "10.0.0.1"}, 401),
            ("10.0.0.1", {}, 401),
            ("10.0.0.1", {"X-User": "Admin"}, 403),
            ("10.0.0.1", {"X-User": "bob"}, 403),
            ("10.0.0.1", [("X-User", "ada"), ("X-User", "vera")], 403),
        ]:
            assert from_address(team, host, headers).status_code == status, headers


def test_a_proxys_header_needs_its_setting_and_on_loopback_a_secret(team, settings):
    assert from_address(team, "127.0.0.1", {"X-User": "ada"}).status_code == 401
    local = {"proxy_user_header": "X-User", "proxy_addresses": "127.0.0.1", "proxy_role": "none"}
    for changes in (local, local | {"proxy_addresses": "0.0.0.0/0"}, {"proxy_user_header": "X-User"}):
        with pytest.raises(CannotStart, match="NORMLAB_PROXY_"), team_of(settings, **changes):
            pass
    secret = SecretStr("the proxy's secret")
    with api_client(
        settings.model_copy(update=local | {"token": SecretStr(TOKEN), "proxy_secret": secret})
    ) as api:
        for name, sent, status in [
            ("ada", "", 401),
            ("ada", "the proxy's secret", 200),
            ("new", "the proxy's secret", 403),
        ]:
            assert (
                from_address(api, "127.0.0.1", {"X-User": name, "X-Proxy-Secret": sent}).status_code == status
            )


def test_lists_are_narrowed_by_owner_and_date(team_on_each):
    team = team_on_each
    team.alice.submit()
    between = datetime.fromisoformat(team.bob(f"GET /runs/{team.bob.submit()[0]}")["created_at"]) - timedelta(
        microseconds=10
    )
    tomorrow = datetime.now(UTC).date() + timedelta(days=1)
    assert team.vera.ids(f"/runs?since={between:%Y-%m-%dT%H:%M:%S.%f}") == [2]
    for path in ("/runs", "/experiments"):
        assert team.vera.ids(f"{path}?owner=Alice&before={tomorrow}") == [1]
        assert team.vera.ids(f"{path}?since={tomorrow}") == []
    assert [team.vera.ids(f"/datasets?owner={name}") for name in ("admin", "bob")] == [["digits"], []]
    page = team.vera(f"GET http://localhost/runs?owner=bob&before={tomorrow}", headers=PAGE)
    assert ('id="run-2"' in page, 'id="run-1"' in page, "New experiment" in page) == (True, False, False)


def test_a_specs_tags_and_notes_are_its_experiments_and_a_rerun_starts_without(api):
    made = api.post("/experiments", json=tiny_spec(tags=[" b", "a", "b"], notes="Why.")).json()
    assert (made["tags"], made["notes"]) == (["a", "b"], "Why.")
    assert api.get("/runs?tag=a").json()["items"][0]["id"] == 1
    assert api.post("/runs/1/rerun", json={}).json()["tags"] == []
    for fields, place in [({"tags": ["a,b"]}, "tags.0"), ({"sweep": {"notes": ["a", "b"]}}, "sweep.notes")]:
        assert (
            api.post("/experiments/validate", json=tiny_spec(**fields)).json()["errors"][0]["place"] == place
        )
