import re

import pytest

from normlab.errors import CannotStart
from normlab.settings import Settings
from normlab.web.access import OPEN_PATHS
from normlab.web.serve import serve
from tests.api.conftest import assert_problem
from tests.support.in_process import api_client
from tests.support.specs import tiny_spec

TOKEN = "a-long-secret"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
ROOT = "http://localhost"


@pytest.fixture
def guarded(settings):
    with api_client(Settings(data_dir=settings.data_dir, token=TOKEN)) as client:
        yield client


def test_an_address_that_others_can_reach_needs_a_token(settings):
    with pytest.raises(CannotStart, match="NORMLAB_TOKEN"):
        serve(settings, host="0.0.0.0", port=0)


def test_with_a_token_everything_but_the_health_check_needs_it(guarded):
    documented = guarded.get(f"{ROOT}/openapi.json", headers=BEARER).json()["paths"]
    requests = [(method, re.sub(r"\{.*?\}", "1", path)) for path in documented for method in documented[path]]
    requests += [("get", path) for path in ("/", "/runs/1", "/docs", "/openapi.json", "/healthz/../metrics")]
    for method, path in requests:
        if path not in OPEN_PATHS:
            assert_problem(guarded.request(method, ROOT + path), 401, "Bearer")
    assert guarded.get(f"{ROOT}/healthz").json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (BEARER, 200),
        (BEARER | {"Host": "lab.example"}, 200),
        ({"Cookie": f"normlab_login={TOKEN}"}, 401),
        ({"Authorization": f"Bearer {TOKEN[:-1]}"}, 401),
        ({"Authorization": "Bearer é".encode()}, 401),
    ],
)
def test_the_token_comes_as_a_header(guarded, headers, status):
    assert guarded.get("/runs", headers=headers).status_code == status


def test_a_browser_is_sent_to_log_in(guarded):
    answer = guarded.get(f"{ROOT}/runs/1?a=b", headers={"Accept": "text/html"}, follow_redirects=False)
    assert (answer.status_code, answer.headers["location"]) == (303, "/login?next=%2Fruns%2F1%3Fa%3Db")


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8000", 200),
        ("127.0.0.1:1", 200),
        ("[::1]:8000", 200),
        ("lab.example", 403),
        ("localhost.lab.example", 403),
        ("[", 403),
    ],
)
def test_without_a_token_only_this_machines_own_names_are_served(api, host, status):
    assert api.get("/runs", headers={"Host": host}).status_code == status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": ROOT}, 201),
        ({"Origin": "https://behind-a-proxy.example", "Sec-Fetch-Site": "same-origin"}, 201),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_a_page_from_another_origin_cannot_write(api, guarded, headers, status):
    assert api.post("/experiments", json=tiny_spec(), headers=headers).status_code == status
    assert guarded.post("/experiments", json=tiny_spec(), headers=headers | BEARER).status_code == status


@pytest.mark.parametrize("declares_its_length", [True, False])
def test_a_body_past_its_limit_is_refused_by_the_settings_name(settings, declares_its_length):
    limited = Settings(data_dir=settings.data_dir, max_spec_bytes=100, max_upload_bytes=1000)
    upload = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.csv"\r\n\r\n' + b"1" * 1000

    with api_client(limited) as api:
        for path, body, setting in [("/experiments", b" " * 101, "SPEC"), ("/datasets", upload, "UPLOAD")]:
            content = body if declares_its_length else iter([body])
            answer = api.post(
                path, content=content, headers={"Content-Type": "multipart/form-data; boundary=x"}
            )
            assert_problem(answer, 413, f"NORMLAB_MAX_{setting}_BYTES")
