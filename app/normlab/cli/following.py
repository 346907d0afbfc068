"""Tells what was queued, and follows it to its end."""

from rich.progress import TaskProgressColumn, TimeElapsedColumn

from normlab.cli.reports import counted, describe_ending
from normlab.cli.summaries import print_summary
from normlab.cli.terminal import complain, print_json, progress_bar, say, warn
from normlab.client import Client
from normlab.schema.answers import WAITING_FOR_TRIALS, Experiment
from normlab.spec import Spec
from normlab.spec.writing import to_yaml, without_defaults
from normlab.text import printable


def report_submission(client: Client, experiment: Experiment, *, wait: bool, as_json: bool = False) -> bool:
    """False if it waited, and not every run succeeded."""
    announce(client, experiment, quiet=as_json)
    if wait:
        experiment = follow(client, experiment.id, quiet=as_json)
    if as_json:
        print_json(experiment)
    elif wait and (len(experiment.runs) > 1 or experiment.spec.get("tune")):
        say()
        print_summary(client.summary(experiment.id))
    return not wait or experiment.status == "succeeded"


def announce(client: Client, experiment: Experiment, *, quiet: bool) -> None:
    for warning in experiment.warnings:
        warn(str(warning))
    if not quiet:
        ids = "–".join(map(str, sorted({experiment.runs[0].id, experiment.runs[-1].id})))
        count = counted(len(experiment.runs), "run")
        trials = f", after {counted(experiment.trials, 'trial')}" if experiment.trials else ""
        say(f"Queued experiment {experiment.id}, {experiment.name}: {count} ({ids}){trials}.")
        say(f"{client.url}/experiments/{experiment.id}")


def print_spec(experiment: Experiment) -> None:
    say(f"\n{to_yaml(without_defaults(Spec.model_validate(experiment.spec)))}")


def follow(client: Client, experiment_id: int, *, quiet: bool) -> Experiment:
    bar = progress_bar(TaskProgressColumn(), TimeElapsedColumn())
    task = bar.add_task("", total=1)
    ended: set[int] = set()
    reasons = {WAITING_FOR_TRIALS}  # The progress bar shows that.

    def show(experiment: Experiment) -> None:
        for run in experiment.runs:
            if run.finished_at and run.id not in ended and not quiet:
                ended.add(run.id)
                bar.stop()  # Or the line would be wrapped, and land on standard error.
                say(describe_ending(run))
            if run.waiting_for and run.waiting_for not in reasons:
                reasons.add(run.waiting_for)
                bar.stop()
                complain(run.waiting_for)
        bar.update(task, description=printable(_describe_progress(experiment)), completed=experiment.progress)
        bar.start()

    try:
        return client.wait(experiment_id, on_update=show)
    except KeyboardInterrupt:
        complain(f"\nIt keeps training. To stop it: normlab cancel --experiment {experiment_id}")
        raise
    finally:
        bar.stop()


def _describe_progress(experiment: Experiment) -> str:
    if experiment.trials and any(run.tuned is None and not run.finished_at for run in experiment.runs):
        return f"{experiment.status}, {experiment.trials_ended:,} of {experiment.trials:,} trials done"
    if len(experiment.runs) == 1:
        run = experiment.runs[0]
        return f"{run.status}, step {run.step:,}" + (f" of {run.total_steps:,}" if run.total_steps else "")
    return ", ".join(f"{count} {status}" for status, count in sorted(experiment.run_counts.items()))
