"""Commands that run a part of the service on this machine."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from normlab.settings import Settings

app = typer.Typer()

DataDir = Annotated[
    Path | None,
    typer.Option(help="The data folder. The default is NORMLAB_DATA_DIR, or else ./normlab-data."),
]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes any free one.")]
Device = Annotated[
    Literal["auto", "cpu", "cuda"],
    typer.Option(help="What to train on. auto takes every GPU that works; cuda stops if none does."),
]


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="Any address but loopback needs NORMLAB_TOKEN.")] = "127.0.0.1",
    port: Port = 8000,
    data_dir: DataDir = None,
    workers: Annotated[
        int, typer.Option(min=0, max=64, help="Local workers. One uses all GPUs and cores; 0 starts none.")
    ] = 1,
    device: Device = "auto",
) -> None:
    """Run the API, the dashboard and local workers."""
    settings = load_settings(data_dir)
    from normlab.web.serve import serve

    serve(settings, host, port, workers, lambda url: print(way_in(url, settings), flush=True), device)


@app.command()
def worker(device: Device = "auto", data_dir: DataDir = None) -> None:
    """Train queued runs on this machine."""
    settings = load_settings(data_dir)
    from normlab_workers.supervisor import run_worker

    run_worker(settings, device)


@app.command()
def migrate(data_dir: DataDir = None) -> None:
    """Create the database, or bring it up to date."""
    settings = load_settings(data_dir)
    from normlab.web.serve import migrate

    migrate(settings)
    print("The database is up to date.")


@app.command()
def doctor() -> None:
    """Check the kernels on this machine's CPU and GPUs."""
    # In a child, since this package never imports torch.
    checked = subprocess.run([sys.executable, "-m", "normlab_workers.process.doctor"], check=False)
    raise typer.Exit(checked.returncode)


def way_in(url: str, settings: "Settings") -> str:
    """The dashboard's address, and how to log in where the service cannot tell who is asking."""
    from normlab.service.data_folder import token_file, token_of

    if settings.token is not None:
        return f"Dashboard: {url}"
    # Anything but a terminal may be a log that other users read.
    if sys.stdout.isatty():
        return f"Dashboard: {url}\nIf it asks you to log in, open {url}/login?token={token_of(settings)}"
    return f"Dashboard: {url}\nIf it asks you to log in, the token is in {token_file(settings)}"


def load_settings(data_dir: Path | None) -> "Settings":
    """Call it before importing the service, which it checks that this system can run."""
    from pydantic import ValidationError

    from normlab.errors import CannotStart
    from normlab.limits import setting_name
    from normlab.settings import Settings

    if find_spec("fcntl") is None:
        raise CannotStart(
            "The service needs Linux. On Windows, run it in WSL (`wsl --install`) or with Docker Compose."
        )
    if find_spec("celery") is None:
        raise CannotStart(
            "normlab-skinny has no service. Run `pip uninstall normlab-skinny`, and then `pip install .` "
            "in normlab's folder. To use a service that runs elsewhere, set NORMLAB_URL."
        )
    try:
        return Settings() if data_dir is None else Settings(data_dir=data_dir)
    except ValidationError as error:
        faults = (f"{setting_name(str(fault['loc'][0]))}: {fault['msg']}" for fault in error.errors())
        raise CannotStart("; ".join(faults)) from None
