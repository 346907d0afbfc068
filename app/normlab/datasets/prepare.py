"""Hands an upload to its reader, and prepares a dataset's folder from it."""

import shutil
import tempfile
from pathlib import Path

from normlab.datasets import idx, npz
from normlab.datasets.archive import Files, Scratch
from normlab.datasets.format import Manifest
from normlab.datasets.images.pixels import is_image_name
from normlab.datasets.images.reader import NoLabels, read_images
from normlab.datasets.names import left_out, some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.tables.bundle import choose_tables
from normlab.datasets.tables.reader import TableFile, read_tables
from normlab.datasets.uploads import ACCEPTED, SingleFile, open_upload, table_files
from normlab.datasets.writer import Samples, write_dataset
from normlab.errors import Invalid
from normlab.limits import Limits
from normlab.spec.tasks import TASKS

NO_DATASET = {
    "npy": "a single array, without labels",
    "idx": "a single IDX file, without its partner",
    "image": "a single image",
}
MOST_ILLUSTRATIONS = 9


def prepare_file(
    source: Path, folder: Path, options: DatasetOptions | None = None, limits: Limits | None = None
) -> Manifest:
    """Creates `folder`, unless the file is refused."""
    options = options or DatasetOptions()
    task = options.task
    options = options.model_copy(update={"task": task and TASKS[task].reads_labels_as})
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Scratch(Path(name), limits or Limits())
        with open_upload(source, scratch) as upload:
            samples = _read(upload, options, scratch)
            manifest = write_dataset(samples, scratch.folder / "prepared", scratch.limits, options.seed, task)
        shutil.copytree(scratch.folder / "prepared", folder, copy_function=shutil.move, dirs_exist_ok=True)
    return manifest


def _read(upload: SingleFile | Files, options: DatasetOptions, scratch: Scratch) -> Samples:
    if isinstance(upload, Files):
        return _read_files(upload, options)
    if upload.kind != "table":
        raise Invalid.at("file", f"This is {NO_DATASET[upload.kind]}. {ACCEPTED}")
    return read_tables([TableFile(upload.path)], options, scratch)


def _read_files(files: Files, options: DatasetOptions) -> Samples:
    names = files.names
    if npz.holds_samples(files) or (names and all(name.endswith(".npy") for name in names)):
        return npz.read_npz(files, options)
    if any(map(idx.is_idx_name, names)):
        return idx.read_idx(files, options)
    if images := sum(map(is_image_name, names)):
        try:
            return read_images(files, options)
        except NoLabels:
            if images > MOST_ILLUSTRATIONS or not choose_tables(names):
                raise
    if tables := choose_tables(names):
        samples = read_tables(table_files(files, tables), options, files.scratch)
        return samples.with_warnings(left_out("files", [name for name in names if name not in tables]))
    raise Invalid.at("file", f"The archive holds {some_of(names) or 'no files'}. {ACCEPTED}")
