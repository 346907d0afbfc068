"""The names of the datasets and models that commands upload."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from normlab.datasets.description import Dataset
    from normlab.pretrained.description import Model


def name_after(path: Path) -> str:
    stem = path.resolve().name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
    return re.sub(r"[^\w.-]+", "-", stem)[:100].strip(".-")


def require_free(find: Callable[[str], "Dataset | Model"], noun: str, name: str) -> None:
    """The service would say so too, but only after the whole upload."""
    from normlab.errors import Conflict, NotFound

    with suppress(NotFound):
        if not find(name).damaged:
            raise Conflict(f"A {noun} named {name!r} exists. Delete it, or choose another with --name.")
