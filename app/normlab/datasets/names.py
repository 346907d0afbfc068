"""Names as people write them: of columns, classes, files and splits."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from normlab.datasets.format import SplitName

SPLIT_SPELLINGS: dict[str, SplitName] = {
    "train": "train",
    "training": "train",
    "trn": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "tst": "test",
    "t10k": "test",
}


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def words_of(name: str) -> list[str]:
    """In lower case, and without digits: patientID_2 has patient and id."""
    return re.findall(r"t10k|[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_named_by(name: str) -> SplitName | None:
    """Takes Train, seg_test, trainData.csv, test1 and adult.test alike."""
    splits = {SPLIT_SPELLINGS[word] for word in words_of(name) if word in SPLIT_SPELLINGS}
    return splits.pop() if len(splits) == 1 else None


def splits_of_paths(paths: Iterable[str]) -> dict[str, SplitName | None]:
    """The innermost part of a path that names a split decides. Folders around all the paths say nothing."""
    parts = {path: path.split("/") for path in paths}
    shared = 0
    while parts and all(len(each) > shared + 1 for each in parts.values()):
        if len({each[shared] for each in parts.values()}) > 1:
            break
        shared += 1
    return {
        path: next(filter(None, map(split_named_by, reversed(each[shared:]))), None)
        for path, each in parts.items()
    }


def loosely(name: str) -> str:
    """Makes "Body Mass." and "body_mass" equal."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(". ").split())


def spelling_key(name: str) -> str:
    """Equal for two spellings of one class or category. Letters and genotypes stay apart: a, A, aa, Aa."""
    return loose if len(set(loose := loosely(name))) > 1 else name.rstrip(".") or name


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorted as people would: 2 before 10, img2 before img10, and letter case last."""

    def key(name: str) -> tuple[float, str]:
        number = float(name) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) else float("inf")
        return number, re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name.casefold())

    return sorted(sorted(names), key=key)


def some_of(names: Sequence[str], most: int = 8) -> str:
    """Names for a message, which stays short however many and long they are."""
    shown = ", ".join(repr(name if len(name) <= 60 else name[:59] + "…") for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def left_out(what: str, names: Sequence[str]) -> list[str]:
    """The warning for parts of an upload that went unused, if there are any."""
    return [f"These {what} were left out: {some_of(names)}."] if names else []
