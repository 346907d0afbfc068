"""How people write numbers and missing values. The patterns suit both Python and DuckDB."""

import re
import unicodedata

MISSING = ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?"]
# These can be real categories, so they are missing only in a column of numbers, in any letter case.
MISSING_NUMBER = ["na", "n/a", "n.a.", "nan", "-nan", "null", "none", "-", "--", "–", "—", "."]
UNIT = "[$€£¥%]"


def _number(decimal_mark: str, thousands_mark: str) -> str:
    space = " \u00a0\u202f"
    whole = f"([1-9][0-9]{{0,2}}([{thousands_mark}'’{space}][0-9]{{3}})+|[0-9]+)"
    digits = f"({whole}([{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+)([eE][-+]?[0-9]+)?"
    return f"([-+−]?({UNIT}[{space}]?)?|{UNIT}[{space}]?[-+−]){digits}([{space}]?{UNIT})?"


WITH_POINT = _number(".", ",")
WITH_COMMA = _number(",", ".")
_NUMBER = re.compile(f"{WITH_POINT}|{WITH_COMMA}")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_blank(cell: str) -> bool:
    return not cell or cell in MISSING or cell.lower() in MISSING_NUMBER


def loosely(name: str) -> str:
    """Makes "Body Mass." and "body_mass" equal."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(". ").split())
