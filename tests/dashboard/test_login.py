import pytest
from pydantic import SecretStr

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
