"""What the commands that talk to a service share."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from normlab.client import Client

Url = Annotated[
    str | None,
    typer.Option(help="The service. The default is NORMLAB_URL, or else http://127.0.0.1:8000."),
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunId = Annotated[int, typer.Argument(metavar="RUN", min=0, help="A run's id.")]
RunOrName = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's id, or a published name such as churn or churn@2.")
]
Wait = Annotated[
    bool, typer.Option("--wait", help="Show progress, then results. Exits 1 unless all succeed.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="PATH=VALUE", help="Change the spec, as in training.epochs=10. Repeatable."
    ),
]


Owner = Annotated[str | None, typer.Option(help="Only this person's.")]


def _local_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise typer.BadParameter("write a date as 2026-03-31, or a time as 2026-03-31T14:00") from None


Since = Annotated[
    datetime | None, typer.Option(parser=_local_time, metavar="DATE", help="Only those made from then on.")
]
Before = Annotated[
    datetime | None, typer.Option(parser=_local_time, metavar="DATE", help="Only those made before then.")
]


def connect(url: str | None = None) -> "Client":
    from normlab.client import Client

    return Client(url)


def read_patch(assignments: list[str] | None) -> dict[str, Any]:
    """Each value is YAML, as it would be in the spec."""
    from normlab.errors import Invalid
    from normlab.limits import Limits
    from normlab.spec import read_document

    patch = {}
    for assignment in assignments or ():
        path, equals, value = assignment.partition("=")
        if not equals:
            raise Invalid.at("--set", f"takes PATH=VALUE, such as training.epochs=10, not {assignment}")
        try:
            patch[path] = read_document(f"value: {value}".encode(errors="replace"), Limits())["value"]
        except Invalid as error:
            raise Invalid.at(f"--set {path}", f"{value} is not a YAML value ({error})") from None
    return patch
