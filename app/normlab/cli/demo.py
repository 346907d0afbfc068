"""`normlab demo`: the whole path in one command."""

from importlib import resources
from typing import TYPE_CHECKING

import typer

from normlab.cli.failures import explain
from normlab.cli.services import DataDir, Device, Port, load_settings, way_in
from normlab.cli.terminal import complain, say

if TYPE_CHECKING:
    from normlab.settings import Settings

app = typer.Typer()


@app.command()
def demo(port: Port = 8000, data_dir: DataDir = None, device: Device = "auto") -> None:
    """Start the service, train an example, and keep serving."""
    settings = load_settings(data_dir)
    from normlab.web.serve import serve

    if "log_level" not in settings.model_fields_set:
        settings.log_level = "WARNING"  # The log would run through the progress bar.
    serve(settings, port=port, on_ready=lambda url: _train_example(url, settings), device=device)


def _train_example(url: str, settings: "Settings") -> None:
    from normlab.cli.following import report_submission
    from normlab.client import Client
    from normlab.errors import NormlabError
    from normlab.service.data_folder import token_of

    say("Training a small convnet with batch norm on digits. A first start also compiles the kernels.")
    try:
        with Client(url, token_of(settings)) as client:
            experiment = client.submit(resources.files(__package__).joinpath("demo.yaml").read_bytes())
            report_submission(client, experiment, wait=True)
    except NormlabError as error:
        complain(str(explain(error)))
    say(f"\n{way_in(url, settings)}\nAPI: {url}/docs\nStill serving; Ctrl-C stops it.")
