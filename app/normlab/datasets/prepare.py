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
from normlab.datasets.options import FORECAST_OPTIONS, DatasetOptions
from normlab.datasets.series.reader import read_series
from normlab.datasets.series.writer import write_series
from normlab.datasets.signals.reader import holds_signals, read_signals
from normlab.datasets.tables.bundle import choose_tables
from normlab.datasets.tables.reader import TableFile, load_tables, read_table
from normlab.datasets.text import is_prose, open_corpus, write_text
from normlab.datasets.uploads import ACCEPTED, SingleFile, open_upload, table_files
from normlab.datasets.writer import Samples, write_dataset
from normlab.errors import Fault, Invalid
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
    _check_task(options)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Scratch(Path(name), limits or Limits())
        with open_upload(source, scratch, is_text=options.task == "text") as upload:
            manifest = _prepare(upload, options, scratch.folder / "prepared", scratch)
        shutil.copytree(scratch.folder / "prepared", folder, copy_function=shutil.move, dirs_exist_ok=True)
    return manifest


def _check_task(options: DatasetOptions) -> None:
    if options.task == "forecast" and not options.horizon:
        raise Invalid.at("horizon", "Set `horizon` to the number of steps to forecast.")
    for name in FORECAST_OPTIONS:
        tasks = ("forecast", "text") if name == "shares" else ("forecast",)
        if getattr(options, name) and options.task not in tasks:
            raise Invalid.at(name, f"`{name}` needs `task` set to {' or '.join(tasks)}.")


def _prepare(upload: SingleFile | Files, options: DatasetOptions, folder: Path, scratch: Scratch) -> Manifest:
    task = options.task
    if isinstance(upload, SingleFile) and upload.kind != "table":
        raise Invalid.at("file", f"This is {NO_DATASET[upload.kind]}. {ACCEPTED}")
    if task == "text":
        return write_text(open_corpus(upload, options.encoding), options, folder, scratch.limits)
    if task == "forecast":
        tables, warnings = _tables(upload, "A forecast needs a table, with a row for each time.")
        series = read_series(load_tables(tables, options, scratch), options)
        series.warnings.extend(warnings)
        return write_series(series, options, folder, scratch.limits)
    options = options.model_copy(update={"task": task and TASKS[task].reads_labels_as})
    samples = _read(upload, options, scratch)
    if options.kind not in (None, samples.kind):
        raise Invalid.at("kind", f"The upload holds {samples.kind}s, so `kind` cannot be {options.kind}.")
    return write_dataset(samples, folder, scratch.limits, options.seed, task)


def _read(upload: SingleFile | Files, options: DatasetOptions, scratch: Scratch) -> Samples:
    if isinstance(upload, Files):
        names = upload.names
        if npz.holds_samples(upload) or (names and all(name.endswith(".npy") for name in names)):
            return npz.read_npz(upload, options)
        if any(map(idx.is_idx_name, names)):
            return idx.read_idx(upload, options)
        if images := sum(map(is_image_name, names)):
            try:
                return read_images(upload, options)
            except NoLabels:
                if images > MOST_ILLUSTRATIONS or not choose_tables(names):
                    raise
    tables, warnings = _tables(upload, ACCEPTED)
    if holds_signals(tables[0], options):
        return read_signals(tables, options, scratch).with_warnings(warnings)
    may_be_text = not (options.label or options.task) and is_prose(tables[0].path)
    try:
        loaded = load_tables(tables, options, scratch)
        if may_be_text and not loaded.reading.has_header:
            raise Invalid.at(
                "label", "If it is a table, set `label` to the position of the column to predict."
            )
    except Invalid as error:
        advice = Fault(place="task", message="This looks like prose. To learn from it, set `task` to text.")
        raise Invalid([*[advice] * may_be_text, *error.faults]) from None
    return read_table(loaded, options).with_warnings(warnings)


def _tables(upload: SingleFile | Files, wanted: str) -> tuple[list[TableFile], list[str]]:
    """Also the warning about the other files."""
    if isinstance(upload, SingleFile):
        return [TableFile(upload.path)], []
    if not (tables := choose_tables(upload.names)):
        raise Invalid.at("file", f"The archive holds {some_of(upload.names) or 'no files'}. {wanted}")
    return table_files(upload, tables), left_out(
        "files", [each for each in upload.names if each not in tables]
    )
