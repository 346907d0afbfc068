"""The step that advances an experiment, on both databases, with the test playing the worker."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from normlab.comparison.tuning.trials import TrialResult
from normlab.errors import NotFound
from normlab.records import RunError
from normlab.service import experiments, trash, tuning
from normlab.service.describe import describe_experiment
from normlab.service.queue import transitions, trials
from normlab.service.store.experiments import find_experiment, list_experiments
from normlab.service.store.paging import PageRequest
from normlab.service.store.runs import list_runs
from normlab.service.summaries import summary_of
from normlab_workers.supervisor.run_journal import RunJournal
from tests.support.specs import tiny_spec
from tests.support.stores import change, claim, read

LR = "training.optimizer.lr"
RATES = {LR: {"low": 1e-4, "high": 10, "log": True}}


def submit(store, tune=RATES, **fields):
    return experiments.submit(store, tiny_spec(100, tune=tune, **{"seeds": [5, 6], "trials": 5, **fields}))


def look(store, experiment_id):
    with store.database.reading() as session:
        experiment = find_experiment(session, experiment_id)
        return describe_experiment(session, experiment), summary_of(session, experiment)


def status_of(store, experiment_id):
    """As the experiment says, and as the list and its filter do."""
    status = look(store, experiment_id)[0].status
    with store.database.reading() as session:
        listed, _ = list_experiments(session, PageRequest("id", 10), statuses=[status])
    assert [(each.id, each.status) for each in listed] == [(experiment_id, status)]
    return status


def trial_statuses(store, experiment_id):
    return [trial.status for item in look(store, experiment_id)[1].items for trial in item.trials]


def steer(store, run_id, transition):
    change(store, run_id, lambda session, run: (transition(session, run), trials.follow(session, run)))


def peaked_at(peak):
    return lambda values: TrialResult(outcome="completed", score=1 - abs(math.log10(values[LR] / peak)) / 10)


def play_trials(store, result_of):
    """Until the next job is no trial. Returns that job."""
    while True:
        tuning.advance(store)
        tuning.advance(store)
        if (lease := claim(store)) is None or lease.job.trial is None:
            return lease and lease.job
        RunJournal(store, lease, threading.Event()).end_trial(result_of(lease.job.tuned))


def test_the_seeds_wait_for_the_trials_and_then_take_the_best_values(store):
    experiment_id = submit(store)
    assert claim(store) is None

    released = play_trials(store, peaked_at(0.03))

    experiment, summary = look(store, experiment_id)
    (item,) = summary.items
    assert (experiment.trials, experiment.trials_ended, len(item.trials), item.runs) == (5, 5, 5, 2)
    assert item.tuned == released.tuned == max(item.trials, key=lambda trial: trial.score).values
    assert [(run.spec["seeds"], run.spec["training"]["optimizer"]["lr"]) for run in experiment.runs] == [
        ([5], item.tuned[LR]),
        ([6], item.tuned[LR]),
    ]
    assert (experiment.warnings, experiment.progress) == ([], pytest.approx(5 / 7))
    with store.database.reading() as session:
        assert [run.id for run in list_runs(session, PageRequest("id", 100))[0]] == item.run_ids


def test_steps_taken_at_once_add_one_round(store):
    experiment_id = submit(store, sweep={"training.batch_size": [4, 8]})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(tuning.advance, [store] * 4))

    assert trial_statuses(store, experiment_id) == ["queued"] * 6


def test_between_rounds_it_is_still_running_and_a_failed_trial_does_not_fail_it(store, monkeypatch):
    experiment_id = submit(store)
    tuning.advance(store)
    leases = [claim(store) for _ in range(3)]
    assert status_of(store, experiment_id) == "running"

    for lease in leases:
        change(store, lease.job.id, transitions.fail, RunError(code="out_of_memory", message="No room."))
    assert status_of(store, experiment_id) == "running"
    monkeypatch.setattr("normlab.service.store.experiments.BETWEEN_JOBS", timedelta(seconds=-1))
    assert status_of(store, experiment_id) == "queued"

    released = play_trials(store, peaked_at(0.03))
    for run_id in (released.id, claim(store).job.id):
        change(store, run_id, transitions.succeed)
    assert status_of(store, experiment_id) == "succeeded"


def test_trials_pause_resume_and_end_with_the_last_run_that_waits_for_them(store):
    experiment_id = submit(store)
    first, second = (run.id for run in look(store, experiment_id)[0].runs)
    tuning.advance(store)
    running = claim(store).job.id

    steer(store, first, transitions.pause)
    assert trial_statuses(store, experiment_id) == ["running", "queued", "queued"]
    steer(store, second, transitions.pause)
    assert read(store, running).stop_request == "pause"
    change(store, running, transitions.interrupt, "pause", "It was paused.")
    assert (status_of(store, experiment_id), claim(store)) == ("paused", None)

    steer(store, second, transitions.resume)
    assert trial_statuses(store, experiment_id) == ["queued"] * 3

    steer(store, second, transitions.cancel)
    trash.delete_run(store, first)
    tuning.advance(store)
    assert trial_statuses(store, experiment_id) == ["cancelled"] * 3
    assert status_of(store, experiment_id) == "cancelled"

    trash.delete_run(store, second)
    with pytest.raises(NotFound):
        look(store, experiment_id)


def test_a_cancelled_experiment_gets_no_more_trials(store):
    experiment_id = submit(store)
    tuning.advance(store)

    experiments.cancel(store, experiment_id)
    tuning.advance(store)

    assert trial_statuses(store, experiment_id) == ["cancelled"] * 3
    experiment, summary = look(store, experiment_id)
    assert (experiment.progress, experiment.trials_ended, experiment.trials) == (1, 0, 5)
    assert summary.verdict == "It was cancelled before anything had finished."


@pytest.mark.parametrize("peak", [3e-6, 300])
def test_a_range_that_may_widen_follows_the_best_value_past_its_end(store, peak):
    experiment_id = submit(store, {LR: RATES[LR] | {"widen": True}}, trials=8)

    released = play_trials(store, peaked_at(peak))

    experiment, _ = look(store, experiment_id)
    assert peak / 3 < released.tuned[LR] < peak * 3
    assert (experiment.warnings, experiment.trials_ended) == ([], experiment.trials)


@pytest.mark.parametrize(
    ("result_of", "words"),
    [
        (peaked_at(1e3), "at the high edge"),
        (lambda _: TrialResult(outcome="diverged"), "no trial reached a score"),
    ],
)
def test_a_search_that_found_no_peak_warns_and_still_trains(store, result_of, words):
    experiment_id = submit(store)

    assert play_trials(store, result_of).tuned

    experiment, summary = look(store, experiment_id)
    assert summary.warnings == experiment.warnings
    assert [words in warning.message for warning in experiment.warnings] == [True]


def test_a_value_within_the_range_that_cannot_be_trained_costs_only_its_trial(store):
    tune = {"network.norm.groups": {"low": 1, "high": 4}}
    experiment_id = submit(store, tune, sweep={"network.norm": ["group_norm"]})

    released = play_trials(
        store, lambda values: TrialResult(outcome="completed", score=1 / sum(values.values()))
    )

    assert sorted(trial_statuses(store, experiment_id)) == ["failed", "succeeded", "succeeded", "succeeded"]
    assert released.spec["network"]["norm"]["groups"] == 1
