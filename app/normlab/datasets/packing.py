"""Zips a folder, or a list of files, so that it travels as one file."""

import json
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from normlab.datasets.system_files import is_system_file
from normlab.errors import Invalid

ALREADY_COMPRESSED = {".avif", ".gif", ".gz", ".jpeg", ".jpg", ".parquet", ".png", ".webp"}
ORDER_FILE = "normlab-order.json"


def zip_folder(folder: Path, target: Path, on_progress: Callable[[int, int], None]) -> None:
    """`on_progress` gets the bytes packed and their total."""
    sizes = {name: (folder / name).stat().st_size for name in files_under(folder)}
    done, total = 0, sum(sizes.values())
    with zipfile.ZipFile(target, "w", compresslevel=1, strict_timestamps=False) as archive:
        for name, size in sizes.items():
            path = folder / name
            method = zipfile.ZIP_STORED if path.suffix.lower() in ALREADY_COMPRESSED else zipfile.ZIP_DEFLATED
            archive.write(path, name.encode(errors="backslashreplace").decode().replace("\\", "%"), method)
            done += size
            on_progress(done, total)


def zip_in_order(files: Iterable[tuple[str, IO[bytes]]], target: Path) -> None:
    """Closes the files. Each goes by its position, and `ORDER_FILE` lists their names, which may repeat."""
    names = []
    with zipfile.ZipFile(target, "w") as archive:
        for position, (name, file) in enumerate(files):
            names.append(name.encode(errors="backslashreplace").decode())
            with file, archive.open(str(position), "w", force_zip64=True) as member:
                shutil.copyfileobj(file, member)
        archive.writestr(ORDER_FILE, json.dumps(names))


def files_under(folder: Path, prefix: str = "", ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Follows links, of which a class's folder is often made."""
    if folder.resolve() in ancestors:
        raise Invalid.at("", f"{folder} links to a folder that contains it.")
    for path in sorted(folder.iterdir()):
        if is_system_file(path.name):
            continue
        if path.is_dir():
            yield from files_under(path, f"{prefix}{path.name}/", ancestors | {folder.resolve()})
        else:
            yield prefix + path.name
