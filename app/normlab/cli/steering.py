"""Commands that stop, continue or remove runs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from normlab.cli.remote import Url, Yes, connect
from normlab.cli.terminal import complain, say

if TYPE_CHECKING:
    from normlab.client import Client
    from normlab.schema.answers import Run

app = typer.Typer()

RunIds = Annotated[list[int] | None, typer.Argument(metavar="[RUN]...", min=0, help="Runs' ids.")]
ExperimentId = Annotated[int | None, typer.Option(min=0, help="A whole experiment, in place of runs.")]


@app.command()
def cancel(run_ids: RunIds = None, experiment: ExperimentId = None, url: Url = None) -> None:
    """End runs for good. They keep what they logged."""
    require_target(run_ids, experiment)
    client = connect(url)
    if experiment is None:
        for_each(run_ids or [], lambda run_id: _state(client.cancel_run(run_id)))
    else:
        client.cancel_experiment(experiment)
        say(f"Cancelled the unfinished runs of experiment {experiment}.")


@app.command()
def pause(run_ids: RunIds = None, experiment: ExperimentId = None, url: Url = None) -> None:
    """Save runs' state, and free their workers."""
    require_target(run_ids, experiment)
    client = connect(url)
    # The queued ones first, or they would take the places that the running ones leave.
    run_ids = run_ids or _runs_of(client, experiment, "queued", "running")
    for_each(run_ids, lambda run_id: _state(client.pause_run(run_id)))


@app.command()
def resume(run_ids: RunIds = None, experiment: ExperimentId = None, url: Url = None) -> None:
    """Queue paused runs, to go on from where they stopped."""
    require_target(run_ids, experiment)
    client = connect(url)
    for_each(
        run_ids or _runs_of(client, experiment, "paused"), lambda run_id: _state(client.resume_run(run_id))
    )


@app.command()
def delete(
    run_ids: RunIds = None,
    experiment: ExperimentId = None,
    yes: Yes = False,
    url: Url = None,
) -> None:
    """Move runs to the trash, from which they can be restored for seven days."""
    require_target(run_ids, experiment)
    client = connect(url)
    if not yes:
        target = f"run {', '.join(map(str, run_ids))}" if run_ids else f"experiment {experiment}"
        typer.confirm(f"Delete {target}, with all results and checkpoints?", abort=True)

    def delete_run(run_id: int) -> str:
        client.delete_run(run_id)
        return f"Deleted run {run_id}."

    if experiment is None:
        for_each(run_ids or [], delete_run)
    else:
        client.delete_experiment(experiment)
        say(f"Deleted experiment {experiment}.")
    complain("To undo that, or to free the space now, see `normlab trash`.")


def require_target(run_ids: list[int] | None, experiment: int | None) -> None:
    if bool(run_ids) == (experiment is not None):
        raise typer.BadParameter("give either the ids of runs or --experiment")


def _runs_of(client: "Client", experiment_id: int | None, *statuses: str) -> list[int]:
    from normlab.errors import Conflict

    assert experiment_id is not None
    runs = client.experiment(experiment_id).runs
    if run_ids := [run.id for status in statuses for run in runs if run.status == status]:
        return run_ids
    raise Conflict(f"No run of experiment {experiment_id} is {' or '.join(statuses)}.")


def for_each(run_ids: list[int], act: Callable[[int], str]) -> None:
    """A run that refuses does not hold up the others."""
    from normlab.errors import Conflict, Forbidden, NotFound

    refused = False
    for run_id in run_ids:
        try:
            say(act(run_id))
        except (Conflict, Forbidden, NotFound) as error:
            complain(f"Error: {error}")
            refused = True
    if refused:
        raise typer.Exit(1)


def _state(run: "Run") -> str:
    state = {"pause": "pausing", "cancel": "being cancelled", None: run.status}[run.stop_request]
    return f"Run {run.id} is {state}."
