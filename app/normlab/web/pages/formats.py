"""How numbers, times and code are written on a page."""

from datetime import UTC, datetime
from functools import lru_cache

from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from normlab.metrics import Metric

MISSING = "–"


def percent(fraction: float | None, digits: int = 1) -> str:
    return MISSING if fraction is None else f"{fraction:.{digits}%}"


def score(value: float | None, metric: Metric | None) -> str:
    return metric.show(value, 1 if metric.percent else 2) if metric else MISSING


def quantity(value: float | None) -> str:
    """A number from the user's data."""
    if value is None:
        return MISSING
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e12 else f"{value:,.5g}"


def capitalized(text: str) -> str:
    """Unlike Jinja's `capitalize`, it leaves "AUC" as it is."""
    return text[:1].upper() + text[1:]


def number(value: float | None) -> str:
    """Whole numbers in full, and others to three digits."""
    if value is None:
        return MISSING
    return f"{value:,.0f}" if isinstance(value, int) or 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def words(code: str) -> str:
    return code.replace("_", " ").capitalize()


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {rest} s"
    return f"{rest} s" if rest else "under 1 s"


def ago(moment: datetime) -> str:
    minutes = int((datetime.now(UTC) - moment).total_seconds() // 60)
    if minutes < 1:
        return "just now"
    if minutes < 60:
        return f"{minutes} min ago"
    return f"{minutes // 60} h ago" if minutes < 24 * 60 else f"{moment:%Y-%m-%d}"


# A live page shows the same spec at every refresh.
@lru_cache(maxsize=16)
def highlighted(code: str, language: str) -> Markup:
    return Markup(highlight(code, get_lexer_by_name(language), HtmlFormatter(nowrap=True)))
