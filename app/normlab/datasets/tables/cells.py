"""What one cell can be: missing, a number as people write them, or a name. Every format's cells end here."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Literal, NamedTuple

import numpy as np

from normlab.datasets.format import DecimalMark
from normlab.datasets.names import spelling_key

Cell = str | float
"""Trimmed text, which is empty if missing, or a number that the file stored as one."""

MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?"})
PADDED_DASH = " - "
"""Excel's accounting formats write 0 so. It is the one cell that keeps its padding."""
DASHES = frozenset({"-", "–", "—", PADDED_DASH})
# These can be real categories, so they are missing only among numbers or dates, in any letter case.
BLANKS = DASHES | {"na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "none", "--", "."}
BLANKS |= {"#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}

CURRENCY = (
    "[A-Z]{0,3}[$¢£¥֏৳฿៛\u20a0-\u20cf]|R[sp][.]?|kr[.]?|zł|Kč|Fr[.]"
    "|USD|EUR|GBP|JPY|CNY|RMB|INR|CHF|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|RUB|KRW|ZAR|SGD|HKD|AED"
)
_SYMBOL = re.compile(f"{CURRENCY}|%|")
_WORD = r"(?!(?i:st|nd|rd|th)\b)°?[^\W\d_]{1,12}(?:/[^\W\d_]{1,6})?\.?"
_NUMBER = re.compile(
    rf"(?P<open>[-+(]?) ?(?P<before>{CURRENCY}|%)? *(?P<sign>[-+(]?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,']| (?=[0-9]))*+)(?P<exponent>[eE][-+]?[0-9]+)?"
    rf"(?P<close>\)|(?<=[0-9])-$)? ?(?P<after>{CURRENCY}|[%‰°℃℉\u3380-\u33df]|{_WORD})?(?P<end>\)?)"
)
_ACCOUNTING_ZERO = re.compile(f"({CURRENCY}) *[-–]|[-–] *({CURRENCY})")
_WITH_POINT = re.compile(
    r"([1-9][0-9]{0,2}([,' ][0-9]{3})+|[1-9][0-9]?(,[0-9]{2})+,[0-9]{3}|[0-9]*)(\.[0-9]*)?"
)
_WITH_COMMA = re.compile(r"([1-9][0-9]{0,2}([.' ][0-9]{3})+|[0-9]*)(,[0-9]*)?")
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {
    ord(typeset): ord(plain) for typeset, plain in zip("−’\u00a0\u202f\u2009￥", "-'   ¥", strict=True)
}


class Number(NamedTuple):
    """A cell's value if the decimal mark is a point, and if it is a comma. One of them may be None."""

    point: float | None
    comma: float | None
    unit: str = ""
    is_accounting: bool = False

    @property
    def form(self) -> Literal["plain", "point", "comma", "either"]:
        """12 is plain, 1.5 has a point, and 1.234 reads either way."""
        if self.point is None or self.comma is None:
            return "comma" if self.point is None else "point"
        return "plain" if self.point == self.comma else "either"

    def value(self, decimal: DecimalMark) -> float:
        """`decimal` settles only what reads either way."""
        first, second = (self.point, self.comma) if decimal == "point" else (self.comma, self.point)
        return first if first is not None else second or 0.0


def parse_number(cell: Cell) -> Number | None:
    if not isinstance(cell, str):
        return Number(cell, cell) if math.isfinite(cell) else None
    if not cell.isascii():
        cell = cell.translate(_TO_ASCII)
    if not (match := _NUMBER.fullmatch(cell)):
        zero = _ACCOUNTING_ZERO.fullmatch(cell)
        return Number(0.0, 0.0, zero[1] or zero[2], is_accounting=True) if zero else None
    opening, before, sign, digits, exponent, closing, after, end = match.groups("")
    signs = opening + sign + closing + end
    is_list_item = digits.endswith(".") and not is_symbol(after)  # As in "2. Married".
    if is_list_item or signs not in ("", "+", "-", "()"):
        return None

    def read(pattern: re.Pattern[str], thousands: str) -> float | None:
        if not pattern.fullmatch(digits):
            return None
        bare = digits.replace(thousands, "").replace("'", "").replace(" ", "").replace(",", ".")
        return float(bare + exponent) * (-1 if signs in ("-", "()") else 1)

    point, comma = read(_WITH_POINT, ","), read(_WITH_COMMA, ".")
    if point is None and comma is None:
        return None
    return Number(point, comma, f"{before} {after}".strip(), is_accounting=signs == "()")


def is_symbol(unit: str) -> bool:
    """Whether the unit is none, money or per cent. Any other could as well be part of a code, as in 12A."""
    return _SYMBOL.fullmatch(unit) is not None


def unit_key(unit: str) -> str:
    """Equal for "year" and "Years", but not for mW and MW or for m and ms."""
    unit = unit.rstrip(".")
    return unit.lower().removesuffix("s") if len(unit) > 2 or unit.lower() in ("kg", "lb") else unit


def is_blank(cell: Cell) -> bool:
    return isinstance(cell, str) and (cell in MISSING or cell.lower() in BLANKS)


def text_of(cell: Cell) -> str:
    return cell.strip() if isinstance(cell, str) else repr(cell).removesuffix(".0")


def to_cell(value: object) -> Cell:
    """For a value that a library or a user's program hands over. Whole numbers stay exact, as text."""
    if isinstance(value, str):
        return (
            PADDED_DASH
            if value != "-" and value.strip() == "-"
            else unicodedata.normalize("NFC", value.strip())
        )
    if isinstance(value, float):
        return "" if math.isnan(value) else float(value)
    if isinstance(value, np.floating | Decimal):
        return to_cell(float(str(value)))  # By way of text, 39.1 in float32 stays 39.1.
    if isinstance(value, bool | np.bool):
        return "true" if value else "false"
    if isinstance(value, timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return "" if value is None or (text := str(value)) in ("NaT", "<NA>") else text


class Missing:
    """Empties the cells that stand for no value: the usual spellings, and those that a user adds."""

    def __init__(self, spellings: Sequence[str]) -> None:
        self._given = {spelling.strip() for spelling in spellings}
        if "-" in self._given:
            self._given.add(PADDED_DASH)
        parsed = [number for number in map(parse_number, self._given) if number and not number.unit]
        self.numbers = {number.value("point") for number in parsed if number.form != "either"}
        self._digits = [f"{abs(number) // 1:.0f}" for number in self.numbers]

    def emptied(self, cells: Sequence[Cell], verbatim: bool = False) -> list[Cell]:
        missing: set[Cell] = {*self._given, *self.numbers, *(() if verbatim else MISSING)}
        for digits in self._digits:  # So that -999 finds -999.0 without parsing every cell.
            missing.update(filter(self._is_missing_number, {c for c in cells if digits in str(c)}))
        return list(cells) if missing.isdisjoint(cells) else ["" if c in missing else c for c in cells]

    def _is_missing_number(self, cell: Cell) -> bool:
        number = parse_number(cell)
        if number is None or number.form == "either" or not is_symbol(number.unit):
            return False
        return number.value("point") in self.numbers


class Lookup:
    """Finds a cell among classes or categories: as written, or else spelled otherwise, such as 7.0 for 7."""

    def __init__(self, names: Sequence[str], decimal: DecimalMark = "point") -> None:
        self._decimal: DecimalMark = decimal
        self._indices: list[tuple[Callable[[str], Hashable], dict[Hashable, int]]] = []
        for key in (str, spelling_key, self._value):
            keys = [key(name) for name in names]
            counts = Counter(keys)
            unique: dict[Hashable, int] = {
                each: index for index, each in enumerate(keys) if each is not None and counts[each] == 1
            }
            if unique:
                self._indices.append((key, unique))

    def find(self, cell: Cell) -> int | None:
        text = text_of(cell)
        for key, indices in self._indices if text else ():
            if (index := indices.get(key(text))) is not None:
                return index
        return None

    def _value(self, text: str) -> float | None:
        number = parse_number(text)
        if number is None or not is_symbol(number.unit):
            return None
        # Longer codes would be equal as floats although their digits differ.
        return value if abs(value := number.value(self._decimal)) < 2**53 else None
