"""`normlab train`: from a file to a model, with no spec."""

import hashlib
import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from normlab.cli import datasets
from normlab.cli.naming import name_after, require_free
from normlab.cli.remote import AsJson, Assignments, Url, connect, read_patch
from normlab.cli.terminal import print_json, say, warn

if TYPE_CHECKING:
    from normlab.client import Client
    from normlab.datasets.description import Dataset

app = typer.Typer()


@app.command()
def train(
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="A file or folder to upload, or a dataset's name.")
    ],
    changes: Assignments = None,
    wait: Annotated[bool, typer.Option(help="Whether to wait for the scores.")] = True,
    as_json: AsJson = False,
    url: Url = None,
    **options: Any,
) -> None:
    """Train the default model for your data, and show how good it is."""
    from normlab.cli.following import announce, follow, print_spec
    from normlab.cli.reports import print_scores
    from normlab.cli.summaries import print_summary

    client, patch = connect(url), read_patch(changes)
    options = {option: value for option, value in options.items() if value not in (None, [])}
    if Path(data).exists():
        dataset = _uploaded(client, Path(data), options.pop("name", None), options)
    else:
        dataset = _stored(client, data, options)
    if as_json:
        for warning in dataset.warnings:
            warn(warning)
    else:
        datasets.show_dataset(dataset, as_json=False)
        say()
    experiment = client.train(dataset.name, patch=patch)
    announce(client, experiment, quiet=as_json)
    if not as_json:
        print_spec(experiment)
    if wait:
        experiment = follow(client, experiment.id, quiet=as_json)
    run = experiment.runs[0]
    if as_json:
        print_json(experiment)
    elif wait and len(experiment.runs) > 1:
        say()
        print_summary(client.summary(experiment.id))
    elif run.results:
        say()
        print_scores(run.results, run.metric, client.evaluation(run.id))
        say(f"\nTo predict: normlab predict {run.id} NEW_DATA")
    if wait and experiment.status != "succeeded":
        raise typer.Exit(1)


# In place of `options`, it takes the options of `datasets add`.
_own = list(inspect.signature(train).parameters.values())[:-1]
_of_uploads = [
    each
    for each in inspect.signature(datasets.add).parameters.values()
    if each.name not in ("path", "like", "as_json", "url")
]
train.__signature__ = inspect.Signature([*_own, *_of_uploads])  # type: ignore[attr-defined]


def _uploaded(client: "Client", path: Path, name: str | None, options: dict[str, Any]) -> "Dataset":
    """Unless the service has the same file already, read with the same options."""
    from normlab.datasets.options import DatasetOptions, checked_options

    read_as = checked_options(options, DatasetOptions).model_dump(mode="json", exclude_defaults=True)
    stored = {each.name: each for each in client.datasets()}
    with datasets.packed(path) as file, file.open("rb") as content:
        wanted = hashlib.file_digest(content, "sha256").hexdigest(), read_as
        for each in stored.values():
            if (
                (each.upload_sha256, each.options) == wanted
                and name in (None, each.name)
                and not each.damaged
            ):
                return each
        if name:
            require_free(client.dataset, "dataset", name)
        elif (name := name_after(path)) in stored:
            name = datasets.next_name(client, name)
        return datasets.upload(client, file, name, **options)


def _stored(client: "Client", name: str, options: dict[str, Any]) -> "Dataset":
    from normlab.errors import NotFound

    try:
        dataset = client.dataset(name)
    except NotFound:
        raise NotFound(
            f"{name} is neither a file nor a dataset. `normlab datasets list` shows those."
        ) from None
    for option, value in options.items():
        if value not in (dataset.options.get(option), dataset.label if option == "label" else None):
            raise typer.BadParameter(
                f"the dataset {dataset.name} is stored already, and never changes. Give its file instead, or "
                f"make a revised copy with `normlab datasets add --like {dataset.name}`",
                param_hint=f"--{option.replace('_', '-')}",
            )
    return dataset
