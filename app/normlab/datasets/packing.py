"""Zips a folder for upload, on the client's side."""

import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from normlab.datasets.litter import is_litter
from normlab.errors import Invalid

ALREADY_COMPRESSED = {".avif", ".gif", ".gz", ".jpeg", ".jpg", ".parquet", ".png", ".webp"}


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


def files_under(folder: Path, prefix: str = "", ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Follows links, of which a class's folder is often made."""
    if folder.resolve() in ancestors:
        raise Invalid.at("", f"{folder} links to a folder that contains it.")
    for path in sorted(folder.iterdir()):
        if is_litter(path.name):
            continue
        if path.is_dir():
            yield from files_under(path, f"{prefix}{path.name}/", ancestors | {folder.resolve()})
        else:
            yield prefix + path.name
