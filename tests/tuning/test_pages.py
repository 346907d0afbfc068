import html
import json
import re

from normlab.comparison.tuning.trials import TrialResult
from normlab.scores.metrics import ACCURACY
from normlab.service.queue import transitions
from tests.dashboard.conftest import visit  # noqa: F401
from tests.support.outcomes import results_with
from tests.support.specs import tiny_spec
from tests.support.stores import change
from tests.tuning.test_advancing import LR, play_trials

NORMS = {"network.norm": ["batch_norm", "none"]}


def finish(service, run_id, score):
    def succeed(session, run):
        run.keep_results(results_with(ACCURACY, score, score))
        transitions.succeed(session, run)

    change(service, run_id, succeed)


def learning_rate_lines(text):
    figures = (json.loads(html.unescape(each)) for each in re.findall('<line-chart figure="(.*?)"', text))
    (figure,) = (each for each in figures if "against learning rate" in each["title"])
    return {line["name"]: (line["x"], line["y"], line["hollow"]) for line in figure["lines"]}


def test_a_tuned_experiment_shows_its_trials_and_never_calls_the_only_score_best(api, visit):  # noqa: F811
    runs = api.post("/experiments", json=tiny_spec(sweep=NORMS, tune={LR: [0.01, 0.1]})).json()["runs"]
    results = {
        0.01: TrialResult(outcome="pruned", score=0.5),
        0.1: TrialResult(outcome="completed", score=0.9),
    }
    for _ in runs:
        play_trials(api.service, lambda values: results[values[LR]])
    finish(api.service, runs[0]["id"], 0.9)

    text = visit("/experiments/1").text

    assert "Only batch_norm has a score" in text
    assert learning_rate_lines(text)["no normalization"] == ([0.01, 0.1], [0.5, 0.9], [True, False])
    assert (text.count('<tr id="run-'), text.count('<tr id="trial-')) == (2, 4)
    assert "Pruned at step" in visit("/runs/3").text


def test_a_grid_draws_each_norm_against_its_learning_rates(api, visit):  # noqa: F811
    runs = api.post("/experiments", json=tiny_spec(sweep=NORMS | {LR: [0.1, 0.01]})).json()["runs"]
    for run, score in zip(runs, [0.9, 0.8, 0.1, 0.7], strict=True):
        finish(api.service, run["id"], score)

    text = visit("/experiments/1").text

    assert "no normalization by 20.00 points" in text
    assert {name: y for name, (_, y, _) in learning_rate_lines(text).items()} == {
        "batch_norm": [0.8, 0.9],
        "no normalization": [0.7, 0.1],
    }
