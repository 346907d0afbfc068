"""`normlab models`: fetch, add, list, show and delete."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from normlab.cli.naming import name_after, require_free
from normlab.cli.remote import AsJson, Before, Owner, Since, Url, Yes, connect
from normlab.cli.terminal import print_json, print_listing, say, transfer_bar, warn

if TYPE_CHECKING:
    from normlab.pretrained.description import Model

app = typer.Typer(name="models", help="Fetch, add, list and delete pretrained models.", no_args_is_help=True)

Channels = tuple[float, float, float] | None


@app.command()
def fetch(
    repository: Annotated[
        str, typer.Argument(help="A timm model on the Hub, such as timm/resnet18.a1_in1k.")
    ],
    name: Annotated[
        str | None, typer.Option(help="What specs will call it. Default: the part after /.")
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Download a model from the Hugging Face Hub, and upload it."""
    from normlab.pretrained.hub import default_name

    client, name = connect(url), name or default_name(repository)
    require_free(client.model, "model", name)
    with transfer_bar("Uploading") as on_progress:
        model = client.fetch_model(repository, name, on_progress=on_progress)
    _show(model, as_json)


@app.command()
def add(
    path: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="A .safetensors file with timm's keys.")
    ],
    architecture: Annotated[str, typer.Option(help="timm's name for it, such as resnet18.")],
    name: Annotated[
        str | None, typer.Option(help="What specs will call it. Default: the file's name.")
    ] = None,
    image_size: Annotated[
        int | None, typer.Option(help="The side of the images that it was trained on. Default: timm's.")
    ] = None,
    mean: Annotated[
        Channels,
        typer.Option(metavar="R G B", help="What it subtracts from pixels of 0 to 1. Default: timm's."),
    ] = None,
    std: Annotated[
        Channels, typer.Option(metavar="R G B", help="What it then divides by. Default: timm's.")
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Upload your own weights for one of timm's architectures."""
    client, name = connect(url), name or name_after(path)
    require_free(client.model, "model", name)
    with transfer_bar("Uploading") as on_progress:
        model = client.add_model(
            path, name, architecture, image_size=image_size, mean=mean, std=std, on_progress=on_progress
        )
    _show(model, as_json)


@app.command("list")
def list_models(
    owner: Owner = None, since: Since = None, before: Before = None, as_json: AsJson = False, url: Url = None
) -> None:
    """List the pretrained models."""
    models = connect(url).models(owner=owner, since=since, before=before)
    if as_json:
        print_json(models)
        return
    rows = [
        (each.name, each.architecture, each.image_size, f"{each.parameter_count:,}", each.batch_norms)
        for each in models
    ]
    print_listing(("name", "architecture", "image size", "parameters", "batch norms"), rows, models)


@app.command()
def show(name: str, as_json: AsJson = False, url: Url = None) -> None:
    """Show a model's architecture, input and hash."""
    _show(connect(url).model(name), as_json)


@app.command()
def delete(name: str, yes: Yes = False, url: Url = None) -> None:
    """Delete a model that no run uses."""
    if not yes:
        typer.confirm(f"Delete the model {name!r}?", abort=True)
    connect(url).delete_model(name)
    say(f"Deleted {name}.")


def _show(model: "Model", as_json: bool) -> None:
    from normlab.cli.reports import counted

    if as_json:
        print_json(model)
        return
    say(
        f"{model.name}: {model.architecture}, with {counted(model.parameter_count, 'parameter')} below its "
        f"head and {counted(model.batch_norms, 'batch norm')}"
    )
    say(f"Input: {model.image_size}×{model.image_size} RGB, mean {model.mean}, std {model.std}")
    say(f"SHA-256: {model.content_hash}")
    if model.batch_norms and not model.has_trained_statistics:
        warn("Its running statistics are the initial ones, as if it had never been trained.")
