"""Tuning and `normlab compare`, with real workers."""

import re
from dataclasses import replace

import pytest
import yaml

from normlab import Client
from normlab.errors import Invalid, NotFound
from normlab.limits import Limits
from normlab.spec import plan_experiment
from normlab.spec.comparison import candidate_norms, comparison_spec
from tests.spec.planning import DATASETS
from tests.support.live import LiveService
from tests.support.models import upload
from tests.support.specs import tiny_spec
from tests.support.waiting import PATIENCE_SECONDS, eventually

LR = "training.optimizer.lr"


def tuned_spec(steps=40):
    tune = {LR: {"low": 1e-6, "high": 1e18, "log": True}}
    return tiny_spec(steps, sweep={"network.norm": ["batch_norm", "none"]}, tune=tune, trials=5, seeds=[0, 1])


def outcomes(summary):
    return [
        (item.tuned, item.val_score, [(each.values, each.result) for each in item.trials])
        for item in summary.items
    ]


def test_each_norm_is_tuned_and_its_first_seed_repeats_its_best_trial(client, normlab):
    experiment = client.wait(client.submit(tuned_spec()).id, timeout=PATIENCE_SECONDS)

    summary = client.summary(experiment.id)
    assert (experiment.status, experiment.run_counts) == ("succeeded", {"succeeded": 4})
    assert len(client.runs(experiment=experiment.id)) == 4
    assert "diverged" in {trial.result.outcome for trial in summary.items[1].trials}
    for item in summary.items:
        best = next(trial for trial in item.trials if trial.values == item.tuned)
        assert client.run(item.run_ids[0]).score == best.score == max(each.score or 0 for each in item.trials)
        assert client.checkpoints(best.run_id) == client.recorded_layers(best.run_id) == []
        assert item.val_score.ci95[0] < item.val_score.mean < item.val_score.ci95[1]
    assert summary.items[0].activation_bytes > summary.items[1].activation_bytes
    assert summary.comparisons[0].covers_samples
    assert normlab("summary", experiment.id, "--trials").out.count("\n") == 11


def test_compare_ends_in_a_recommendation_a_model_and_a_spec(client, normlab):
    small = [
        "training.steps=20",
        "training.warmup_steps=0",
        "trials=1",
        "seeds=[0, 1]",
        "sweep={network.norm: [batch_norm, none]}",
    ]

    printed = normlab("compare", "digits", *(word for each in small for word in ("--set", each))).out

    assert re.search(r"^(Use|The best guess is) batch_norm\. .* with lr=0.01\.", printed, re.MULTILINE)
    assert "model.pt2" in normlab(*re.search("normlab (download .*)", printed)[1].split()).out
    assert client.validate(yaml.safe_load(printed.split("\n\n")[1])).runs == 4


def test_compare_chooses_what_suits_the_data_and_says_what_it_leaves_out(api):
    experiment = api.post("/datasets/digits/compare", json={"batch_sizes": [1, 16]}).json()

    sweep = experiment["spec"]["sweep"]
    assert sweep["training.batch_size"] == [1, 16]
    assert {"online_batch_norm", "l2_norm", "none"} < set(sweep["network.norm"])
    assert "batch_norm" not in sweep["network.norm"]
    assert [each["message"].partition(":")[0] for each in experiment["warnings"]] == [
        "batch_norm is left out"
    ]
    assert api.post("/datasets/digits/compare").json()["trials"] == 10 * 8


def test_compare_asks_what_to_make_of_a_pretrained_models_batch_norms(api):
    upload(api, "small")

    spec = api.post("/datasets/digits/compare", json={"pretrained": "small"}).json()["spec"]

    assert (spec["network"]["pretrained"], spec["network"]["image_size"]) == ("small", 64)
    assert spec["sweep"]["network.norm"][:2] == ["batch_norm", {"type": "batch_norm", "frozen": True}]


@pytest.mark.parametrize(
    ("changes", "folds"),
    [({}, 5), ({"split_by": "time"}, None), ({"val_rows": 500}, None), ({"class_counts": (4, 60, 60)}, None)],
)
def test_compare_cross_validates_a_small_table(changes, folds):
    facts = replace(DATASETS["table"], **{"val_rows": 20, "class_names": tuple("abc")} | changes)
    document = comparison_spec("table", facts, [], None, None)
    document["sweep"]["network.norm"] = candidate_norms(facts, None)

    planned = plan_experiment(document, lambda _: facts, Limits())

    assert (len(planned.runs), planned.spec.training.folds) == ((9 + 3) * 5, folds)


def test_compare_names_what_is_wrong(client):
    with pytest.raises(NotFound, match="nothing"):
        client.compare("nothing")
    with pytest.raises(Invalid, match=r"more than the .* samples"):
        client.compare("digits", batch_sizes=[10**6])
    with pytest.raises(Invalid, match="pretrained"):
        client.compare("digits", pretrained="nothing")


@pytest.mark.slow
def test_a_killed_service_finds_the_same_values(tmp_path):
    with LiveService(tmp_path, lease_seconds=3) as service, Client(service.url) as client:
        killed = client.submit(tuned_spec(400)).id
        eventually(lambda: client.experiment(killed).trials_ended >= 2, "two trials")
        service.kill()
        service.start()

        calm = client.submit(tuned_spec(400)).id
        assert [client.wait(each, timeout=PATIENCE_SECONDS).status for each in (killed, calm)] == [
            "succeeded"
        ] * 2
        assert outcomes(client.summary(killed)) == outcomes(client.summary(calm))
