"""The options that say how a file is written, for an upload and for new data alike."""

from typing import Annotated, Literal

import typer

Sheet = Annotated[
    str | None, typer.Option(help="A workbook's sheet, by name or position. Default: the first with data.")
]
Missing = Annotated[list[str] | None, typer.Option(help="Another spelling of a missing value. Repeatable.")]
Encoding = Annotated[str | None, typer.Option(help="Such as cp1252, if the text is not UTF-8.")]
Delimiter = Annotated[
    Literal["comma", "semicolon", "tab", "pipe", "space"] | None,
    typer.Option(help="What separates the cells."),
]
Decimal = Annotated[Literal["point", "comma"] | None, typer.Option(help="The decimal mark.")]
DateOrder = Annotated[
    Literal["day-first", "month-first"] | None, typer.Option(help="How to read dates such as 01/02/2024.")
]
Header = Annotated[
    Literal["true", "false"] | None, typer.Option(help="Whether the first row holds the columns' names.")
]
Channels = Annotated[Literal["first", "last"] | None, typer.Option(help="Where an array has its channels.")]
