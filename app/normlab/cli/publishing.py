"""Commands that name a checkpoint, and that download one."""

from pathlib import Path
from typing import Annotated

import typer

from normlab.cli.remote import AsJson, RunId, RunOrName, Url, Yes, connect
from normlab.cli.terminal import print_json, print_listing, say, transfer_bar

app = typer.Typer()

Ref = Annotated[str, typer.Option(help="recommended, best, last, recalibrated, adapted or a step.")]
Version = Annotated[str, typer.Argument(help="A published name, or one version of it, such as churn@2.")]


@app.command()
def download(
    run_id: RunOrName,
    files: Annotated[list[str] | None, typer.Argument(help="Such as model.pt2. The default is all.")] = None,
    ref: Ref = "recommended",
    onnx: Annotated[
        bool, typer.Option("--onnx", help="With model.onnx, which is exported if need be.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The folder to save in. The default is run-RUN-REF, or NAME@VERSION."
        ),
    ] = None,
    url: Url = None,
) -> None:
    """Save a checkpoint's files, each checked against its SHA-256."""
    client = connect(url)
    if run_id.isdecimal():
        if ref == "recommended":
            ref = next((each.ref for each in client.checkpoints(int(run_id)) if each.recommended), ref)
        name = f"run-{run_id}-{ref}"
    else:
        name = run_id = client.publication(run_id).label
    with transfer_bar(name) as on_progress:
        saved = client.download(
            run_id, output or name, ref=ref, files=files or (), onnx=onnx, on_progress=on_progress
        )
    for path in saved:
        say(str(path))


@app.command()
def publish(
    run_id: RunId,
    name: Annotated[str, typer.Argument(help="What predict and download will call it.")],
    ref: Ref = "recommended",
    url: Url = None,
) -> None:
    """Give a run's checkpoint a name, as that name's next version."""
    made = connect(url).publish(run_id, name, ref=ref)
    say(f"{made.name} now means {made.label}: the {made.ref} checkpoint of run {made.run_id}.")


@app.command()
def published(
    name: Annotated[str | None, typer.Argument(help="Only this name's versions.")] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List the published models, with their versions."""
    found = connect(url).publications(name)
    if as_json:
        print_json(found)
        return
    rows = ((each.label, "current" * each.is_current, each.run_id, each.ref) for each in found)
    print_listing(("model", "", "run", "checkpoint"), rows, found)


@app.command()
def rollback(name: Version, url: Url = None) -> None:
    """Make a name mean the version before, or the one that you give."""
    now = connect(url).roll_back(name)
    say(f"{now.name} now means {now.label}: the {now.ref} checkpoint of run {now.run_id}.")


@app.command()
def unpublish(name: Version, yes: Yes = False, url: Url = None) -> None:
    """Withdraw one version, or all of a name's. Their runs stay."""
    if not yes:
        typer.confirm(f"Withdraw {name}? Whatever uses it stops working.", abort=True)
    connect(url).unpublish(name)
    say(f"Withdrew {name}.")
