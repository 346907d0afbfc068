"""`normlab demo`: the whole path in one command."""

from importlib import resources

import typer

from normlab.cli.failures import explain
from normlab.cli.services import DataDir, Device, Port, load_settings
from normlab.cli.terminal import complain, say

app = typer.Typer()


@app.command()
def demo(port: Port = 8000, data_dir: DataDir = None, device: Device = "auto") -> None:
    """Start the service, train an example, and keep serving."""
    settings = load_settings(data_dir)
    from normlab.web.serve import serve

    if "log_level" not in settings.model_fields_set:
        settings.log_level = "WARNING"  # The log would run through the progress bar.
    token = settings.token.get_secret_value() if settings.token else None
    serve(settings, port=port, on_ready=lambda url: _train_example(url, token), device=device)


def _train_example(url: str, token: str | None) -> None:
    from normlab.cli.following import report_submission
    from normlab.client import Client
    from normlab.errors import NormlabError

    say("Training a small convnet with batch norm on digits. A first start also compiles the kernels.")
    try:
        with Client(url, token) as client:
            experiment = client.submit(resources.files(__package__).joinpath("demo.yaml").read_bytes())
            report_submission(client, experiment, wait=True)
    except NormlabError as error:
        complain(str(explain(error)))
    say(f"\nDashboard: {url}\nAPI: {url}/docs\nStill serving; Ctrl-C stops it.")
