"""The command that names, tags and annotates."""

from typing import Annotated, Any

import typer

from normlab.cli.remote import Url, connect
from normlab.cli.steering import ExperimentId, RunIds, for_each, require_target
from normlab.cli.terminal import say

app = typer.Typer()


@app.command()
def edit(
    run_ids: RunIds = None,
    experiment: ExperimentId = None,
    name: Annotated[str | None, typer.Option(help="A new name. Empty text takes a run's away.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="A tag to add. Repeatable.")] = None,
    untag: Annotated[list[str] | None, typer.Option(help="A tag to remove. Repeatable.")] = None,
    notes: Annotated[str | None, typer.Option(help="Notes, in place of those that it has.")] = None,
    priority: Annotated[int | None, typer.Option(help="Of those that wait. Higher starts first.")] = None,
    url: Url = None,
) -> None:
    """Rename, tag, annotate or prioritize runs or an experiment. With no change, show what they have."""
    require_target(run_ids, experiment)
    client = connect(url)
    changes: dict[str, Any] = {
        "name": name,
        "notes": notes,
        "priority": priority,
        "add_tags": tag or (),
        "remove_tags": untag or (),
    }

    def edit_run(run_id: int) -> str:
        run = client.update_run(run_id, **changes)
        place = f" (number {run.queue_place} in the queue)" if run.queue_place else ""
        return _describe(f"Run {run.id}{place}", run.name, run.tags, run.notes)

    if experiment is None:
        for_each(run_ids or [], edit_run)
    else:
        edited = client.update_experiment(experiment, **changes)
        say(_describe(f"Experiment {edited.id}", edited.name, edited.tags, edited.notes))


def _describe(subject: str, name: str | None, tags: list[str], notes: str) -> str:
    heading = f"{subject}: {name or 'no name'}; {'tags ' + ', '.join(tags) if tags else 'no tags'}"
    return "\n  ".join([heading, *notes.splitlines()])
