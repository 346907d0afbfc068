"""Picks the tables of a zip or a folder, and the split that each one is."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from normlab.datasets.format import SPLITS, SplitName
from normlab.datasets.names import in_natural_order, some_of, splits_of_paths
from normlab.errors import Invalid

# Beside a CSV, a workbook or JSON tends to describe the data, and text to be its manual.
SUFFIXES_BY_LIKELIHOOD = (
    {".ts"},
    {".csv", ".tsv", ".data", ".parquet", ".train", ".trn", ".test", ".tst", ".val", ".valid"},
    {".arff", ".jsonl", ".ndjson"},
    {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"},
    {".json"},
    {".txt", ".dat", ".tab"},
)
NO_DATA = re.compile(r"^(readme|licen[cs]e)(\.|$)|(sample|example|gender).?submission", re.IGNORECASE)
PART = re.compile(r"[0-9]+-of-[0-9]+|(?<=part)[-_]?[0-9]+")


def table_names(names: Sequence[str]) -> list[str]:
    """Those of the likeliest kind first."""
    return [name for suffixes in SUFFIXES_BY_LIKELIHOOD for name in _with_suffix(names, suffixes)]


def choose_tables(names: Sequence[str]) -> dict[str, SplitName]:
    """Train first. Empty if there is no table."""
    tables = next(filter(None, (_with_suffix(names, suffixes) for suffixes in SUFFIXES_BY_LIKELIHOOD)), [])
    if len(tables) <= 1:
        return dict.fromkeys(tables, "train")
    named = splits_of_paths(tables)
    if "train" not in named.values():  # As adult.data beside adult.test.
        named = {name: split or "train" for name, split in named.items()}
    chosen: dict[str, SplitName] = {}
    for split in SPLITS:
        found = [name for name in tables if named[name] == split]
        # The same table may be there in two formats, or cut into numbered parts.
        found = found[:1] if _are_one(found) else found
        if len({PART.sub("", name) for name in found}) > 1 or (split == "train" and not found):
            raise Invalid.at(
                "file",
                f"It is unclear which of {some_of(found or tables)} is the {split} split. "
                "Upload one table, or name them train, val and test. For text, set `task` to text.",
            )
        chosen |= dict.fromkeys(found, split)
    return chosen


def _with_suffix(names: Sequence[str], suffixes: set[str]) -> list[str]:
    found = (name for name in names if _suffix(name) in suffixes)
    return in_natural_order(name for name in found if not NO_DATA.search(PurePosixPath(name).name))


def _suffix(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def _are_one(names: list[str]) -> bool:
    return len({name.lower().removesuffix(".gz").removesuffix(_suffix(name)) for name in names}) == 1
