"""Writes one exported graph with one set of weights after another."""

import io
import json

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader, PT2ArchiveWriter
from torch.export.pt2_archive.constants import WEIGHTS_CONFIG_FILENAME_FORMAT, WEIGHTS_DIR


class Pt2Writer:
    """`torch.export.save` takes 62 ms for a convnet, and this 0.4 ms (`benchmarks.stock_parts`)."""

    def __init__(self, program: ExportedProgram, saved: bytes) -> None:
        """Raises unless `saved`, from `torch.export.save`, holds each weight as its plain bytes."""
        archive = PT2ArchiveReader(io.BytesIO(saved))
        config = json.loads(archive.read_bytes(WEIGHTS_CONFIG_FILENAME_FORMAT.format("model")))["config"]
        self._weights = {
            WEIGHTS_DIR + entry["path_name"]: program.state_dict[key] for key, entry in config.items()
        }
        if config.keys() != program.state_dict.keys() or any(
            archive.read_bytes(name) != _storage_bytes(tensor) for name, tensor in self._weights.items()
        ):
            raise ValueError("the archive stores its weights in an unknown way")
        self._other_records = {
            name: archive.read_bytes(name)
            for name in archive.get_file_names()
            if name not in self._weights and not name.startswith(".data/")  # The writer adds those itself.
        }

    def write(self) -> bytes:
        """With the weights as they are now. Given a path, PyTorch would not say that the disk is full."""
        content = io.BytesIO()
        with PT2ArchiveWriter(content) as archive:
            for name, record in self._other_records.items():
                archive.write_bytes(name, record)
            for name, tensor in self._weights.items():
                archive.write_bytes(name, _storage_bytes(tensor))
        return content.getvalue()


def _storage_bytes(tensor: Tensor) -> bytes:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().tobytes()
