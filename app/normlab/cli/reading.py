"""Commands that show what a service holds."""

from typing import Annotated, TypeVar

import typer

from normlab.cli.remote import AsJson, Before, Owner, RunId, Since, Url, connect
from normlab.cli.terminal import (
    print_csv,
    print_json,
    print_listing,
    print_table,
    warn,
)
from normlab.text import printable, show_bytes

app = typer.Typer()

Item = TypeVar("Item")
Limit = Annotated[int, typer.Option(min=1, max=10**9, help="The most to list.")]
Statuses = Annotated[
    list[str] | None,
    typer.Option(help="queued, running, paused, succeeded, failed or cancelled. Repeatable."),
]
Tags = Annotated[list[str] | None, typer.Option(help="Only those with this tag. Repeatable.")]

RUNS_LISTED = 50


@app.command()
def experiments(
    search: Annotated[str | None, typer.Option(help="A part of the name.")] = None,
    status: Statuses = None,
    tag: Tags = None,
    owner: Owner = None,
    since: Since = None,
    before: Before = None,
    limit: Limit = 50,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List experiments, the newest first."""
    from normlab.cli.reports import show_score

    found = _first(
        limit,
        connect(url).experiments(
            search=search,
            status=status or (),
            tag=tag or (),
            limit=limit + 1,
            owner=owner,
            since=since,
            before=before,
        ),
    )
    if as_json:
        print_json(found)
        return
    rows = [
        (
            each.id,
            each.name,
            each.status,
            sum(each.run_counts.values()),
            show_score(each.best_score, each.metric),
            each.health,
            ", ".join(each.tags),
        )
        for each in found
    ]
    print_listing(("experiment", "name", "status", "runs", "best val", "health", "tags"), rows, found)


@app.command()
def runs(
    experiment: Annotated[int | None, typer.Option(min=0, help="Only this experiment's.")] = None,
    status: Statuses = None,
    dataset: Annotated[str | None, typer.Option(help="Only those on this dataset.")] = None,
    tag: Tags = None,
    owner: Owner = None,
    since: Since = None,
    before: Before = None,
    order_by: Annotated[
        str,
        typer.Option(
            help="id, priority, or a score such as val_accuracy or test_rmse; a leading - descends. "
            "val_rank and test_rank put the best first within each dataset and metric."
        ),
    ] = "-id",
    limit: Annotated[
        int | None,
        typer.Option(min=1, max=10**9, help=f"The most to list: {RUNS_LISTED}, or all with --csv."),
    ] = None,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print CSV, with a column for each parameter.")
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List runs with their scores."""
    from normlab.cli.reports import print_runs
    from normlab.schema.listings import Listing

    if as_csv and as_json:
        raise typer.BadParameter("give --csv or --json, not both")
    limit = limit or (10**9 if as_csv else RUNS_LISTED)
    found = connect(url).runs(
        experiment=experiment,
        status=status or (),
        dataset=dataset,
        tag=tag or (),
        order_by=order_by,
        limit=limit + 1,
        owner=owner,
        since=since,
        before=before,
    )
    if as_csv:
        print_csv(Listing(_first(limit, found)).to_csv())
    else:
        (print_json if as_json else print_runs)(_first(limit, found))


@app.command()
def curves(
    run_ids: Annotated[list[int] | None, typer.Argument(metavar="[RUN]...", min=0, help="Runs' ids.")] = None,
    experiment: Annotated[int | None, typer.Option(min=0, help="All runs of this experiment.")] = None,
    name: Annotated[list[str] | None, typer.Option(help="A series, such as val/loss. Repeatable.")] = None,
    max_points: Annotated[int, typer.Option(min=1, help="A longer series is thinned to this many.")] = 1000,
    url: Url = None,
) -> None:
    """Print runs' curves as CSV, with a row for each point."""
    found = connect(url).curves(run_ids or (), *name or (), experiment=experiment, max_points=max_points)
    print_csv(found.to_csv())


@app.command()
def summary(
    experiment_id: Annotated[int, typer.Argument(metavar="EXPERIMENT", min=0, help="An experiment's id.")],
    compare: Annotated[
        list[str] | None, typer.Option(help="Compare the values of this parameter. Repeatable.")
    ] = None,
    best: Annotated[
        list[str] | None, typer.Option(help="Judge each variant at its best value of this one. Repeatable.")
    ] = None,
    separate: Annotated[
        list[str] | None, typer.Option(help="A separate comparison for each value of this one. Repeatable.")
    ] = None,
    trials: Annotated[bool, typer.Option("--trials", help="List what tuning tried instead.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Compare a sweep's points, and say which to use."""
    from normlab.cli.summaries import print_summary, print_trials
    from normlab.comparison import to_csv

    if as_csv and as_json:
        raise typer.BadParameter("give --csv or --json, not both")
    if as_csv and trials:
        raise typer.BadParameter("the CSV has a row for each point; --json has the trials too")
    found = connect(url).summary(
        experiment_id, compare=compare or (), best=best or (), separate=separate or ()
    )
    if as_csv:
        print_csv(to_csv(found))
    else:
        (print_json if as_json else print_trials if trials else print_summary)(found)


@app.command()
def scores(run_id: RunId, as_json: AsJson = False, url: Url = None) -> None:
    """Show a run's scores beside the baseline's, and each class's precision and recall."""
    from normlab.cli.reports import print_scores

    client = connect(url)
    evaluation, run = client.evaluation(run_id), client.run(run_id)
    assert run.results is not None, "only a run with results has an evaluation"
    if as_json:
        print_json(run.results)
    else:
        print_scores(run.results, run.metric, evaluation)


@app.command()
def diagnose(run_id: RunId, as_json: AsJson = False, url: Url = None) -> None:
    """Explain why a run is worse in eval mode, and what to do."""
    from normlab.cli.reports import print_diagnosis

    diagnosis = connect(url).diagnosis(run_id)
    if as_json:
        print_json(diagnosis)
    else:
        print_diagnosis(run_id, diagnosis)


@app.command()
def logs(run_id: RunId, url: Url = None) -> None:
    """Print a run's training log."""
    print(printable(connect(url).logs(run_id)), end="")


@app.command()
def workers(as_json: AsJson = False, url: Url = None) -> None:
    """List the workers that are alive."""
    found = connect(url).workers()
    if as_json:
        print_json(found)
        return
    rows = [
        (
            worker.name,
            worker.cores,
            show_bytes(worker.memory_bytes),
            ", ".join(f"{device.device} ({device.backend} kernels)" for device in worker.devices),
            ", ".join(map(str, worker.run_ids)) or None,
        )
        for worker in found
    ]
    print_table(("worker", "cores", "memory", "devices", "runs"), rows)


def _first(limit: int, found: list[Item]) -> list[Item]:
    if len(found) > limit:
        warn(f"only the first {limit:,} are listed; raise --limit for more.")
    return found[:limit]
