"""How numbers, times and code are written on a page."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import lru_cache
from itertools import takewhile

from markupsafe import Markup, escape
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from normlab.scores.metrics import Metric
from normlab.spec.short_names import shorten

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
    return f"{value:,.0f}" if isinstance(value, int) or 999.5 <= abs(value) < 1e12 else f"{value:.3g}"


def cell(value: str | float | None) -> str:
    """Of the user's table. A float32 holds seven digits, and whole numbers of eight."""
    if isinstance(value, str):
        return shorten(value, 40)
    if value is None:
        return MISSING
    return f"{value:.0f}" if 1e6 <= abs(value) < 1e16 else f"{value:.7g}"


def abridged(texts: Iterable[str], width: int) -> dict[str, str]:
    """A short form of each. Those that start alike go on at the place where they differ."""
    alike = defaultdict(list)
    for text in dict.fromkeys(texts):
        alike[shorten(text, width)].append(text)
    forms = {}
    for start, group in alike.items():
        if len(group) == 1:
            forms[group[0]] = start
            continue
        shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*group, strict=False))
        skipped = max(len(list(shared)) - width // 2, width - 1)
        rests = abridged((text[skipped:] for text in group), width)
        joint = start if skipped >= width else start.removesuffix("…")
        forms |= {text: joint + rests[text[skipped:]] for text in group}
    return forms


def with_labels(message: str, labels: Mapping[str, str]) -> Markup:
    """A message names an option in backticks. A page shows it by its label, if it has one."""
    first, *rest = re.split(r"`([^`]+)`", message)
    return escape(first) + Markup().join(
        (
            Markup("<b>{}</b>").format(labels[name])
            if name in labels
            else Markup("<code>{}</code>").format(name)
        )
        + after
        for name, after in zip(rest[::2], rest[1::2], strict=True)
    )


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
