"""The pages as the server sends them. No worker runs, so every run stays queued."""

import html
import re

import pytest

from normlab.records import Series
from normlab.service.queue import claims
from normlab.service.store import metrics
from normlab.service.store.tables import Run
from normlab.settings import Settings
from normlab.web.pages.lists import PAGE_SIZE
from normlab.web.pages.recipe import Recipe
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
        ("/?status=asleep", 422, "<code>status</code> that cannot be used. It must be"),
        ("/runs/abc", 404, "There is no page at this address."),
    ],
    ids=["run", "dataset", "page", "filter", "number"],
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


def preview_faults(api, spec):
    answer = api.post("http://localhost/experiments/new/preview", content=spec).raise_for_status()
    return [
        (int(line), place)
        for line, place in re.findall(r'"error" data-line="(\d+)"[^>]*>([^<]*)', answer.text)
    ]


@pytest.mark.parametrize("space", [" ", "\xa0"], ids=["spaces", "no-break spaces"])
@pytest.mark.parametrize(
    ("varied", "line"),
    [
        ("sweep:\n  priority: [1]\n  trainig.batch_size: [8]", 5),
        ("sweep:\n  priority: [1]\n  training.optimiser.lr: [1, 2]", 5),
        ("sweep:\n  network.norm:\n    - none\n    - l2_norm\n    - layer_nrom", 7),
        ("sweep:\n  network.norm:\n    - none\n    - type: group_norm\n      gruops: 2", 7),
        ("sweep:\n  network.norm: [batch_norm]\n  network.norm.eps:\n    - 0.1\n    - tiny", 7),
        ("tune:\n  training.batch_size: [4, 8]\n  training.optimiser.lr: [1, 2]", 5),
    ],
    ids=["start of a path", "middle of a path", "third item", "within an item", "longer path", "tuned"],
)
def test_a_fault_in_what_varies_is_marked_where_it_is_written(api, varied, line, space):
    spec = f"dataset: digits\nnetwork: {{preset: mlp}}\n{varied}".replace(" ", space)
    assert [marked for marked, _ in preview_faults(api, spec)] == [line]


def test_a_misspelling_hides_no_other_fault_and_invents_none(api):
    spec = """dataset: digits
network:
  layers:
    - flatten
    - {type: linear, featurs: 32}
    - {type: conv, channels: 4}
training: {batch_size: 5000, epochs: 1}
resources: {threads: many}"""
    assert sorted(line for line, _ in preview_faults(api, spec)) == [5, 6, 7, 8]
    unknowable = spec.replace("featurs", "size").replace(
        "{type: conv, channels: 4}", "{type: group_norm, groups: 16}"
    )
    assert sorted(line for line, _ in preview_faults(api, unknowable)) == [5, 7, 8]


@pytest.mark.parametrize(
    ("typed", "numbers"),
    [
        ("0-2", [0, 1, 2]),
        ("32, 1,024", [32, 1024]),
        ("1,024", [1024]),
        ("32,128", [32, 128]),
        ("8, 16,128", [8, 16, 128]),
        ("2", [0, 1]),
        ("0", [0]),
        ("42,", [42]),
        ("1..2; 7", [1, 2, 7]),
    ],
)
def test_the_form_reads_numbers_as_they_were_meant(typed, numbers):
    assert Recipe(seeds=typed).to_document()["seeds"] == numbers


def test_a_range_of_seeds_in_a_spec_gets_its_remedy(api):
    for seeds in ("0-2", ["0-2"]):
        assert (
            "such as [0, 1, 2]"
            in api.post("/experiments/validate", json=tiny_spec(seeds=seeds)).json()["detail"]
        )


def test_a_small_table_opens_on_a_spec_that_trains_and_images_on_a_convnet(api, visit):
    table = "id,size,kind\n" + "".join(f"{12345678 + row % 3},{row},{'ab'[row % 2]}\n" for row in range(30))
    added = api.post("/datasets", data={"name": " small ", "label": "kind"}, files={"file": table.encode()})
    assert added.json()["name"] == "small"
    assert ">12345678<" in visit("/datasets/small").text
    for dataset, preset in {"small": "mlp", "digits": "convnet"}.items():
        spec = editor_text(visit(f"/experiments/new?dataset={dataset}"))
        assert (
            api.post("/experiments/validate", content=spec).json()["spec"]["network"]["preset"]["type"]
            == preset
        )


def test_too_many_runs_leave_a_comparison_of_the_first(api, visit):
    submit(api, seeds=list(range(51)))
    text = visit("/compare?run=" + "&run=".join(map(str, range(1, 52)))).text
    assert ('href="/runs/50"' in text, 'href="/runs/51"' in text, "1 more is left out" in text) == (
        True,
        False,
        True,
    )


def test_runs_with_the_same_score_tie(api, visit):
    submit(api, seeds=[0, 1, 2])
    with api.service.database.writing() as session:
        for run_id, score in {1: 0.9, 2: 0.8, 3: 0.9}.items():
            session.get_one(Run, run_id).score = score
    assert "Runs 1 and 3 tie for" in visit("/compare?run=1&run=2&run=3").text
    assert "Run 3 has" in visit("/compare?run=2&run=3").text


def test_a_run_whose_worker_has_gone_is_not_said_to_train(api, visit):
    submit(api)
    with api.service.database.writing() as session:
        claims.claim(session, claims.cpu_runs(1, 0, 2**40), 1, 2**40, "gone", lease_seconds=600)
    assert "0 runs training" in visit("/workers").text
    for address in ("/workers", "/runs/1"):
        assert "stopped answering" in visit(address).text


def test_long_values_that_differ_late_keep_apart_in_every_table(api, visit):
    presets = [{"type": "mlp", "hidden_channels": [16] * 50 + [last]} for last in (17, 19)]
    api.post(
        "/experiments",
        json={"dataset": "digits", "sweep": {"network.preset": presets}, "network": {"preset": "mlp"}},
    )
    for address, tables in {"/experiments/1": 2, "/runs": 1}.items():
        text = visit(address).text
        assert min(len(re.findall(rf"…[^<]*{last}\]\)<", text)) for last in (17, 19)) >= tables
