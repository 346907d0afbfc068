"""`normlab trash`: list, restore and empty."""

from typing import Annotated

import typer

from normlab.cli.reading import Limit
from normlab.cli.remote import AsJson, Owner, Url, Yes, connect
from normlab.cli.terminal import print_json, print_table, say, warn
from normlab.text import counted

app = typer.Typer(name="trash", help="List, restore and empty what has been deleted.", no_args_is_help=True)

ENTRY = typer.Argument(metavar="ENTRY", min=0, help="An entry's number, from `normlab trash list`.")


@app.command("list")
def list_trash(owner: Owner = None, limit: Limit = 50, as_json: AsJson = False, url: Url = None) -> None:
    """List what can still be restored."""
    found = connect(url).trash(owner=owner, limit=limit)
    if as_json:
        print_json(found)
        return
    rows = (
        (each.id, f"{each.kind} {each.key}", each.detail, each.deleted_at, each.expires_at) for each in found
    )
    print_table(("entry", "what", "", "deleted", "kept until"), rows)


@app.command()
def restore(entry_id: Annotated[int, ENTRY], url: Url = None) -> None:
    """Bring something back. Runs that had not finished are paused."""
    entry = connect(url).restore(entry_id)
    say(f"Restored {entry.kind} {entry.key}.")


@app.command()
def empty(
    entry_id: Annotated[int | None, ENTRY] = None, owner: Owner = None, yes: Yes = False, url: Url = None
) -> None:
    """Delete one entry for good, or all that you may."""
    client = connect(url)
    if entry_id is None and (me := client.me()).role != "admin":
        owner = owner or me.name
    what = f"entry {entry_id}"
    if entry_id is None:
        entries = client.trash(owner=owner)
        what = counted(len(entries), "entry", "entries")
        if len(owners := {each.owner for each in entries}) > 1:
            what += f" of {len(owners)} people"
    if not yes:
        typer.confirm(f"Delete {what} for good?", abort=True)
    client.empty_trash(entry_id, owner=owner if entry_id is None else None)
    if entry_id is None and (left := client.trash(owner=owner)):
        warn(f"{left[0].kind} {left[0].key} stays, since a colleague's run in the trash needs it.")
    else:
        say(f"Deleted {what} for good.")
