import pytest

from normlab.schema.events import Logged
from tests.api.conftest import assert_problem
from tests.support.specs import tiny_spec
from tests.support.stores import queue_runs
from tests.support.tracked import Reporter


def ids(api, path, *tags):
    return sorted(each["id"] for each in api.get(path, params={"tag": tags}).json()["items"])


@pytest.mark.parametrize("path", ["/runs/1", "/experiments/1"])
def test_what_a_change_leaves_out_stays(api, path):
    queue_runs(api.service)
    api.patch(path, json={"name": " Größe ", "tags": ["b", "a", "a"], "notes": "two\nlines"})
    changed = api.patch(path, json={"add_tags": ["c"], "remove_tags": ["b", "never had"]}).json()

    assert (changed["name"], changed["tags"], changed["notes"]) == ("Größe", ["a", "c"], "two\nlines")
    assert api.get(path).json() == changed


def test_a_filter_needs_every_tag_and_looks_at_runs_and_their_experiments(api):
    queue_runs(api.service, 2)
    queue_runs(api.service, 1)
    api.patch("/experiments/1", json={"tags": ["paper"]})
    api.patch("/runs/2", json={"tags": ["best"]})
    api.patch("/runs/3", json={"tags": ["best"]})

    assert ids(api, "/runs", "paper") == [1, 2]
    assert ids(api, "/runs", "best") == [2, 3]
    assert ids(api, "/runs", "paper", "best") == [2]
    assert ids(api, "/experiments", "paper") == [1]
    assert ids(api, "/experiments", "best") == [1, 2]
    assert ids(api, "/runs", "%") == []


def test_tracked_runs_follow_a_new_name_which_two_experiments_cannot_share(api):
    Reporter(api, name="a"), Reporter(api, name="b")

    assert_problem(api.patch("/experiments/1", json={"name": "b"}), 409, "another is called 'b'")
    api.patch("/experiments/1", json={"name": "c"})
    assert Reporter(api, name="c").run()["experiment_id"] == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tag": ["a"]}, "Extra inputs"),
        ({"tags": ["a,b"]}, "comma"),
        ({"name": ""}, "needs a name"),
        ({"name": "a\x1b[2J"}, "control characters"),
        ({"tags": list(map(str, range(50))), "add_tags": ["one more"]}, "limit is 50"),
    ],
)
def test_refusals(api, changes, cause):
    queue_runs(api.service)
    assert_problem(api.patch("/experiments/1", json=changes), 422, cause)


def test_no_text_export_passes_a_terminals_escape_through(api, journal):
    escape = "a\x1b[2Jb\x9b"
    api.post("/experiments", json=tiny_spec(name=escape, sweep={"name": [escape]})).raise_for_status()
    journal.record(Logged(message=escape))

    for path in ("/runs?format=csv", "/experiments/2/summary?format=csv", "/runs/1/logs"):
        text = api.get(path).text
        assert "a\\x1b[2Jb\\x9b" in text
        assert not {"\x1b", "\x9b"} & set(text)
