"""Commands that send a spec."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from normlab.cli.remote import AsJson, Assignments, RunId, Url, Wait, connect, read_patch
from normlab.cli.terminal import print_json

app = typer.Typer()

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML or JSON file; - is standard input.")]


@app.command()
def submit(
    spec: SpecFile, wait: Wait = False, changes: Assignments = None, as_json: AsJson = False, url: Url = None
) -> None:
    """Queue a spec's runs."""
    from normlab.cli.following import report_submission

    client = connect(url)
    if not report_submission(client, client.submit(_read(spec, changes)), wait=wait, as_json=as_json):
        raise typer.Exit(1)


@app.command()
def validate(spec: SpecFile, changes: Assignments = None, as_json: AsJson = False, url: Url = None) -> None:
    """Check a spec and show its layers, without queueing it."""
    from normlab.cli.reports import print_validation

    validation = connect(url).validate(_read(spec, changes))
    (print_json if as_json else print_validation)(validation)


@app.command()
def rerun(
    run_id: RunId,
    fix: Annotated[bool, typer.Option("--fix", help="Apply the first fix of its diagnosis.")] = False,
    changes: Assignments = None,
    wait: Wait = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Queue a run's spec again, with changes."""
    from normlab.cli.following import report_submission
    from normlab.errors import Conflict

    client, patch = connect(url), read_patch(changes)
    if fix:
        fixes = [finding.fix for finding in client.diagnosis(run_id).findings if finding.fix]
        if not fixes:
            raise Conflict(f"The diagnosis of run {run_id} offers no fix. Change its spec with --set.")
        patch = fixes[0] | patch
    if not report_submission(client, client.rerun(run_id, patch), wait=wait, as_json=as_json):
        raise typer.Exit(1)


@app.command("continue")
def continue_run(
    run_id: RunId,
    epochs: Annotated[int | None, typer.Option(help="How many more. Default: as long again.")] = None,
    steps: Annotated[int | None, typer.Option(help="How many more, in place of --epochs.")] = None,
    ref: Annotated[str, typer.Option(help="The checkpoint: last, best, recalibrated or adapted.")] = "last",
    changes: Assignments = None,
    wait: Wait = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Train on from a finished run's weights, as a new run."""
    from normlab.cli.following import report_submission

    client = connect(url)
    experiment = client.continue_run(run_id, epochs=epochs, steps=steps, ref=ref, patch=read_patch(changes))
    if not report_submission(client, experiment, wait=wait, as_json=as_json):
        raise typer.Exit(1)


def _read(spec: Path, changes: list[str] | None) -> bytes:
    """The file as it is, so that the service's faults name its lines, unless there are changes to make."""
    from normlab.limits import Limits
    from normlab.spec import read_document
    from normlab.spec.patch import patch_experiment

    content = sys.stdin.buffer.read() if str(spec) == "-" else spec.read_bytes()
    if not changes:
        return content
    return json.dumps(patch_experiment(read_document(content, Limits()), read_patch(changes))).encode()
