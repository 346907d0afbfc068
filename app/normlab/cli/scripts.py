"""Commands that run a user's own script on the workers, and fetch what it has left."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from normlab.cli.remote import AsJson, RunId, Url, connect
from normlab.cli.terminal import complain, print_json, print_table, say, transfer_bar, warn
from normlab.text import printable, show_bytes

if TYPE_CHECKING:
    from normlab.client import Client
    from normlab.client.snapshot import Snapshot
    from normlab.schema.answers import Experiment

app = typer.Typer()

Many = list[str] | None


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- COMMAND...", help="With placeholders such as {lr}, {seed} and {output}."),
    ],
    sweep: Annotated[Many, typer.Option(metavar="NAME=A,B", help="Run with each value. Repeatable.")] = None,
    seeds: Annotated[int, typer.Option(min=1, max=100_000, help="How many, for each combination.")] = 1,
    tune: Annotated[
        Many,
        typer.Option(
            metavar="NAME=LOW:HIGH", help="Find the best value. Add :log or :int, or list values. Repeatable."
        ),
    ] = None,
    trials: Annotated[int | None, typer.Option(help="How many values to try. Default: 8.")] = None,
    fixed: Annotated[
        Many, typer.Option("--set", metavar="NAME=VALUE", help="A parameter with one value. Repeatable.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="A stored dataset, whose folder is {dataset}.")] = None,
    requirements: Annotated[
        Path | None, typer.Option("--requirements", "-r", help="Install this file into a new environment.")
    ] = None,
    nodes: Annotated[
        int | None, typer.Option(min=1, help="Start it with torchrun on so many workers, once for each GPU.")
    ] = None,
    gpus: Annotated[int, typer.Option(min=0, help="The cards that a run gets on each worker.")] = 0,
    threads: Annotated[
        int | None, typer.Option(help="Cores for each run. Default: 1, or all for a single run.")
    ] = None,
    memory: Annotated[str | None, typer.Option(help="What each run needs. Default: 1GB.")] = None,
    name: Annotated[str | None, typer.Option(help="Of the experiment. Default: the command.")] = None,
    tag: Annotated[Many, typer.Option(help="Tag the experiment. Repeatable.")] = None,
    priority: Annotated[int, typer.Option(help="Higher ones start first.")] = 0,
    wait: Annotated[
        bool,
        typer.Option("--wait", help="Show one run's output, or the verdict. Exits 1 unless all succeed."),
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Run your own script on the workers, from a snapshot of this folder."""
    from normlab.cli.following import report_submission
    from normlab.client.snapshot import take_snapshot

    snapshot = take_snapshot(Path())
    script = {
        "command": [_within(snapshot.folder, word) for word in command],
        "parameters": {name: _value(text) for name, text in _assigned("--set", fixed).items()},
        "dataset": dataset,
        "requirements": _within(snapshot.folder, str(requirements)) if requirements else None,
    }
    spec = {
        "name": name,
        "tags": tag,
        "script": script,
        "resources": {"nodes": nodes, "gpus": gpus, "threads": threads, "memory": memory},
        "priority": priority,
        "seeds": list(range(seeds)),
        "sweep": {name: _values(text) for name, text in _assigned("--sweep", sweep).items()},
        "tune": {name: _dimension(text) for name, text in _assigned("--tune", tune).items()},
        "trials": trials,
    }
    _check_files(snapshot, command, requirements)
    client = connect(url)
    script["code"] = client.upload_code(snapshot)
    experiment = client.submit(spec)
    if wait and not as_json and len(experiment.runs) == 1 and not experiment.trials:
        has_succeeded = _show_output(client, experiment)
    else:
        has_succeeded = report_submission(client, experiment, wait=wait, as_json=as_json)
    if not has_succeeded:
        raise typer.Exit(1)


@app.command()
def outputs(
    run_id: RunId,
    files: Annotated[Many, typer.Argument(help="Those to save. The default is all.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save them in this folder.")] = None,
    code: Annotated[bool, typer.Option("--code", help="Save its code instead, as a zip.")] = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List or save the files that a script has written."""
    client = connect(url)
    if code:
        say(str(client.download_code(run_id, (output or Path()) / f"run-{run_id}-code.zip")))
    elif files or output:
        with transfer_bar(f"run {run_id}") as on_progress:
            folder = output or f"run-{run_id}-outputs"
            saved = client.download_outputs(run_id, folder, files=files or (), on_progress=on_progress)
        say("\n".join(map(str, saved)) or f"Run {run_id} has no outputs.")
    elif as_json:
        print_json(client.outputs(run_id))
    else:
        print_table(("file", "size"), [(file.name, show_bytes(file.size)) for file in client.outputs(run_id)])


def _assigned(option: str, assignments: Many) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, equals, text in (each.partition("=") for each in assignments or ()):
        if not (equals and text) or name in found:
            raise typer.BadParameter(f"give {name} once, with its values after a =", param_hint=option)
        found[name] = text
    return found


def _value(text: str) -> Any:
    """Numbers, true and false are read as JSON reads them. Any other word reaches the script as it is."""
    from normlab.limits import Limits
    from normlab.spec import read_document

    if text.startswith(("{", "[")):
        return read_document(f"value: {text}".encode(errors="replace"), Limits())["value"]
    with suppress(ValueError):
        return json.loads(text, parse_constant=str)
    return text


def _values(text: str) -> list[Any]:
    if "{" in text or "[" in text:
        return list(_value(f"[{text}]"))
    return [_value(word.strip()) for word in text.split(",") if word.strip()]


def _dimension(text: str) -> object:
    if ":" not in text or "," in text:
        return _values(text)
    low, high, *scales = text.lower().split(":")
    if set(scales) - {"log", "int"}:
        raise typer.BadParameter(f"{text} is no range, such as 1e-4:1e-1:log or 1:8:int", param_hint="--tune")
    return {"low": low, "high": high, "log": "log" in scales, "whole": "int" in scales}


def _within(folder: Path, word: str) -> str:
    """A whole path into this folder means the worker's copy."""
    return re.sub(rf"(^|(?<==)){re.escape(str(folder))}/", "./", word)


def _check_files(snapshot: "Snapshot", command: list[str], requirements: Path | None) -> None:
    """A file that stays behind should be heard of now, and not from a worker an hour later."""
    from normlab.errors import Invalid

    def is_sent(path: Path) -> bool:
        whole = Path(os.path.normpath(snapshot.folder / path))
        return any((snapshot.folder / name).is_relative_to(whole) for name in snapshot.files) and (
            whole.is_relative_to(snapshot.folder)
        )

    if requirements and not is_sent(requirements):
        raise Invalid.at("--requirements", f"{requirements} is not in this folder, or git ignores it")
    for name, reason in snapshot.left_out.items():
        warn(f"{name} is left out: {reason}.")
    for word in command:
        path = Path(word.rpartition("=")[2])
        is_elsewhere = path.is_absolute() and not path.is_relative_to(snapshot.folder)
        if path.parts and not is_elsewhere and os.path.exists(path) and not is_sent(path):  # noqa: PTH110 (any word)
            message = (
                f"{path} is not sent to the worker: it is ignored, empty, secret or outside this folder."
            )
            if path.suffix in (".py", ".sh"):
                raise Invalid.at("", message)
            warn(message)


def _show_output(client: "Client", experiment: "Experiment") -> bool:
    from normlab.cli.following import announce
    from normlab.errors import Unavailable

    announce(client, experiment, quiet=False)
    log, reasons = client.follow_log(experiment.runs[0].id), set[str]()

    def show(now: "Experiment") -> None:
        with suppress(Unavailable):  # The next look tells.
            print(printable(log()), end="", flush=True)
        if (reason := now.runs[0].waiting_for) and reason not in reasons:
            reasons.add(reason)
            complain(reason)

    try:
        return client.wait(experiment.id, on_update=show).status == "succeeded"
    except KeyboardInterrupt:
        complain(f"\nIt keeps running. To stop it: normlab cancel {experiment.runs[0].id}")
        raise
