"""Text, in the forms in which it is printed and compared."""

import re
import unicodedata

# Control characters but the tab and the line feed, and those that reverse the text after them.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With whatever a terminal would obey spelled out as an escape sequence of Python's."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def caseless(text: str) -> str:
    """The same for texts that differ only in letter case, in any script, or in how an accent is encoded."""
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def show_bytes(count: int) -> str:
    """As memory is spoken of: 480 MB, 1.3 GB or 2,100 GB."""
    if count < 10**6:
        return f"{count / 1e3:.0f} kB"
    if count < 10**9:
        return f"{count / 1e6:.0f} MB"
    return f"{count / 1e9:,.{1 if count < 10**11 else 0}f} GB"
