"""Downloads well-known datasets, on the client's side: the service never fetches a URL."""

import gzip
import hashlib
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import httpx
import numpy as np

from normlab.errors import NotFound, Unavailable
from normlab.files import replacing

# Given a file's name, a context that yields the function to call with the bytes done and their total.
ProgressBar = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]

CIFAR_RECORD = np.dtype([("label", np.uint8), ("pixels", np.uint8, (3, 32, 32))])


def _zip_files(files: list[Path], target: Path) -> None:
    with zipfile.ZipFile(target, "w") as archive:
        for file in files:
            archive.write(file, file.name)


def _cifar_to_npz(files: list[Path], target: Path) -> None:
    with tarfile.open(files[0]) as archive:
        contents = {
            PurePosixPath(member.name).name: stream.read()
            for member in archive
            if (stream := archive.extractfile(member))
        }
    classes = np.array(contents["batches.meta.txt"].decode().split())
    train = np.frombuffer(b"".join(contents.pop(f"data_batch_{n}.bin") for n in range(1, 6)), CIFAR_RECORD)
    test = np.frombuffer(contents["test_batch.bin"], CIFAR_RECORD)
    with target.open("wb") as file:
        np.savez(
            file,
            x_train=train["pixels"],
            y_train=classes[train["label"]],
            x_test=test["pixels"],
            y_test=classes[test["label"]],
        )


@dataclass(frozen=True)
class Source:
    credit: str
    url: str
    sha256: dict[str, str]
    pack: Callable[[list[Path], Path], None]
    """Makes one file to upload of those that were downloaded."""


SOURCES = {
    "mnist": Source(
        credit="MNIST, by Yann LeCun, Corinna Cortes and Christopher Burges",
        url="https://ossci-datasets.s3.amazonaws.com/mnist/",
        sha256={
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
        pack=_zip_files,
    ),
    "fashion-mnist": Source(
        credit="Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research",
        url="https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        sha256={
            "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        },
        pack=_zip_files,
    ),
    "cifar-10": Source(
        credit="CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton",
        url="https://www.cs.toronto.edu/~kriz/",
        # The binary version, because the Python one is pickled.
        sha256={"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
        pack=_cifar_to_npz,
    ),
}


def find_source(name: str) -> str:
    """The key in `SOURCES`, for which CIFAR10 and fashion_mnist will do."""
    for key in SOURCES:
        if key.replace("-", "") == name.lower().replace("-", "").replace("_", ""):
            return key
    raise NotFound(f"{name!r} is not one of the datasets that can be fetched: {', '.join(SOURCES)}.")


def fetch(key: str, target: Path, mirror: str | None, progress_bar: ProgressBar) -> None:
    """Writes the file to upload. Downloads that passed their checksum are cached."""
    source = SOURCES[key]
    base = (mirror or source.url).rstrip("/")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "normlab", "datasets", key)
    files = [
        _retrieve(f"{base}/{name}", sha256, cache / name, progress_bar)
        for name, sha256 in source.sha256.items()
    ]
    source.pack(files, target)


def _retrieve(url: str, sha256: str, path: Path, progress_bar: ProgressBar) -> Path:
    if path.is_file() and _sha256_of(path) == sha256:
        return path
    mismatch = Unavailable(f"{url} does not match its checksum, and was discarded.")
    try:
        with replacing(path) as partial:
            is_gzipped = _download(url, partial, progress_bar(f"Downloading {path.name}"))
            # Some servers say this of any .gz file, and others because they have compressed it a second time.
            if is_gzipped and _sha256_of(partial) != sha256:
                _gunzip(partial)
            if _sha256_of(partial) != sha256:
                raise mismatch
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = str(error).partition("\n")[0]
        raise Unavailable(f"Cannot download {url}: {cause}. --mirror names another place.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise mismatch from None
    return path


def _download(url: str, path: Path, progress: AbstractContextManager[Callable[[int, int], None]]) -> bool:
    """Whether the server says that it compressed the file."""
    # Google Cloud Storage unpacks a .gz file for a client that does not accept gzip.
    headers = {"Accept-Encoding": "gzip"}
    with (
        progress as on_progress,
        httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=30) as response,
        path.open("wb") as file,
    ):
        for block in response.raise_for_status().iter_raw():
            file.write(block)
            on_progress(response.num_bytes_downloaded, int(response.headers.get("content-length", 0)))
    return "gzip" in response.headers.get("content-encoding", "")


def _sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _gunzip(path: Path) -> None:
    with gzip.open(path) as packed:
        path.unlink()
        with path.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
