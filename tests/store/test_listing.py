import math

import pytest
from sqlalchemy import update

from normlab.errors import Invalid
from normlab.schema.tags import LabelChanges
from normlab.scores.metrics import ACCURACY, RMSE
from normlab.service import trash
from normlab.service.queue import transitions
from normlab.service.store import logs
from normlab.service.store.experiments import list_experiments
from normlab.service.store.paging import PageRequest
from normlab.service.store.runs import list_runs
from normlab.service.store.tables import Run
from normlab.service.tagging import label_experiment
from tests.support.outcomes import results_with
from tests.support.stores import change, claim, queue_runs


def every_page(store, lister, order_by, **filters):
    items, token = [], None
    while True:
        with store.database.reading() as session:
            page, token = lister(session, PageRequest(order_by, 2, token), **filters)
        items += page
        if token is None:
            return items


def set_values(store, run_id, **values):
    with store.database.writing() as session:
        session.execute(update(Run).filter_by(id=run_id).values(**values))


@pytest.mark.parametrize(
    ("order_by", "expected"),
    [
        ("-val_accuracy", [4, 6, 3, 1, 7, 5, 2]),
        ("val_accuracy", [1, 3, 6, 4, 2, 5, 7]),
        ("-id", [7, 6, 5, 4, 3, 2, 1]),
    ],
)
def test_pages_hold_every_run_once_through_ties_and_nulls(store, order_by, expected):
    for run_id, accuracy in zip(
        queue_runs(store, 7), [1 / 3, None, 1 / 3, 0.9, None, 1 / 3, None], strict=True
    ):
        set_values(store, run_id, val_accuracy=accuracy)
    assert [run.id for run in every_page(store, list_runs, order_by)] == expected


def test_a_token_from_another_order_or_from_nowhere_is_refused(store):
    queue_runs(store, 3)
    with store.database.reading() as session:
        _, token = list_runs(session, PageRequest("id", 1))
        for wrong in (token, "nonsense", "é", "W10="):
            with pytest.raises(Invalid, match="page_token"):
                list_runs(session, PageRequest("-val_accuracy", 1, wrong))


def test_experiments_are_searched_filtered_and_sorted_by_their_runs(store):
    first, second = queue_runs(store, 2, name="beta 100%")
    (third,) = queue_runs(store, name="Alpha")
    queue_runs(store, name="gamma 1000")
    claim(store)
    change(store, third, transitions.cancel)
    set_values(store, first, val_accuracy=0.5, score=0.5, health="healthy", step=10)
    set_values(store, second, val_accuracy=0.7, score=0.7, health="warning")
    set_values(store, third, val_accuracy=0.6, score=0.6, health="healthy")

    def names(order_by="id", **filters):
        return [item.name for item in every_page(store, list_experiments, order_by, **filters)]

    assert names("name") == ["Alpha", "beta 100%", "gamma 1000"]
    assert names("best_val_accuracy") == ["Alpha", "beta 100%", "gamma 1000"]
    assert names(search="100%") == names(search="BETA") == ["beta 100%"]
    assert names(search="\0") == names(dataset="other") == []
    assert names(statuses=["queued", "cancelled"]) == ["Alpha", "gamma 1000"]
    assert names(health="healthy") == ["Alpha"]

    beta = every_page(store, list_experiments, "id")[0]
    assert (beta.status, beta.run_counts) == ("running", {"running": 1, "queued": 1})
    assert (beta.best_run_id, beta.best_val_accuracy, beta.health, beta.progress) == (
        second,
        0.7,
        "warning",
        0.25,
    )


def test_search_and_order_ignore_letter_case_in_any_script(store):
    for name in ("Яблоко", "Эксперимент", "zebra", "to be renamed", "Straße", "Été", "ΟΔΟΣ", "Fall"):
        queue_runs(store, name=name)
    label_experiment(store, 4, LabelChanges(name="арбуз"))

    def names(**filters):
        return [item.name for item in every_page(store, list_experiments, "name", **filters)]

    assert names() == ["Été", "Fall", "Straße", "zebra", "ΟΔΟΣ", "арбуз", "Эксперимент", "Яблоко"]
    assert names(search="эксперимент") == ["Эксперимент"]
    for search, name in {"АРБ": "арбуз", "STRASSE": "Straße", "e\u0301té": "Été", "οδος": "ΟΔΟΣ"}.items():
        assert names(search=search) == [name]


def test_a_rank_puts_the_best_first_whichever_way_the_metric_points(store):
    for name, scores in (("worse", [3.0, math.nan, 2.0]), ("better", [1.0])):
        for run_id, score in zip(queue_runs(store, len(scores), name=name), scores, strict=True):
            with store.database.writing() as session:
                run = session.get(Run, run_id)
                run.metric = RMSE
                run.keep_results(results_with(RMSE, score, 10 - score))

    assert [run.id for run in every_page(store, list_runs, "val_rank")] == [4, 3, 1, 2]
    assert [run.id for run in every_page(store, list_runs, "test_rank")] == [1, 3, 4, 2]
    assert [run.id for run in every_page(store, list_runs, "-test_rmse")] == [4, 3, 1, 2]
    listed = every_page(store, list_experiments, "val_rank")
    assert [(each.name, each.best_run_id, each.best_score) for each in listed] == [
        ("better", 4, 1),
        ("worse", 3, 2),
    ]


def test_a_rank_never_mixes_datasets_or_metrics(store):
    scored = [
        ("digits", ACCURACY, 0.9),
        (None, ACCURACY, 0.8),
        ("digits", RMSE, 2.0),
        ("digits", ACCURACY, None),
        ("digits", ACCURACY, 0.7),
        (None, ACCURACY, 0.95),
        ("digits", RMSE, 1.0),
        ("digits", ACCURACY, 0.99),
    ]
    for run_id, (dataset, metric, score) in zip(queue_runs(store, len(scored)), scored, strict=True):
        with store.database.writing() as session:
            run = session.get(Run, run_id)
            run.dataset = dataset
            run.rank_by(metric, score)

    assert [run.id for run in every_page(store, list_runs, "val_rank")] == [6, 2, 8, 1, 5, 7, 3, 4]
    assert [run.id for run in every_page(store, list_runs, "-val_rank")] == [2, 6, 5, 1, 8, 3, 7, 4]


def test_ids_are_never_reused(store):
    (deleted,) = queue_runs(store)
    trash.delete_run(store, deleted)
    assert queue_runs(store) == [deleted + 1]
    assert [item.id for item in every_page(store, list_experiments, "id")] == [2]


def test_a_log_takes_text_that_a_database_would_refuse(store):
    (run_id,) = queue_runs(store)
    with store.database.writing() as session:
        logs.write(session, run_id, "a\0b\ud800c é")
    with store.database.reading() as session:
        assert [line.message for line in logs.read(session, run_id)] == ["a?b?c é"]


def test_a_reader_sees_one_moment(store):
    queue_runs(store)
    with store.database.reading() as session:
        run = session.get_one(Run, 1)
        trash.delete_experiment(store, 1)
        assert run.experiment.runs == [run]
