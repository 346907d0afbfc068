"""What the API says of scripts, and what a script finds in its environment."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from normlab.errors import TooLarge
from normlab.records import Record
from normlab.text import counted, show_bytes

MAX_CODE_BYTES, MAX_CODE_FILES = 100_000_000, 20_000

ScriptsFrom = Literal["nobody", "admins", "members"]
"""Whose scripts a worker runs."""


class Code(Record):
    hash: str = Field(description="The zip's SHA-256, which a spec names as `script.code`.")
    size: int


def check_code_size(sizes: Mapping[str, int]) -> None:
    if len(sizes) <= MAX_CODE_FILES and sum(sizes.values()) <= MAX_CODE_BYTES:
        return
    largest = ", ".join(
        f"{name[:200]} ({show_bytes(sizes[name])})"
        for name in sorted(sizes, key=lambda name: -sizes[name])[:5]
    )
    raise TooLarge(
        f"The code has {show_bytes(sum(sizes.values()))} in {counted(len(sizes), 'file')}, and may have "
        f"{show_bytes(MAX_CODE_BYTES)} in {MAX_CODE_FILES:,}. The largest are {largest}. "
        "List what the script does not need in .gitignore, and upload data as a dataset."
    )
