import csv
import io
import itertools

import pytest
from scipy import stats

from normlab.cli.summaries import print_summary
from normlab.metrics import ACCURACY, RMSE
from normlab.summary import summarize, to_csv
from tests.support.outcomes import scored_run
from tests.support.specs import tiny_spec


def summary_of(*points, path="training.batch_size", metric=ACCURACY):
    """Each point is a swept value and its runs: a validation score, or a status."""
    ids = itertools.count(1)

    def run(value, outcome):
        status, val = (outcome, None) if isinstance(outcome, str) else ("succeeded", outcome)
        test = val and 1 - val
        return scored_run(next(ids), {path: value}, val, test, status=status, metric=metric)

    return summarize([run(value, outcome) for value, outcomes in points for outcome in outcomes])


def test_the_spread_is_students():
    (item,) = summary_of((8, [0.90, 0.92, 0.94])).items

    assert item.val_accuracy.mean == pytest.approx(0.92)
    assert item.val_accuracy.std == pytest.approx(0.02)
    assert item.val_accuracy.ci95 == pytest.approx((0.870317, 0.969683), abs=1e-6)
    assert item.test_accuracy.mean == pytest.approx(0.08)


def test_the_printed_interval_stays_within_what_an_accuracy_can_be(capsys):
    print_summary(summary_of((2, [0.02, 0.04, 0.06]), (8, [0.94, 0.96, 0.98])))

    printed = capsys.readouterr().out
    assert " 0.00%–8.97%" in printed
    assert "91.03%–100.00%" in printed


def test_where_lower_is_better_the_lowest_leads_by_a_positive_margin():
    summary = summary_of((2, [5100.0, 5300]), (8, [3000.0, 3100, 3200]), (16, ["failed"]), metric=RMSE)
    welch = stats.ttest_ind([5100, 5300], [3000, 3100, 3200], equal_var=False).confidence_interval()

    assert (summary.ranking, summary.lead.difference, summary.lead.within_noise) == ([1, 0], 2100, False)
    assert summary.lead.ci95 == pytest.approx(tuple(welch))
    assert (
        "batch_size=8 is best, with 3,100 validation RMSE. batch_size=2 trails by 2,100." in summary.verdict
    )
    assert summary.items[1].val_accuracy.mean is None
    assert next(csv.DictReader(io.StringIO(to_csv(summary))))["val_rmse_mean"] == "5200.0"


def test_tiny_scores_do_not_tie():
    assert [item.rank for item in summary_of((2, [2e-14]), (8, [1e-14]), metric=RMSE).items] == [2, 1]


def test_one_seed_has_no_spread_and_cannot_settle_a_lead():
    summary = summary_of((2, [0.5]), (8, [0.9]))

    assert summary.items[0].val_accuracy.model_dump() == {"mean": 0.5, "std": None, "ci95": None}
    assert summary.lead.within_noise is None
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
        "Only batch_size=8 has a score: 90.00% validation accuracy. "
        "Runs left out of the means: 3 failed, 1 cancelled, 2 unfinished."
    )


@pytest.mark.parametrize(("second", "within_noise"), [([0.85, 0.91, 0.93, 0.9], True), ([0.70, 0.74], False)])
def test_the_lead_is_judged_on_validation_by_welchs_interval(second, within_noise):
    first = [0.90, 0.92, 0.94]

    summary = summary_of((2, second), (4, [0.1, 0.2]), (8, first))

    assert summary.ranking == [2, 0, 1]
    assert summary.lead.ci95 == pytest.approx(
        stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    )
    assert summary.lead.within_noise is within_noise


def test_a_tie_shares_its_rank():
    summary = summary_of((2, [0.1, 0.2]), (4, [0.15, 0.15]), (8, [0.1, 0.1]))

    assert [item.rank for item in summary.items] == [1, 1, 3]
    assert summary.lead.within_noise
    assert "tied for best" in summary.verdict


def test_seeds_that_agree_exactly_leave_no_noise():
    assert summary_of((2, [0.8, 0.8]), (4, [0.9, 0.9])).lead.within_noise is False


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
