"""Labels from a table of file names beside the images, as competitions ship them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from normlab.datasets.archive import Files
from normlab.datasets.format import SPLITS, SplitName
from normlab.datasets.images.pixels import is_image_name
from normlab.datasets.names import loosely, some_of, splits_of_paths
from normlab.datasets.options import ReadingOptions
from normlab.datasets.tables.bundle import table_names
from normlab.datasets.tables.cells import Cell, text_of
from normlab.datasets.tables.formats import open_table
from normlab.datasets.tables.layout import Expected
from normlab.datasets.tables.selection import usual_label
from normlab.datasets.tables.split_column import splits_by_cell
from normlab.datasets.tables.table import RawTable, Table
from normlab.errors import Invalid

ROWS_TRIED = 200
MOST_TABLES = 50
SPLIT_COLUMNS = ("split", "set", "subset", "data set", "dataset", "partition")


class Entry(NamedTuple):
    """What a table says of one image, and where."""

    label: Cell
    split: int
    line: int
    place_format: str


class ImageIndex:
    """Finds an image by its path, its name, or its name without the extension, in any letter case."""

    def __init__(self, images: Sequence[str]) -> None:
        self.splits = splits_of_paths(name.rpartition("/")[0] + "/" for name in images)
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for name in images:
            self._by_stem[_stem(name)].append(name)

    def split_of(self, image: str) -> SplitName | None:
        return self.splits[image.rpartition("/")[0] + "/"]

    def find(self, cell: Cell, split: SplitName | None) -> list[str]:
        """Several if the cell does not tell them apart."""
        path = "/" + text_of(cell).replace("\\", "/").removeprefix("./").strip("/").casefold()
        found = self._by_stem.get(_stem(path), [])
        if (
            split and len(self.splits) > 1
        ):  # train.csv does not mean test/1.png, but val.csv may mean train/1.png.
            own = [name for name in found if self.split_of(name) == split]
            found = own or [name for name in found if split != "train" or self.split_of(name) != "test"]
        if len(found) > 1:
            paths = {name: "/" + name.casefold() for name in found}
            exact = [
                n
                for n, full in paths.items()
                if full.endswith(path) or full.rpartition(".")[0].endswith(path)
            ]
            found = exact or [name for name, full in paths.items() if path.endswith(full)] or found
        return found


def _stem(path: str) -> str:
    name = path.rpartition("/")[2].casefold()
    stem = name.rpartition(".")[0] if is_image_name(name) else name
    return stem.lstrip("0") or "0" if stem.isdecimal() else stem  # A spreadsheet drops the zeros of 0012.


@dataclass(frozen=True)
class Listing:
    """A table in which one column names images."""

    name: str
    split: SplitName | None
    raw: RawTable
    table: Table
    file_column: str
    index: ImageIndex

    @property
    def other_columns(self) -> list[str]:
        return [name for name in self.raw.names if name != self.file_column]

    @property
    def split_column(self) -> str | None:
        named = (name for name in self.other_columns if loosely(name) in SPLIT_COLUMNS)
        return next((name for name in named if splits_by_cell(self.table.cells(name))), None)

    @property
    def evident_label(self) -> str | None:
        """The column that is named like a label, or the only one that can be it."""
        others = [name for name in self.other_columns if name != self.split_column]
        usual = usual_label(others)
        return others[usual] if usual is not None else others[0] if len(others) == 1 else None

    def entries(self, label: str, absent: list[str]) -> Iterator[tuple[str, Entry]]:
        """Each image with its row. Names that no image has go to `absent`."""
        split_column = self.split_column
        splits = splits_by_cell(self.table.cells(split_column)) if split_column else {}
        for batch in self.table.batches():
            for row, cell in enumerate(batch.columns[self.file_column]):
                split = splits[batch.columns[split_column][row]] if split_column else self.split
                match _in_own_folder(self.index.find(cell, split), batch.columns[label][row]):
                    case []:
                        absent.append(text_of(cell))
                    case [image]:
                        split = split or self.index.split_of(image) or "train"
                        place = batch.place_format
                        yield (
                            image,
                            Entry(batch.columns[label][row], SPLITS.index(split), batch.lines[row], place),
                        )
                    case images:
                        raise Invalid.at(
                            "file",
                            f"{some_of([text_of(cell)])} in {batch.place(row)} could be any of "
                            f"{some_of(images)}. Give each image's path.",
                        )


def _in_own_folder(images: list[str], label: Cell) -> list[str]:
    """Of cat/1.png and dog/1.png, a row with the label cat means the first."""
    if len(images) < 2:
        return images
    return [
        name for name in images if loosely(text_of(label)) in map(loosely, name.split("/")[:-1])
    ] or images


def find_listings(
    files: Files, images: Sequence[str], options: ReadingOptions, label: str | None, faults: list[str]
) -> list[Listing]:
    """Text beside images need not be a table, so `faults` only collects why one could not be read."""
    names = table_names(files.names)
    if not names or len(names) > MOST_TABLES:  # Then each image has its own annotations.
        return []
    index, splits = ImageIndex(images), splits_of_paths(names)
    listings = []
    for name in names:
        try:
            raw = open_table(files.path(name), options, Expected(label=label), files.scratch)
            positions = {column: position for position, column in enumerate(raw.names)}
            table = Table(files.scratch, raw.batches(positions, name))
        except Invalid as error:
            faults.append(f"{name!r} cannot be read as a table. {error.faults[0].message}")
            continue
        if column := _file_column(table, raw.names, index, splits[name]):
            listings.append(Listing(name, splits[name], raw, table, column, index))
    return listings


def _file_column(table: Table, names: list[str], index: ImageIndex, split: SplitName | None) -> str | None:
    """Labels 0 and 1 match 0.png and 1.png too, but names match more images, and say more than a number."""

    def matches(name: str) -> tuple[int, int]:
        found = {cell for cell in islice(table.cells(name), ROWS_TRIED) if index.find(cell, split)}
        return len(found), sum(len(text_of(cell)) for cell in found)

    best = max(names, key=matches, default=None)
    return best if best and 2 * matches(best)[0] >= min(table.rows, ROWS_TRIED) > 0 else None


def collect_entries(listings: Sequence[tuple[Listing, str]], warnings: list[str]) -> dict[str, Entry]:
    """`listings` have the name of their label column with them."""
    entries: dict[str, Entry] = {}
    for listing, label in listings:
        absent: list[str] = []
        for image, entry in listing.entries(label, absent):
            known = entries.setdefault(image, entry)
            if text_of(known.label) != text_of(entry.label):
                labels = some_of([text_of(known.label), text_of(entry.label)])
                raise Invalid.at("file", f"{image!r} has two labels, {labels}. A sample can have only one.")
            if entry.split > known.split:  # One table lists all, and another those that are held out.
                entries[image] = entry
        if absent:
            warnings.append(f"{listing.name!r} has rows for images that are not there: {some_of(absent)}.")
    return entries
