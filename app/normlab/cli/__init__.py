"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import io
import sys
from typing import Annotated

import typer

from normlab.cli import (
    comparing,
    datasets,
    demo,
    models,
    predicting,
    publishing,
    reading,
    scripts,
    services,
    steering,
    submitting,
    syncing,
    tagging,
    team,
    training,
    trash,
)
from normlab.cli.failures import explain
from normlab.cli.help import Commands
from normlab.cli.terminal import complain
from normlab.version import __version__

app = typer.Typer(
    name="normlab",
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for module in (
    demo,
    services,
    training,
    comparing,
    submitting,
    scripts,
    syncing,
    reading,
    predicting,
    publishing,
    tagging,
    steering,
    datasets,
    models,
    team,
    trash,
):
    app.add_typer(module.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"normlab {__version__}")
        raise typer.Exit


@app.callback()
def _normlab(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find the normalization that suits your data, and why a model fails in eval mode."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a terminal that is not UTF-8.
    try:
        app(arguments, prog_name="normlab")
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        complain(message)
        sys.exit(1)
