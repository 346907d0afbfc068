import csv
import io
import itertools

import pytest

from normlab.cli.summaries import print_summary
from normlab.comparison import summarize, to_csv
from normlab.scores.metrics import ACCURACY, RMSE
from tests.support.outcomes import scored_run
from tests.support.specs import tiny_spec


def summary_of(*points, path="training.batch_size", metric=ACCURACY):
    """Each point is a swept value and its runs: a validation score, or a status."""
    ids = itertools.count(1)

    def run(value, seed, outcome):
        status, val = (outcome, None) if isinstance(outcome, str) else ("succeeded", outcome)
        test = val and 1 - val
        return scored_run(next(ids), {path: value}, val, test, status=status, metric=metric, seed=seed)

    return summarize([run(value, *each) for value, outcomes in points for each in enumerate(outcomes)])


def test_the_spread_is_students():
    (item,) = summary_of((8, [0.90, 0.92, 0.94])).items

    assert item.val_accuracy.mean == pytest.approx(0.92)
    assert item.val_accuracy.std == pytest.approx(0.02)
    assert item.val_accuracy.ci95 == pytest.approx((0.870317, 0.969683), abs=1e-6)
    assert (item.test_accuracy.mean, item.test_accuracy.ci95) == (pytest.approx(0.08), None)


def test_the_printed_interval_stays_within_what_an_accuracy_can_be(capsys):
    print_summary(summary_of((2, [0.02, 0.04, 0.06]), (8, [0.94, 0.96, 0.98])))

    printed = capsys.readouterr().out
    assert " 0.00%–8.97%" in printed
    assert "91.03%–100.00%" in printed


def test_where_lower_is_better_the_lowest_leads_by_a_positive_margin():
    summary = summary_of((2, [5100.0, 5300]), (8, [3000.0, 3100, 3200]), (16, ["failed"]), metric=RMSE)

    assert (summary.ranking, summary.comparisons[0].contenders[1].behind) == ([1, 0], 2100)
    assert summary.verdict.startswith(
        "Use batch_size=8. It is best: it reaches 3,100 validation RMSE. "
        "Behind the leader: batch_size=2 by 2,100 RMSE. Every run failed with batch_size=16."
    )
    assert summary.items[1].val_accuracy.mean is None
    assert next(csv.DictReader(io.StringIO(to_csv(summary))))["val_rmse_mean"] == "5200.0"


def test_tiny_scores_do_not_tie():
    assert [item.rank for item in summary_of((2, [2e-14]), (8, [1e-14]), metric=RMSE).items] == [2, 1]


def test_one_seed_has_no_spread_and_cannot_settle_a_lead():
    summary = summary_of((2, [0.5]), (8, [0.9]))

    assert summary.items[0].val_accuracy.model_dump() == {"mean": 0.5, "std": None, "ci95": None}
    assert summary.verdict.startswith("The best guess is batch_size=8.")
    assert "two seeds" in summary.verdict


def test_numbers_sort_as_numbers_and_other_values_keep_their_order():
    values = [128, "Infinity", 16, 2.5, {"type": "b"}, {"type": "a", "groups": 4}, True, 1]

    items = summary_of(*((value, [0.5]) for value in values)).items

    labels = [item.labels["training.batch_size"] for item in items]
    assert labels == ["1", "2.5", "16", "128", "Infinity", "b", "a(groups=4)", "true"]


def test_runs_that_did_not_succeed_are_counted():
    summary = summary_of((2, ["failed", "failed"]), (8, [0.9, "failed", "cancelled", "running", "paused"]))

    lost, partial = summary.items
    assert (lost.failed, lost.rank, lost.val_accuracy.mean) == (2, None, None)
    assert (partial.runs, partial.succeeded, partial.failed, partial.cancelled) == (5, 1, 1, 1)
    assert partial.run_ids == [3, 4, 5, 6, 7]
    assert summary.verdict == (
        "Only batch_size=8 has a score. That is 90.00% validation accuracy. "
        "Every run failed with batch_size=2. "
        "Runs left out of the means: 3 failed, 1 cancelled, 2 unfinished."
    )


def test_a_tie_shares_its_rank():
    summary = summary_of((2, [0.1, 0.2]), (4, [0.15, 0.15]), (8, [0.1, 0.1]))

    assert [item.rank for item in summary.items] == [1, 1, 3]
    assert "tied for best" in summary.verdict


def test_seeds_that_change_nothing_prove_nothing():
    (comparison,) = summary_of((2, [0.8, 0.8]), (4, [0.9, 0.9])).comparisons

    assert [(each.standing, each.ci95) for each in comparison.contenders] == [("unclear", None)] * 2


def test_the_command_prints_one_table_and_names_its_units(capsys):
    print_summary(summary_of((2, [0.5, 0.52]), (8, [0.9, 0.93])))

    table, verdict = capsys.readouterr().out.split("\n\n")
    heading, *rows = table.splitlines()
    assert "points behind" in heading
    assert [row.split()[0] for row in rows] == ["batch_size=8", "batch_size=2"]
    assert verdict.startswith("Use batch_size=8.")


def test_no_cell_of_the_csv_is_a_formula():
    values = [-1, "=1+1", "+x", "-x", "\t@x", 'a,"b"\nc']

    rows = list(
        csv.DictReader(io.StringIO(to_csv(summary_of(*((value, [0.5]) for value in values), path="=p"))))
    )

    assert [row["'=p"] for row in rows] == ["-1", "'=1+1", "'+x", "'-x", "'\t@x", 'a,"b"\nc']
    assert (rows[0]["val_accuracy_mean"], rows[0]["val_accuracy_std"]) == ("0.5", "")


def test_the_route_answers_before_any_run_has_ended(api):
    spec = tiny_spec(seeds=[0, 1], sweep={"training.batch_size": [128, 16]})
    path = f"/experiments/{api.post('/experiments', json=spec).json()['id']}/summary"

    items = api.get(path).json()["items"]
    table = api.get(path, params={"format": "csv"})

    assert [(item["parameters"], item["runs"], item["unfinished"]) for item in items] == [
        ({"training.batch_size": 16}, 2, 2),
        ({"training.batch_size": 128}, 2, 2),
    ]
    assert table.headers["content-type"].startswith("text/csv")
    assert [row[0] for row in csv.reader(io.StringIO(table.text))] == ["training.batch_size", "16", "128"]
    assert api.get("/experiments/999/summary").status_code == 404


def test_raw_inputs_are_neither_called_no_normalization_nor_preferred_in_a_tie():
    scores = {"none": [0.91, 0.89, 0.905], "robust": [0.9, 0.905, 0.89]}
    runs = [
        scored_run(3 * index + seed + 1, {"network.input_norm": name}, score, score, seed=seed)
        for index, (name, each) in enumerate(scores.items())
        for seed, score in enumerate(each)
    ]

    (comparison,) = summarize(runs).comparisons

    assert [each.name for each in comparison.contenders] == ["input_norm=none", "input_norm=robust"]
    assert comparison.headline == "Use input_norm=robust"


def test_variants_of_several_parameters_read_as_one_name_each():
    variants = [
        ("batch_norm", "robust"),
        ("batch_norm", "none"),
        ({"type": "group_norm", "groups": 4, "eps": 0.1}, "robust"),
        ("none", "robust"),
        ("layer_norm", "robust"),
        ("rms_norm", "robust"),
    ]
    runs = [
        scored_run(
            3 * index + seed + 1,
            {"network.norm": norm, "network.input_norm": inputs},
            score,
            score,
            seed=seed,
        )
        for index, (norm, inputs) in enumerate(variants)
        for seed, score in enumerate([0.91, 0.89, 0.9])
    ]

    (comparison,) = summarize(runs).comparisons

    assert [each.name for each in comparison.contenders[:4]] == [
        "batch_norm (robust input scaling)",
        "batch_norm (no input scaling)",
        "group_norm(groups=4, eps=0.1) (robust input scaling)",
        "no normalization (robust input scaling)",
    ]
    assert comparison.headline == "Use no normalization (robust input scaling)"
    assert "It is tied for best with all 5 others" in comparison.explanation
