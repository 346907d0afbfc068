"""Whether a prepared folder still holds what was uploaded."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from normlab.datasets.description import PREVIEW_FILE, Preview
from normlab.datasets.format import (
    GROUPS_FILE,
    MANIFEST_FILE,
    SERIES_FILE,
    SPLITS,
    Column,
    Manifest,
    array_path,
    read_manifest,
)


def content_hash(folder: Path, classes: Sequence[str], columns: Sequence[Column]) -> str:
    digest = hashlib.sha256(json.dumps([classes, [column.categories for column in columns]]).encode())
    for path in _arrays(folder):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def files_of(folder: Path) -> list[Path]:
    return [folder / MANIFEST_FILE, folder / PREVIEW_FILE, *_arrays(folder)]


def find_damage(folder: Path, expected: Manifest) -> str | None:
    """What is wrong, in a few words. It reads every byte."""
    if missing := [path.name for path in files_of(folder) if not path.is_file()]:
        return f"{missing[0]} is missing"
    try:
        Preview.model_validate_json((folder / PREVIEW_FILE).read_bytes())
        is_described = read_manifest(folder) == expected
    except ValidationError:
        is_described = False
    if not is_described:
        return f"{MANIFEST_FILE} or {PREVIEW_FILE} has changed"
    if content_hash(folder, expected.classes, expected.columns) != expected.content_hash:
        return "its samples no longer match their checksum"
    return None


def _arrays(folder: Path) -> list[Path]:
    """A missing file of labels changes the checksum, since text has none."""
    samples = {array_path(folder, split, "x") for split in SPLITS}
    samples.update(*(folder.glob(name) for name in ("*_y.npy", "*_places.npy", SERIES_FILE)))
    return [*sorted(samples), *folder.glob(GROUPS_FILE)]
