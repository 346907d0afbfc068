import functools
import gzip
import hashlib
import io
import tarfile
import threading
from contextlib import nullcontext
from dataclasses import replace
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from normlab.datasets import public
from normlab.errors import NotFound, Unavailable
from tests.datasets.prepared import from_file, idx

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 3, 32, 32), np.uint8)
Y = np.arange(8, dtype=np.uint8) % 2


class Site(SimpleHTTPRequestHandler):
    content_encoding = None

    def end_headers(self):
        if self.content_encoding:
            self.send_header("Content-Encoding", self.content_encoding)
        super().end_headers()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves files on loopback, in place of every source's own site, and returns their folder."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    server = HTTPServer(("127.0.0.1", 0), functools.partial(Site, directory=site))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    for key, source in public.SOURCES.items():
        monkeypatch.setitem(
            public.SOURCES, key, replace(source, url=f"http://127.0.0.1:{server.server_port}")
        )

    def serve(key, content_of):
        files = {name: content_of(name) for name in public.SOURCES[key].sha256}
        for name, content in files.items():
            (site / name).write_bytes(content)
        sha256 = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        public.SOURCES[key] = replace(public.SOURCES[key], sha256=sha256)
        return site

    yield serve
    server.shutdown()
    server.server_close()


def fetch(key, tmp_path):
    public.fetch(key, tmp_path / "upload", None, lambda _: nullcontext(lambda done, total: None))
    return from_file(tmp_path / "prepared", tmp_path / "upload")


def idx_file(name):
    return gzip.compress(idx(PIXELS[:, 0] if "images" in name else Y))


def cifar_archive(_):
    batch = np.column_stack([Y, PIXELS.reshape(8, -1)]).tobytes()
    files = {f"data_batch_{n}.bin": batch for n in range(1, 6)}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in (files | {"test_batch.bin": batch, "batches.meta.txt": b"ant\nbee\n\n"}).items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_idx_files_are_downloaded_once(publish, tmp_path):
    site = publish("mnist", idx_file)
    np.testing.assert_array_equal(fetch("mnist", tmp_path).test.x, PIXELS[:, :1])
    for file in site.iterdir():
        file.unlink()
    assert fetch("mnist", tmp_path).test.y.tolist() == Y.tolist()


@pytest.mark.parametrize("compressed_again", [False, True])
def test_a_mirror_may_send_gz_files_with_a_content_encoding(publish, tmp_path, monkeypatch, compressed_again):
    site = publish("mnist", idx_file)
    monkeypatch.setattr(Site, "content_encoding", "gzip")
    for file in site.iterdir() if compressed_again else ():
        file.write_bytes(gzip.compress(file.read_bytes()))
    assert fetch("mnist", tmp_path).test.y.tolist() == Y.tolist()


@pytest.mark.parametrize(
    "content",
    [b"not gzip", gzip.compress(b"changed"), gzip.compress(b"cut off")[:-9]],
    ids=["plain", "changed", "cut off"],
)
def test_a_wrong_file_with_a_content_encoding_fails_its_checksum(publish, tmp_path, monkeypatch, content):
    (publish("cifar-10", cifar_archive) / "cifar-10-binary.tar.gz").write_bytes(content)
    monkeypatch.setattr(Site, "content_encoding", "gzip")
    with pytest.raises(Unavailable, match="does not match its checksum"):
        fetch("cifar-10", tmp_path)


def test_cifar(publish, tmp_path):
    publish("cifar-10", cifar_archive)
    dataset = fetch(public.find_source("CIFAR10"), tmp_path)
    assert dataset.manifest.class_counts == {"ant": 24, "bee": 24}
    np.testing.assert_array_equal(dataset.test.x, PIXELS)


def test_a_changed_or_absent_file_is_refused_and_not_cached(publish, tmp_path):
    file = publish("cifar-10", cifar_archive) / "cifar-10-binary.tar.gz"
    file.write_bytes(b"changed")
    with pytest.raises(Unavailable, match="does not match its checksum"):
        fetch("cifar-10", tmp_path)
    file.unlink()
    with pytest.raises(Unavailable, match="404"):
        fetch("cifar-10", tmp_path)
    assert not any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
    with pytest.raises(NotFound, match="mnist, fashion-mnist, cifar-10"):
        public.find_source("imagenet")


def test_the_command_uploads_what_it_fetched(publish, normlab):
    publish("fashion-mnist", idx_file)
    assert "fetched: 16 images of 1×32×32" in normlab("fetch", "fashion_mnist", "--name", "fetched")
    normlab("delete", "fetched", "--yes")
