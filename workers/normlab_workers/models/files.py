"""Versioned safetensors files, and folders that are either complete or gone."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

Tensors = dict[str, Tensor]


@contextmanager
def new_folder(parent: Path, name: str) -> Iterator[Path]:
    """Nobody hears of the folder until the block has ended, and a failure removes what was written."""
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))
    try:
        folder.chmod(parent.stat().st_mode)
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str], version: int) -> None:
    dense = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    save_file(dense, path, {**metadata, "format_version": str(version)})
    _sort_metadata(path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone


def read_tensors(path: Path, newest_version: int) -> tuple[Tensors, dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get("format_version", ""), newest_version)
            return {key: file.get_tensor(key) for key in file.offset_keys()}, metadata
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from error


def _check_version(path: Path, version: str, newest: int) -> None:
    if not version.isdecimal():
        raise ValueError(f"{path} was not written by normlab: its metadata has no format_version.")
    if int(version) > newest:
        raise ValueError(
            f"{path} has format version {version}, and this normlab reads up to {newest}. Upgrade normlab."
        )


def _sort_metadata(path: Path) -> None:
    """safetensors writes metadata in a random order, which would give equal models different checksums."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        assert len(text) <= size
        file.seek(8)
        file.write(text.ljust(size))
