"""Summaries and lists of real rows."""

import pytest

from tests.support.specs import tiny_spec
from tests.support.tracked import SUCCEEDED, Reporter, progress


def track(api, norm, seed=0, name="unet", **values):
    reporter = Reporter(api, name, parameters={"norm": norm}, seed=seed)
    series = {key.replace("_", "/"): {1: value} for key, value in values.items()}
    return reporter.send(progress(series), SUCCEEDED).id


def test_tracked_variants_rank_by_a_series_that_all_have_logged(api):
    track(api, "a", val_loss=0.91)
    track(api, "b", val_loss=0.71)
    best = track(api, "c", val_loss=0.11, val_acc=0.97)

    summary = api.get("/experiments/1/summary").json()

    assert summary["metric"]["name"] == "val/loss"
    assert [(item["val_score"]["mean"], item["rank"]) for item in summary["items"]] == [
        (0.91, 3),
        (0.71, 2),
        (0.11, 1),
    ]
    (listed,) = api.get("/experiments").json()["items"]
    assert (listed["best_run_id"], listed["best_score"]) == (best, 0.11)


def test_tracked_variants_that_share_no_score_have_no_winner(api):
    for seed in range(3):
        track(api, "a", seed, val_loss=0.9 + seed / 100)
        track(api, "b", seed, val_loss=0.5 - seed / 100)
    track(api, "c", val_acc=0.97)

    (comparison,) = api.get("/experiments/1/summary").json()["comparisons"]

    assert [each["standing"] for each in comparison["contenders"]] == ["leading", "behind", "unscored"]
    assert comparison["recommended"] is None


def test_an_accuracy_in_per_cent_ranks_as_a_fraction(api):
    percent, fraction = track(api, "a", val_acc=95.9, test_acc=95.0), track(api, "b", val_acc=0.985)

    runs = api.get("/runs", params={"order_by": "val_rank"}).json()["items"]

    assert [(run["id"], run["score"], run["test_score"]) for run in runs] == [
        (fraction, 0.985, None),
        (percent, pytest.approx(0.959), 0.95),
    ]


def test_roles_are_stated_in_the_query(api):
    api.post(
        "/experiments",
        json=tiny_spec(sweep={"training.batch_size": [4, 8], "network.norm": ["none", "l2_norm"]}),
    )

    def summary(**roles):
        return api.get("/experiments/1/summary", params=roles)

    assert summary().json()["roles"] == {"training.batch_size": "separate", "network.norm": "compare"}
    assert len(summary(compare="batch_size").json()["comparisons"]) == 1
    assert summary(best="colour").status_code == 422


def test_every_list_refuses_a_filter_that_it_does_not_have(api):
    run_id = track(api, "a", val_loss=1)
    routes = api.get("http://localhost/openapi.json").json()["paths"]
    lists = [
        f"http://localhost{path.replace('{run_id}', str(run_id))}"
        for path, methods in routes.items()
        if "/Page_" in str(methods.get("get", {}).get("responses"))
    ]

    assert len(lists) >= 7
    for address in [*lists, "http://localhost/", "http://localhost/runs"]:
        answer = api.get(address, params={"colour": "x"})
        assert (answer.status_code, "colour" in answer.text) == (422, True), address
        assert api.get(address).status_code == 200
