import pytest
from pydantic import SecretStr

from normlab.service import accounts
from tests.support.in_process import api_client

TOKEN = "the token of this test"
PAGE = {"Accept": "text/html"}


@pytest.fixture
def guarded(settings):
    with api_client(settings.model_copy(update={"token": SecretStr(TOKEN)})) as client:
        client.base_url = "http://localhost"
        client.follow_redirects = False
        yield client


def test_a_login_opens_pages_and_api_until_the_logout(guarded):
    login = guarded.get("/runs?status=queued", headers=PAGE).headers["location"]
    assert guarded.get(login).is_success
    assert guarded.get("/login.css").is_success

    answer = guarded.post(login, data={"token": f" {TOKEN}\n"})
    assert answer.headers["location"] == "/runs?status=queued"
    cookie = answer.headers["set-cookie"]
    assert {"HttpOnly", "SameSite=lax"} <= set(cookie.split("; "))
    assert "Secure" not in cookie
    assert TOKEN not in cookie
    assert guarded.get("/runs").is_success
    assert guarded.get("/api/v1/runs").is_success

    guarded.post("/logout")
    assert guarded.get("/api/v1/runs").status_code == 401


def log_in(client):
    """The new cookie, as a request's header. The client forgets it."""
    cookie = client.post("/login", data={"token": TOKEN}).headers["set-cookie"].partition(";")[0]
    client.cookies.clear()
    return {"Cookie": cookie}


def test_a_logout_ends_that_login_on_the_server_and_no_other(guarded):
    first, second = log_in(guarded), log_in(guarded)

    guarded.post("/logout", headers=first)

    assert guarded.get("/api/v1/runs", headers=first).status_code == 401
    assert guarded.delete("/api/v1/runs/1", headers=first).status_code == 401
    assert guarded.get("/api/v1/runs", headers=second).is_success


def test_a_login_expires_on_the_server(guarded, monkeypatch):
    monkeypatch.setattr(accounts, "LOGIN_SECONDS", -1)
    assert guarded.get("/api/v1/runs", headers=log_in(guarded)).status_code == 401


@pytest.mark.parametrize(("token", "status"), [(TOKEN, 200), ("a new token", 401)])
def test_a_login_outlasts_a_restart_but_not_its_token(guarded, settings, token, status):
    login = log_in(guarded)
    with api_client(settings.model_copy(update={"token": SecretStr(token)})) as restarted:
        assert restarted.get("/runs", headers=login).status_code == status


def test_two_services_on_one_host_keep_their_logins_apart(guarded):
    for port in (8000, 8001):
        guarded.post(f"http://localhost:{port}/login", data={"token": TOKEN})

    guarded.post("http://localhost:8001/logout")

    assert [guarded.get(f"http://localhost:{port}/runs").status_code for port in (8000, 8001)] == [200, 401]


@pytest.mark.parametrize("page", ["/datasets/my%20data", "/datasets/%D0%B4%3F%25?a=b%20c"])
def test_a_login_leads_back_to_the_page_that_was_asked_for(guarded, page):
    login = guarded.get(page, headers=PAGE).headers["location"]
    assert guarded.post(login, data={"token": TOKEN}).headers["location"] == page


def test_a_wrong_token_is_told_so_and_gets_no_cookie(guarded):
    for token in ("", "wrong", "é"):
        answer = guarded.post("/login", data={"token": token})
        assert answer.status_code == 403
        assert "That is not this service" in answer.text
        assert "set-cookie" not in answer.headers


def test_the_cookie_is_secure_over_https_also_behind_a_proxy(guarded):
    direct = guarded.post("https://localhost/login", data={"token": TOKEN})
    proxied = guarded.post("/login", data={"token": TOKEN}, headers={"Origin": "https://localhost"})
    assert all("Secure" in answer.headers["set-cookie"] for answer in (direct, proxied))


def test_a_login_only_ever_leads_to_a_local_path(guarded):
    for elsewhere in (
        "//other.invalid",
        "https://other.invalid",
        "/\\other.invalid",
        "/\t/other.invalid",
        "",
    ):
        answer = guarded.post("/login", params={"next": elsewhere}, data={"token": TOKEN})
        assert answer.headers["location"] == "/", elsewhere


def test_log_out_in_a_tab_whose_login_has_ended_leads_to_the_login(guarded):
    ended = log_in(guarded)
    guarded.post("/logout", headers=ended)
    assert guarded.post("/logout", headers=ended | PAGE).headers["location"] == "/login"


def test_without_a_token_of_its_own_the_service_takes_the_one_that_it_keeps(settings):
    with api_client(settings, as_owner=False) as stranger:
        stranger.base_url = "http://localhost"
        assert "normlab.token" in stranger.get("/runs", headers=PAGE).text
        stranger.post("/login", data={"token": (settings.data_dir / "normlab.token").read_text()})
        assert stranger.get("/api/v1/runs").is_success
