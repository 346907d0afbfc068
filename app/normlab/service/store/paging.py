"""Keyset paging: a token names the last row of a page, so a later page costs no more than the first."""

import base64
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import Field, StrictFloat, StrictInt, StrictStr, TypeAdapter
from sqlalchemy import JSON, ColumnElement, Row, Select, SQLColumnExpression, and_, case, null, or_
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Session
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from normlab.errors import Invalid
from normlab.service.store.columns import LARGEST_INTEGER
from normlab.service.store.tables import Dataset, Experiment, Job, Model

_Integer = Annotated[StrictInt, Field(ge=-LARGEST_INTEGER, le=LARGEST_INTEGER)]
_Value = _Integer | StrictFloat | StrictStr | None
_TOKEN: TypeAdapter[tuple[str, str | None, _Value, int]] = TypeAdapter(
    tuple[str, StrictStr | None, _Value, _Integer]
)


@dataclass(frozen=True)
class PageRequest:
    order_by: str = "-id"
    limit: int = 100
    token: str | None = None


@dataclass(frozen=True)
class Origin:
    """Whose rows a list is to have, and from when. A time without a zone is in UTC."""

    owner: str | None = None
    since: datetime | None = None
    before: datetime | None = None

    def narrow(self, query: Select[Any], table: type[Dataset | Model | Experiment | Job]) -> Select[Any]:
        if self.owner:
            query = query.where(table.owner == self.owner.lower())
        for moment, compare in ((self.since, operator.ge), (self.before, operator.lt)):
            if moment is not None:
                query = query.where(compare(table.created_at, moment.replace(tzinfo=moment.tzinfo or UTC)))
        return query


ANY_ORIGIN = Origin()


@dataclass(frozen=True)
class SortKey:
    column: SQLColumnExpression[Any]
    type: type
    group: SQLColumnExpression[str] | None = None
    """Values are comparable only within a group, so the groups follow one another."""


def read_page(
    session: Session, query: Select[Any], keys: Mapping[str, SortKey], page: PageRequest
) -> tuple[list[Row[Any]], str | None]:
    """One page of `query` and the next page's token. Nulls come last, and `keys["id"]` breaks ties."""
    descending = page.order_by.startswith("-")
    key, row_id = keys[page.order_by.removeprefix("-")], keys["id"].column
    column = key.column
    group = null() if key.group is None else case((column.is_not(None), key.group))

    if page.token:
        last_group, last_value, last_id = _decode(page.token, page.order_by, key.type)
        later = row_id < last_id if descending else row_id > last_id
        if last_value is None:
            later = and_(column.is_(None), later)
        elif column is not row_id:
            later_value = column < last_value if descending else column > last_value
            later = or_(later_value, and_(column == last_value, later))
            if last_group is not None:
                later = or_(group > last_group, and_(group == last_group, later))
            later = or_(later, column.is_(None))
        query = query.where(later)

    order = [row_id.desc() if descending else row_id.asc()]
    if column is not row_id:
        order.insert(0, (column.desc() if descending else column.asc()).nulls_last())
    if key.group is not None:
        order.insert(0, group.asc().nulls_last())
    query = query.add_columns(group.label("sort_group"), column.label("sort_value"), row_id.label("sort_id"))
    rows = list(session.execute(query.order_by(*order).limit(page.limit + 1)))

    if len(rows) <= page.limit:
        return rows, None
    last = rows[page.limit - 1]
    token = _TOKEN.dump_json((page.order_by, last.sort_group, last.sort_value, last.sort_id))
    return rows[: page.limit], base64.urlsafe_b64encode(token).decode()


def _decode(token: str, order_by: str, value_type: type) -> tuple[str | None, _Value, int]:
    refusal = Invalid.at("page_token", "Pass the `next_page_token` of a list with the same `order_by`.")
    try:
        token_order, group, value, row_id = _TOKEN.validate_json(base64.urlsafe_b64decode(token))
    except ValueError:
        raise refusal from None
    if token_order != order_by or not isinstance(value, value_type | None):
        raise refusal
    return group, value, row_id


def json_text(column: SQLColumnExpression[Any], *path: str) -> ColumnElement[str]:
    """What a `Serialized` column holds at this path, to sort by."""
    text: ColumnElement[str] = _AsJson(column)[path].as_string()
    return text


class _AsJson(FunctionElement[Any]):
    type = JSON()
    inherit_cache = True


@compiles(_AsJson, "sqlite")
def _sqlite_json(element: _AsJson, compiler: SQLCompiler, **options: Any) -> str:
    return compiler.process(element.clauses, **options)


@compiles(_AsJson, "postgresql")
def _postgresql_json(element: _AsJson, compiler: SQLCompiler, **options: Any) -> str:
    return f"CAST({compiler.process(element.clauses, **options)} AS JSON)"
