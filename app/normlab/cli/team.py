"""`normlab users`, `tokens`, `whoami` and `audit`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from normlab.cli.reading import Limit
from normlab.cli.remote import AsJson, Url, Yes, connect
from normlab.cli.terminal import complain, print_json, print_table, say

if TYPE_CHECKING:
    from normlab.schema.team import User

app = typer.Typer()
users = typer.Typer(name="users", help="Add, list, change and remove accounts.", no_args_is_help=True)
tokens = typer.Typer(name="tokens", help="Make, list and revoke your tokens.", no_args_is_help=True)
app.add_typer(users)
app.add_typer(tokens)

Role = Literal["admin", "member", "viewer"]
ROLES = "A viewer reads, a member also trains and changes their own, and an admin changes everything."
Holder = Annotated[str | None, typer.Option(help="For an administrator: somebody else's.")]


@users.command("add")
def add_user(name: str, role: Annotated[Role, typer.Option(help=ROLES)] = "member", url: Url = None) -> None:
    """Make an account, and print its token."""
    user = connect(url).add_user(name, role)
    _hand_over(user.token, f"Added {user.name} as {user.role}.")


@users.command("list")
def list_users(as_json: AsJson = False, url: Url = None) -> None:
    """List the accounts."""
    found = connect(url).users()
    if as_json:
        print_json(found)
        return
    print_table(
        ("name", "role", "added", "limits"),
        ((each.name, each.role, each.created_at, each.limits or None) for each in found),
    )


@users.command("edit")
def edit_user(
    name: str,
    role: Annotated[Role | None, typer.Option(help=ROLES)] = None,
    max_running_jobs: Annotated[
        str | None, typer.Option(help="The runs that train at once, or none.")
    ] = None,
    max_stored_bytes: Annotated[str | None, typer.Option(help="Such as 50GB, or none.")] = None,
    url: Url = None,
) -> None:
    """Change an account's role or limits."""
    from pydantic import ByteSize, TypeAdapter

    limits: dict[str, object] = {}
    if max_running_jobs is not None:
        limits["max_running_jobs"] = None if max_running_jobs == "none" else max_running_jobs
    if max_stored_bytes is not None:
        try:
            size = (
                None
                if max_stored_bytes == "none"
                else TypeAdapter(ByteSize).validate_python(max_stored_bytes)
            )
        except ValueError:
            raise typer.BadParameter("--max-stored-bytes takes a size such as 50GB, or none") from None
        limits["max_stored_bytes"] = size
    _say_who(connect(url).update_user(name, role=role, **limits))


@users.command("remove")
def remove_user(name: str, yes: Yes = False, url: Url = None) -> None:
    """End an account with its tokens. What it owns stays."""
    if not yes:
        typer.confirm(f"Remove {name}, and revoke all of their tokens?", abort=True)
    connect(url).remove_user(name)
    say(f"Removed {name}.")


@tokens.command("add")
def add_token(
    name: Annotated[str, typer.Argument(help="What it is for.")], user: Holder = None, url: Url = None
) -> None:
    """Make a token, and print it."""
    token = connect(url).add_token(name, user=user)
    _hand_over(token.token, f"Made token {token.id} for {token.user}.")


@tokens.command("list")
def list_tokens(user: Holder = None, as_json: AsJson = False, url: Url = None) -> None:
    """List tokens, without their secrets."""
    found = connect(url).tokens(user=user)
    if as_json:
        print_json(found)
        return
    print_table(("token", "name", "made"), ((each.id, each.name, each.created_at) for each in found))


@tokens.command()
def revoke(
    token_id: Annotated[int, typer.Argument(metavar="TOKEN", min=0, help="A token's id.")], url: Url = None
) -> None:
    """End a token, with the logins and streams that it began."""
    connect(url).revoke_token(token_id)
    say(f"Revoked token {token_id}.")


@app.command()
def whoami(url: Url = None) -> None:
    """Show whom the service takes you for."""
    _say_who(connect(url).me())


@app.command()
def audit(
    user: Annotated[str | None, typer.Option(help="Only what this person did.")] = None,
    limit: Limit = 50,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show who deleted, cancelled, published or granted what."""
    found = connect(url).audit_log(user=user, limit=limit)
    if as_json:
        print_json(found)
        return
    rows = ((each.at, each.user, each.action, each.subject, each.detail) for each in found)
    print_table(("when", "who", "did", "what", "detail"), rows)


def _say_who(user: "User") -> None:
    say(f"{user.name}: {user.role}" + (f"; {user.limits}" if user.limits else ""))


def _hand_over(token: str, done: str) -> None:
    """The token is alone on standard output, for a script to take."""
    complain(
        f"{done} This token is shown only once. Use it as NORMLAB_TOKEN, and to log in to the dashboard:"
    )
    say(token)
