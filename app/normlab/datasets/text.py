"""Text for a language model: one file or a folder of them, cut into consecutive stretches of characters."""

import hashlib
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.archive import Files, check_unpacked_size
from normlab.datasets.format import SPLITS, Manifest, Scaling, SplitName, SplitSizes, array_path
from normlab.datasets.integrity import content_hash
from normlab.datasets.names import in_natural_order, left_out, some_of, splits_of_paths
from normlab.datasets.options import DatasetOptions
from normlab.datasets.tables.bundle import NO_DATA
from normlab.datasets.tables.reader import naming
from normlab.datasets.uploads import SingleFile
from normlab.datasets.writer import describe, write_npy_header
from normlab.errors import Invalid
from normlab.limits import Limits

BLOCK = 2**18
DEFAULT_SHARES = (0.9, 0.05, 0.05)
FEWEST_CHARACTERS = 1000
FEWEST_HELD_OUT = 256


@dataclass(frozen=True)
class Corpus:
    files: dict[str, Path]
    """In reading order. A lone file has no name."""
    encoding: str | None
    warnings: list[str]

    def blocks(self, names: Sequence[str] | None = None) -> Iterator[str]:
        """Lines end in \\n, as does each of several files, and accents are composed."""
        for name in self.files if names is None else names:
            block = "\n"
            with naming(name):
                for block in _decoded(self.files[name], self.encoding):
                    yield block
            if len(self.files) > 1 and not block.endswith("\n"):
                yield "\n"


def open_corpus(upload: SingleFile | Files, encoding: str | None) -> Corpus:
    if isinstance(upload, SingleFile):
        return Corpus({"": upload.path}, encoding, [])
    files, digests, others, copies = {}, set(), [], []
    for name in in_natural_order(upload.names):
        with upload.path(name).open("rb") as file:
            is_binary = re.search(rb"\0|^%PDF", file.read(4096)) and not name.lower().endswith(".txt")
            file.seek(0)
            if is_binary:
                others.append(name)
            elif (digest := hashlib.file_digest(file, "sha256").digest()) in digests:
                copies.append(name)
            else:
                files[name] = upload.path(name)
                digests.add(digest)
    if not files:
        raise Invalid.at("file", f"The archive holds no text, but {some_of(others) or 'no files'}.")
    warnings = [*left_out("files, which are no text,", others), *left_out("copies of other files", copies)]
    return Corpus(files, encoding, warnings)


def _decoded(path: Path, encoding: str | None) -> Iterator[str]:
    try:
        with path.open(encoding=encoding or "utf-8") as file:
            while block := file.read(BLOCK) + file.readline(BLOCK):
                if "\0" in block:
                    raise UnicodeError
                yield unicodedata.normalize("NFC", block.replace("\ufeff", ""))
    except UnicodeError:
        raise Invalid.at(
            "encoding",
            f"The file is not text in {encoding or 'UTF-8'}. If it is text, set `encoding`: "
            "Windows saves cp1252 in Western Europe and America, and utf-16 as “Unicode”.",
        ) from None


def is_prose(path: Path) -> bool:
    """Whether a file starts with words, and hardly any numbers."""
    with path.open("rb") as file:
        head = file.read(2**14)
    words, digits = (len(re.findall(pattern, head)) for pattern in (rb"(?<=\w) \w", rb"[0-9]"))
    return b"\0" not in head and words > len(head) / 12 > 4 * digits


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class Vocabulary:
    def __init__(self, characters: Sequence[str]) -> None:
        self._points = code_points("".join(characters))

    def __call__(self, text: str) -> NDArray[np.int64]:
        """Each character's index, or -1 if it has none."""
        points = code_points(text)
        ids = np.searchsorted(self._points, points).clip(max=len(self._points) - 1)
        return np.where(self._points[ids] == points, ids, -1)


def write_text(corpus: Corpus, options: DatasetOptions, folder: Path, limits: Limits) -> Manifest:
    """Reads the text twice: to count its characters, and to write their indices."""
    given = _given_splits(list(corpus.files))
    counts = {split: _count(corpus.blocks(names)) for split, names in given.items()}
    total = sum(counts.values(), Counter[str]())
    characters = sorted(total)
    if total.total() < FEWEST_CHARACTERS or len(characters) < 2:
        raise Invalid.at(
            "file",
            f"The text has {total.total():,} characters, of {len(characters):,} kinds. A language model "
            f"needs at least {FEWEST_CHARACTERS:,}, and learns little from fewer than 100,000.",
        )
    dtype = np.min_scalar_type(len(characters) - 1)
    check_unpacked_size(total.total() * dtype.itemsize, limits)
    stretches = _stretches({split: each.total() for split, each in counts.items()}, options)

    folder.mkdir(parents=True, exist_ok=True)
    vocabulary, in_train = Vocabulary(characters), np.zeros(len(characters), np.bool)
    blocks = map(vocabulary, corpus.blocks(list(itertools.chain(*given.values()))))
    ids = np.empty(0, np.int64)
    for split, size in stretches.items():
        with array_path(folder, split, "x").open("wb") as file:
            write_npy_header(file, (size,), dtype)
            while size:
                part, ids = np.split(ids if len(ids) else next(blocks), [size])
                file.write(part.astype(dtype).tobytes())
                in_train[part] |= split == "train"
                size -= len(part)

    unlearned = [characters[index] for index in np.flatnonzero(~in_train)]
    warnings = [f"No model can learn the characters that train lacks: {some_of(unlearned)}."]
    manifest = Manifest(
        kind="text",
        shape=(1,),
        task="text",
        classes=characters,
        class_counts={character: total[character] for character in characters},
        splits=SplitSizes(**stretches),
        split_by="given" if len(given) == len(SPLITS) else "time",
        label=None,
        columns=[],
        image=None,
        scaling=Scaling(mean=[0], std=[1]),
        content_hash=content_hash(folder, characters, []),
        decisions=_decisions(corpus, list(given)),
        warnings=[*corpus.warnings, *(warnings if unlearned else [])],
    )
    return describe(folder, manifest)


def _count(blocks: Iterator[str]) -> Counter[str]:
    counts = Counter[str]()
    for block in blocks:
        points, found = np.unique(code_points(block), return_counts=True)
        counts.update(dict(zip(map(chr, points.tolist()), found.tolist(), strict=True)))
    return counts


def _given_splits(names: list[str]) -> dict[SplitName, list[str]]:
    """Names count only if all the files have one: a program's sources have a folder of tests too."""
    named = splits_of_paths(name for name in names if not NO_DATA.search(Path(name).name))
    if None in named.values() or "train" not in named.values():
        return {"train": names}
    found = {split: [name for name in names if named.get(name, "train") == split] for split in SPLITS}
    return {split: files for split, files in found.items() if files}


def _stretches(given: dict[SplitName, int], options: DatasetOptions) -> dict[SplitName, int]:
    """The size of each split, in the order of the text. Those not given are the end of train."""
    shares = dict(zip(SPLITS, options.proportions or DEFAULT_SHARES, strict=True))
    cut = {
        split: max(round(shares[split] * given["train"]), FEWEST_HELD_OUT)
        for split in SPLITS
        if split not in given
    }
    sizes: dict[SplitName, int] = {"train": 0, **cut, **given}
    sizes["train"] -= sum(cut.values())
    for split, size in sizes.items():
        if size < FEWEST_HELD_OUT:
            raise Invalid.at(
                "file", f"The {split} split has {max(size, 0)} characters, and needs {FEWEST_HELD_OUT}."
            )
    return sizes


def _decisions(corpus: Corpus, given: list[SplitName]) -> list[str]:
    decisions = []
    if len(corpus.files) > len(given):
        decisions.append(f"The {len(corpus.files):,} files are joined in the order of their names.")
    if cut := [split for split in SPLITS if split not in given]:
        decisions.append(
            f"The end of the {'training ' * (len(given) > 1)}text is held out as {' and then '.join(cut)}. "
            "`shares`, such as 80/10/10, says how much."
        )
    return decisions
