"""What the parts of the client share: its connection, and reading lists page by page."""

import itertools
import os
from collections.abc import Iterator
from datetime import date
from typing import Any, Self, TypedDict, TypeVar
from urllib.parse import quote

from pydantic import BaseModel

from normlab.client.connection import Connection
from normlab.schema.answers import (
    Page,
)
from normlab.schema.listings import Listing

Item = TypeVar("Item", bound=BaseModel)
FilePath = str | os.PathLike[str]

_PAGE_SIZE = 1000


class Origin(TypedDict, total=False):
    """What every list can be narrowed by. A date, or a time without a zone, is in UTC."""

    owner: str | None
    since: date | str | None
    before: date | str | None


class BaseClient:
    def __init__(self, url: str | None = None, token: str | None = None, *, timeout: float = 60) -> None:
        self._connection = Connection(url, token, timeout)

    @property
    def url(self) -> str:
        """The service's address, which is also its dashboard's."""
        return self._connection.url

    def close(self) -> None:
        """Close its connections, as leaving a `with` block does."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get(self, shape: type[Item], path: str, **query: Any) -> Item:
        return self._connection.ask(shape, "GET", path, params=query)

    def _list(self, shape: type[Page[Item]], path: str, limit: int | None, **query: Any) -> Listing[Item]:
        def items() -> Iterator[Item]:
            size, token = min(limit or _PAGE_SIZE, _PAGE_SIZE), None
            while True:
                page = self._get(shape, path, limit=size, page_token=token, **query)
                yield from page.items
                if (token := page.next_page_token) is None:
                    return

        return Listing(itertools.islice(items(), limit))


def is_name(source: int | str) -> bool:
    """Whether it is a published model's name, rather than a run's id."""
    return isinstance(source, str) and not source.isdecimal()


def segment(name: str) -> str:
    """A name as one part of a path. Dots are escaped too, so that ".." stays a name."""
    return quote(name, safe="", errors="replace").replace(".", "%2E")
