"""`normlab compare`: which normalization suits a dataset."""

from typing import Annotated

import typer

from normlab.cli.remote import AsJson, Assignments, Url, connect, read_patch
from normlab.cli.terminal import print_json, say

app = typer.Typer()


@app.command()
def compare(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="digits, or an uploaded dataset.")],
    batch_size: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Compare at this batch size, instead of 32, or 16 for text. Repeatable."),
    ] = None,
    pretrained: Annotated[
        str | None, typer.Option(help="Fine-tune this stored model, and compare what its batch norms become.")
    ] = None,
    changes: Assignments = None,
    wait: Annotated[bool, typer.Option(help="Whether to wait for the recommendation.")] = True,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Tune every norm that suits a dataset, and recommend one."""
    from normlab.cli.following import announce, follow, print_spec
    from normlab.cli.summaries import print_downloads, print_summary

    client = connect(url)
    experiment = client.compare(
        dataset, batch_sizes=batch_size or (), pretrained=pretrained, patch=read_patch(changes)
    )
    announce(client, experiment, quiet=as_json)
    if not as_json:
        print_spec(experiment.model_copy(update={"spec": experiment.spec | {"notes": ""}}))
        if experiment.notes:
            say(f"{experiment.notes}\n")
    if not wait:
        if as_json:
            print_json(experiment)
        return
    follow(client, experiment.id, quiet=True)
    summary = client.summary(experiment.id)
    if as_json:
        print_json(summary)
    else:
        print_summary(summary)
        print_downloads(client, summary)
    if any(each.recommended is None for each in summary.comparisons):
        raise typer.Exit(1)
