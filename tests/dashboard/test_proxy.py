"""Behind the manual's nginx: with TLS, and under a path prefix."""

import html
import re
import ssl
from importlib.resources import files
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect
from torch import nn

import normlab
from normlab.errors import TooLarge, Unavailable
from tests.dashboard.browser import chart, confirm, lines, watched_page
from tests.dashboard.conftest import table_of_two_classes
from tests.support.live import LiveService
from tests.support.nginx import Nginx
from tests.support.specs import tiny_spec

TOKEN = "a token for these tests"
FRONTEND = Path(str(files("normlab_frontend")))
# A path at the start of an attribute or a string, or after the method in `data-request`.
PATH = re.compile(r"""(?:["'`]|\b(?:POST|PATCH|DELETE) )(/(?:[a-z?$][^"'`\s]*)?)(?=["'`\s])""")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with LiveService(tmp_path_factory.mktemp("proxied"), token=TOKEN, max_upload_bytes=5_000_000) as live:
        yield live
        live.kill()


@pytest.fixture(scope="module")
def proxy(guarded):
    with Nginx(guarded.url) as running:
        yield running


@pytest.fixture
def https(proxy):
    trusting = ssl.create_default_context(cafile=proxy.certificate)
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with httpx.Client(base_url=proxy.url, headers=headers, verify=trusting, timeout=60) as client:
        yield client


@pytest.fixture
def page(browser, proxy):
    """Logged in. Any request outside the prefix is a complaint."""
    with watched_page(browser, proxy.url, ignore_https_errors=True) as opened:
        opened.goto(f"{proxy.url}/datasets?a=b")
        opened.get_by_label("Token").fill(TOKEN)
        opened.get_by_role("button", name="Log in").click()
        opened.wait_for_url(f"{proxy.url}/datasets?a=b")
        yield opened


def test_from_a_login_through_an_upload_and_a_live_run_to_the_logout(page, proxy):
    (cookie,) = page.context.cookies()
    assert (cookie["path"], cookie["secure"]) == ("/normlab/", True)

    page.get_by_label("File").set_input_files(table_of_two_classes())
    page.get_by_label("Label column").fill("kind")
    page.get_by_role("button", name="Upload", exact=True).click()
    page.get_by_role("link", name="Write a spec").click()
    page.wait_for_url("**/experiments/new?*")
    page.locator("#spec").fill(str(tiny_spec(dataset="two-kinds")))
    expect(page.locator("#run-count")).to_have_text("1")
    page.get_by_role("button", name="Start training").click()

    expect(page.locator(".heading")).to_contain_text("Succeeded")  # Only an event can have told it.
    assert lines(chart(page, "Accuracy"))
    expect(chart(page, "Running mean")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download model").click()
    assert download.value.failure() is None
    confirm(page, "Delete")
    page.wait_for_url(f"{proxy.url}/")

    page.get_by_role("button", name="Log out").click()
    page.wait_for_url(f"{proxy.url}/login")
    assert page.context.cookies() == []


def test_the_api_docs_try_their_requests_under_the_prefix(page, proxy):
    page.get_by_role("link", name="API", exact=True).click()
    page.get_by_text("/healthz").click()
    page.get_by_role("button", name="Try it out").click()
    with page.expect_response(f"{proxy.url}/healthz") as answer:
        page.get_by_role("button", name="Execute").click()
    assert answer.value.ok


def test_a_script_is_tracked_with_weights_past_nginxs_usual_limit(page, proxy, https, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(proxy.certificate))
    monkeypatch.setenv("NORMLAB_SPOOL_DIR", str(tmp_path))
    with normlab.track(nn.Linear(700, 700), url=proxy.url, token=TOKEN) as run:
        run.log({"loss": 1.0})
        page.goto(run.url)
        expect(page.locator(".heading")).to_contain_text("Running")
        run.save()
    expect(page.locator(".heading")).to_contain_text("Succeeded")
    assert len(https.get(f"/api/v1/runs/{run.id}/checkpoints/last/model.safetensors").content) > 2**20


def test_a_refusal_in_mid_upload_is_the_services_own(proxy, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(proxy.certificate))
    (table := tmp_path / "large.csv").write_bytes(b"1,2\n" * 5_000_000)
    with normlab.Client(proxy.url, TOKEN) as client, pytest.raises(TooLarge, match="MAX_UPLOAD_BYTES"):
        client.add_dataset(table, "large")


def test_an_unknown_certificate_is_named_as_the_cause(proxy):
    with normlab.Client(proxy.url, TOKEN) as client, pytest.raises(Unavailable, match="SSL_CERT_FILE"):
        client.datasets()


def test_the_apis_addresses_have_the_prefix(https, proxy):
    created = https.post("/api/v1/experiments", json=tiny_spec(2))
    assert created.headers["location"] == f"/normlab/api/v1/experiments/{created.json()['id']}"
    assert https.get("/runs/").headers["location"] == f"{proxy.url}/runs"
    lost = https.get("/api/v1/runs/999", headers={"Accept": "text/html"})
    assert lost.headers["content-type"] == "application/problem+json"


def test_no_page_has_an_address_outside_the_prefix(guarded, https):
    """It follows links, to one page of each kind."""
    spec = tiny_spec(sweep={"network.norm": ["batch_norm", "layer_norm"]})
    first, second = (guarded.wait_for(run_id)["id"] for run_id in guarded.submit(spec))
    waiting, kinds = ["/", "/login", "/static/nothing", f"/compare?run={first}&run={second}"], set()
    while waiting:
        address = waiting.pop(0)
        kind = re.sub(r"\d+|=[^&]*|#.*", "", address)
        if kind in kinds or address.startswith("/api/"):
            continue
        kinds.add(kind)
        answer = https.get(address, headers={"Accept": "text/html"})
        if answer.headers["content-type"].startswith("text/html"):
            tags = html.unescape(" ".join(re.findall(r"<[^>]*>", answer.text)))
            paths = PATH.findall(tags)
            assert [path for path in paths if not path.startswith("/normlab")] == [], address
            assert [path for path in paths if path.count("/normlab") > 1] == [], address
            waiting += re.findall(r'href="/normlab(/[^"]*)"', tags)
    assert kinds >= {"/runs/", "/experiments/", "/experiments/new", "/datasets/digits", "/workers", "/docs"}


def test_no_script_or_template_spells_out_an_address_without_the_prefix():
    """This also reaches what a page shows only now and then."""
    for script in FRONTEND.rglob("*.js"):
        assert PATH.findall(re.sub(r"// .*", "", script.read_text())) == [], script
    for template in FRONTEND.rglob("*.html"):
        assert re.findall(r'="(?:[A-Z]+ )?/[^"]*', template.read_text()) == [], template


@pytest.mark.parametrize("prefix", ["//other.invalid", "/a/../b", '/"', "normlab"])
def test_a_prefix_is_a_plain_path(api, prefix):
    assert api.get("/runs", headers={"X-Forwarded-Prefix": prefix}).status_code == 422
