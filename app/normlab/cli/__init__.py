"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import sys

import typer

from normlab.cli import services
from normlab.cli.failures import explain

app = typer.Typer(
    name="normlab",
    help="Find the normalization that suits your data, and why a model fails in eval mode.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(services.app)


def main() -> None:
    try:
        app()
    except Exception as error:
        print(explain(error), file=sys.stderr)
        sys.exit(1)
