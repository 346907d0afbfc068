"""Column types that mean the same on SQLite and PostgreSQL, and the database's clock."""

from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter
from sqlalchemy import BigInteger, ColumnElement, Dialect, Double, Integer, Text, TypeDecorator, type_coerce
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

T = TypeVar("T")

# SQLite counts up only a key that is declared INTEGER, which has 64 bits there.
Id = BigInteger().with_variant(Integer, "sqlite")
LARGEST_INTEGER = 2**63 - 1


class Instant(TypeDecorator[datetime]):
    """Seconds since the epoch. SQLite has no time zones, and the two share no date arithmetic."""

    impl = Double
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> float | None:
        return None if value is None else value.timestamp()

    def process_result_value(self, value: float | None, dialect: Dialect) -> datetime | None:
        return None if value is None else datetime.fromtimestamp(value, UTC)


class Prose(TypeDecorator[str]):
    """Text from anywhere. PostgreSQL refuses NUL, and both refuse a lone surrogate."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else value.encode(errors="replace").decode().replace("\0", "?")


# Ordered by code point, whatever the database's locale.
SortedProse = Prose().with_variant(Prose(collation="C"), "postgresql")


class Serialized(TypeDecorator[T], Generic[T]):
    """A pydantic value as JSON text. A JSON column would refuse NaN on PostgreSQL."""

    impl = Text
    cache_ok = True

    def __init__(self, shape: type[T]) -> None:
        super().__init__()
        self.shape = shape
        self._adapter = TypeAdapter(shape)

    def process_bind_param(self, value: T | None, dialect: Dialect) -> str | None:
        return None if value is None else self._adapter.dump_json(value, round_trip=True).decode()

    def process_result_value(self, value: str | None, dialect: Dialect) -> T | None:
        return None if value is None else self._adapter.validate_json(value)


class _EpochSeconds(FunctionElement[float]):
    type = Double()
    inherit_cache = True


@compiles(_EpochSeconds, "sqlite")
def _sqlite_clock(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(_EpochSeconds, "postgresql")
def _postgresql_clock(*_: Any, **__: Any) -> str:
    return "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS DOUBLE PRECISION)"


def now(plus_seconds: float | ColumnElement[float] = 0) -> ColumnElement[datetime]:
    """The time by the database's clock, so that machines need not agree on it."""
    return type_coerce(_EpochSeconds() + plus_seconds, Instant)
