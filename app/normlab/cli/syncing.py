"""The command that sends what tracked runs have left on this machine."""

import shutil
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from normlab.cli.remote import Url
from normlab.cli.terminal import complain, say

app = typer.Typer()

TIMEOUT_SECONDS = 300


@app.command()
def sync(
    folder: Annotated[
        Path | None,
        typer.Argument(
            exists=True,
            file_okay=False,
            help="A spool, or a folder of them. The default is NORMLAB_SPOOL_DIR, or else ~/.normlab/spool.",
        ),
    ] = None,
    url: Url = None,
) -> None:
    """Send what tracked runs could not: after an outage, a crash, or from a machine that was offline."""
    from normlab.client.connection import Connection
    from normlab.client.delivery import Delivery
    from normlab.client.spool import InUse, Spool, find_spools, spool_root
    from normlab.errors import Conflict, Deleted, Invalid, NotFound, TooLarge

    root, connection = spool_root(folder), Connection(url, None, TIMEOUT_SECONDS)
    spools, all_sent = find_spools(root), True
    if not spools:
        say(f"Nothing is waiting in {root}.")
    for path in spools:
        try:
            with closing(Spool(path)) as spool:
                delivery = Delivery(spool, connection)
                receipt = delivery.send_for_its_writer()
            name = f" of {spool.header.request.name}" if spool.header else ""
            say(f"Sent run {receipt.run_id}{name} ({receipt.status}): {connection.url}/runs/{receipt.run_id}")
            problems = delivery.missing()
            if receipt.status == "running":
                say("  It had not ended when its spool was copied. Copy and sync it again for the rest.")
        except InUse as error:
            say(str(error))
            continue
        except Deleted:
            shutil.rmtree(path, ignore_errors=True)
            say(f"Removed {path}: its run was deleted.")
            continue
        except (Conflict, Invalid, NotFound, TooLarge) as error:
            problems = [str(error)]
        if problems:
            complain(f"Error: {' '.join(problems)}")
            complain(f"  What is left stays in {path}. Delete that folder to give it up.")
            all_sent = False
    if not all_sent:
        raise typer.Exit(1)
