"""Everything that the commands print. No text is ever read as Rich's markup or as a terminal's escapes."""

import atexit
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

from normlab.text import printable

if TYPE_CHECKING:
    from pydantic import BaseModel
    from rich.progress import Progress, ProgressColumn

_NUMERIC = re.compile(r"[-+]?[0-9][0-9.,%/±×– e+-]*|–")
NOTHING = "–"


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def warn(text: str) -> None:
    print(printable(f"Warning: {text}"), file=sys.stderr, flush=True)


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def percent(fraction: float | None) -> str:
    return NOTHING if fraction is None else f"{fraction:.2%}"


def print_json(answer: "BaseModel | Sequence[BaseModel]") -> None:
    def plain(model: "BaseModel") -> object:
        return json.loads(model.model_dump_json())

    print(json.dumps(list(map(plain, answer)) if isinstance(answer, Sequence) else plain(answer), indent=2))


def print_csv(text: str) -> None:
    print(printable(text.replace("\r\n", "\n")), end="")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line for each row, never cut or wrapped, so that it can be piped. Numbers align to the right."""
    from rich.cells import cell_len

    body = [[_cell(value) for value in row] for row in rows]
    lines = [[_cell(title) for title in header], *body]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    numeric = [all(_NUMERIC.fullmatch(row[index]) for row in body) for index in range(len(header))]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = zip(line, gaps, numeric, strict=True)
        print("  ".join(gap + cell if right else cell + gap for cell, gap, right in cells).rstrip())


def print_listing(header: Sequence[str], rows: Iterable[Sequence[object]], items: Sequence[Any]) -> None:
    """A table with each item's date, and with its owner unless the administrator owns them all."""
    from normlab.schema.tags import ADMIN

    count = 1 if all(item.owner == ADMIN for item in items) else 2
    print_table(
        (*header, *("created", "owner")[:count]),
        ((*row, *(item.created_at, item.owner)[:count]) for row, item in zip(rows, items, strict=True)),
    )


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M}"
    return NOTHING if value is None else re.sub("[\t\n]", " ", printable(str(value)))


def progress_bar(*columns: "ProgressColumn") -> "Progress":
    """On standard error, and only where that is a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    label = TextColumn("{task.description}", markup=False)
    bar = Progress(
        label, BarColumn(), *columns, console=console, transient=True, disable=not console.is_terminal
    )
    atexit.register(bar.stop)  # Gives the cursor back if the process ends while a thread shows the bar.
    return bar


@contextmanager
def transfer_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields the function to call with the bytes done and their total."""
    from rich.progress import DownloadColumn, TransferSpeedColumn

    with progress_bar(DownloadColumn(), TransferSpeedColumn()) as bar:
        task = bar.add_task(printable(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
