"""The pages as the server sends them. No worker runs, so every run stays queued."""

import html
import re

import pytest

from normlab.records import Series
from normlab.service.store import metrics
from normlab.settings import Settings
from normlab.web.pages.assets import PLOTLY_ADDRESS
from normlab.web.pages.lists import PAGE_SIZE
from normlab.web.pages.rendering import POLICY
from normlab.web.serve import migrate
from tests.dashboard.conftest import MARKUP
from tests.support.in_process import api_client
from tests.support.specs import tiny_spec


def submit(api, **fields):
    return api.post("/experiments", json=tiny_spec(**fields)).raise_for_status().json()


def editor_text(answer):
    return html.unescape(re.search(r"<textarea id=\"spec\".*?>(.*)</textarea>", answer.text, re.DOTALL)[1])


def test_every_page_has_the_policy_no_inline_script_and_no_users_markup(api, visit):
    submit(api, name=MARKUP, sweep={"name": [MARKUP, "plain"]})
    addresses = ["/", "/runs", "/runs/1", "/experiments/1", "/experiments/new?run=1", "/compare?run=1&run=2"]
    for address in [*addresses, "/workers", "/datasets", "/datasets/digits", "/docs"]:
        answer = visit(address)
        assert answer.headers["content-security-policy"] == POLICY, address
        assert all("src=" in tag for tag in re.findall("<script[^>]*>", answer.text)), address
        assert "<b>x</b>" not in answer.text, address
        assert ("&lt;b&gt;x" in answer.text) == (address in [*addresses, "/workers"]), address


def test_the_pages_own_queries_run_on_postgresql(postgres, tmp_path):
    settings = Settings(data_dir=tmp_path, database_url=postgres.create_database())
    migrate(settings)
    with api_client(settings) as api:
        submit(api, sweep={"training.batch_size": [4, 8]})
        with api.service.database.writing() as session:
            metrics.append(session, 2, "val/loss", Series(steps=[20], values=[0.4321]))
        for address in ("/", "/runs", "/runs/1", "/workers"):
            assert api.get(f"http://localhost{address}").is_success, address
        for address in ("/experiments/1?metric=val/loss", "/compare?run=1&run=2"):
            assert "[0.4321]" in api.get(f"http://localhost{address}").text, address


def test_an_empty_service_shows_a_command_that_works(api, visit):
    shown = html.unescape(re.sub("<[^>]+>", "", visit("/").text))
    spec = re.search(r"--data-binary '(.*?)'", shown, re.DOTALL)[1]
    assert len(api.post("/experiments", content=spec).json()["runs"]) == 6
    assert "--data-binary" not in visit("/").text


def test_a_queued_run_says_what_it_waits_for(api, visit):
    submit(api, resources={"device": "cuda"})
    for address in ("/runs/1", "/workers"):
        assert "Waiting for a worker with a GPU" in visit(address).text


def test_the_next_page_keeps_the_filter_and_the_order(api, visit):
    submit(api, seeds=list(range(PAGE_SIZE + 3)))
    api.post("/runs/52/cancel").raise_for_status()
    first = visit("/experiments/1?status=queued&order_by=id").text
    second = visit(html.unescape(re.search(r'href="([^"#]+)#runs">Next page', first)[1])).text
    assert re.findall(r'id="run-(\d+)"', second) == ["51", "53"]


@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        ("/runs/7", 404, "There is no run 7."),
        ("/datasets/digit", 404, "Did you mean"),
        ("/nowhere", 404, "There is no page at this address."),
        ("/?status=asleep", 422, "status: Input should be"),
        ("/compare?run=" + "&run=".join(map(str, range(51))), 422, "at most 50 runs"),
    ],
    ids=["run", "dataset", "page", "filter", "comparison"],
)
def test_an_error_is_a_page_that_names_its_cause(visit, address, status, words):
    answer = visit(address, status)
    assert answer.headers["content-security-policy"] == POLICY
    assert words in answer.text


def test_the_api_keeps_its_problems_also_for_a_browser(visit):
    assert visit("/api/v1/runs/7", 404).headers["content-type"] == "application/problem+json"


def test_a_comparison_goes_on_without_a_deleted_run(api, visit):
    submit(api)
    text = visit("/compare?run=1&run=9").text
    assert "There is no run 9." in text
    assert 'href="/runs/1"' in text


@pytest.mark.parametrize("original", ["run=2", "experiment=1"])
def test_a_clone_starts_from_the_same_spec(api, visit, original):
    norms = ["batch_norm", {"type": "group_norm", "groups": 2}]
    experiment = submit(api, name="no", training={"optimizer": {"lr": 1e-5}}, sweep={"network.norm": norms})
    clone = api.post("/experiments", content=editor_text(visit(f"/experiments/new?{original}"))).json()
    expected = experiment["runs"][1:] if original == "run=2" else experiment["runs"]
    assert [run["spec"] for run in clone["runs"]] == [run["spec"] for run in expected]


@pytest.mark.parametrize(
    ("form", "runs"),
    [
        ("norms=batch_norm&batch_sizes=8&seeds=0", 1),
        ("norms=none&norms=l2_norm&batch_sizes=4; 8 16,&seeds=", 6),
    ],
)
def test_the_form_writes_a_valid_spec(api, visit, form, runs):
    spec = visit(f"/experiments/new/spec?steps=1,000&{form}").text
    validation = api.post("/experiments/validate", content=spec).json()
    assert (validation["runs"], validation["total_steps"]) == (runs, 1000)


@pytest.mark.parametrize(
    ("spec", "line"),
    [
        ("dataset: digits\nnetwork: {preset: mlp}\ntraining:\n  batch_size: many", 4),
        ("network: {preset: mlp}\nDataset: digit", 2),
        (
            "dataset: digits\nnetwork: {preset: mlp}\nsweep:\n  priority: [1]\n  training.batch_size: [8, x]",
            5,
        ),
        ("dataset: digits\nsweep:\n  priority: [1]\nnetwork:\n  preset: mlpp", 5),
        ("dataset: digits\nnetwork: preset: mlp", 2),
        ('{\n\t"dataset": "digit",\n\t"network": {"preset": "mlp"}\n}', 2),
    ],
    ids=["value", "letter case", "swept value", "beside a sweep", "syntax", "json"],
)
def test_the_preview_names_the_line_of_a_fault(api, spec, line):
    answer = api.post("http://localhost/experiments/new/preview", content=spec).raise_for_status()
    assert re.findall(r'data-tone="error" data-line="(\d+)"', answer.text) == [str(line)]


def test_plotly_is_sent_compressed_and_cached_for_good(api):
    compressed = api.get(f"http://localhost{PLOTLY_ADDRESS}")
    plain = api.get(f"http://localhost{PLOTLY_ADDRESS}", headers={"Accept-Encoding": "identity"})
    assert compressed.content == plain.content
    assert int(compressed.headers["content-length"]) < len(plain.content) / 2
    assert "immutable" in compressed.headers["cache-control"]
