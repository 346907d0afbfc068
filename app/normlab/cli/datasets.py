"""`normlab datasets`: add, fetch, list and delete."""

import itertools
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from normlab.cli import reading_options as reading
from normlab.cli.naming import name_after, require_free
from normlab.cli.remote import AsJson, Before, Owner, Since, Url, Yes, connect
from normlab.cli.terminal import print_json, print_listing, print_table, say, transfer_bar, warn

if TYPE_CHECKING:
    from normlab.client import Client
    from normlab.datasets.description import Dataset

app = typer.Typer(
    name="datasets", help="Add, fetch, list, download and delete datasets.", no_args_is_help=True
)

MOST_ROWS_SHOWN = 40
MOST_CHARACTERS_SHOWN = 200

Seed = Annotated[
    int | None, typer.Option(min=0, help="Picks the rows of the splits that the data does not give.")
]


@app.command()
def add(
    path: Annotated[
        Path | None,
        typer.Argument(
            exists=True, help="A table, text, a .ts, an .npz, or a zip or folder of these or of images."
        ),
    ] = None,
    like: Annotated[
        str | None,
        typer.Option(help="In place of a file: read this dataset's table again, with its options and these."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What specs will call it. Default: the file's name.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(help="The column to predict: its name, or its position from 1 (-1 is last).")
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(help="classification, regression, text or forecast. Default: as the label suggests."),
    ] = None,
    kind: Annotated[
        Literal["table", "image", "signal"] | None,
        typer.Option(help="What an array or a table holds. Default: as the data suggests."),
    ] = None,
    horizon: Annotated[int | None, typer.Option(help="How many steps ahead to forecast.")] = None,
    lookback: Annotated[
        int | None, typer.Option(help="How many steps a forecast goes by. Default: three horizons or more.")
    ] = None,
    season: Annotated[
        int | None, typer.Option(help="After how many steps a series repeats. Default: as its times suggest.")
    ] = None,
    shares: Annotated[
        str | None, typer.Option(help="For text and forecasts: train, val and test, such as 80/10/10.")
    ] = None,
    sheet: reading.Sheet = None,
    ignore: Annotated[list[str] | None, typer.Option(help="A column to leave out. Repeatable.")] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            help="A column to take as it is, though it looks like an identifier or a leak. Repeatable."
        ),
    ] = None,
    split: Annotated[
        Literal["random", "group", "time"] | None,
        typer.Option(help="How rows are held out. Default: as the table suggests."),
    ] = None,
    group: Annotated[
        str | None, typer.Option(help="The column whose rows stay in one split, or that names each series.")
    ] = None,
    time: Annotated[str | None, typer.Option(help="The column whose latest rows are held out.")] = None,
    categorical: Annotated[
        list[str] | None, typer.Option(help="A column of categories that look like numbers. Repeatable.")
    ] = None,
    missing: reading.Missing = None,
    encoding: reading.Encoding = None,
    delimiter: reading.Delimiter = None,
    decimal: reading.Decimal = None,
    date_order: reading.DateOrder = None,
    header: reading.Header = None,
    channels: reading.Channels = None,
    image_size: Annotated[
        int | None, typer.Option(help="Store image files as squares of this side. Default: their own shape.")
    ] = None,
    fit: Annotated[
        Literal["stretch", "crop", "pad"] | None,
        typer.Option(help="How an image of another shape is fitted. Default: pad."),
    ] = None,
    seed: Seed = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Upload your own data. Only an ambiguous file needs more options than --label."""
    options: dict[str, Any] = {
        "label": label,
        "task": task,
        "kind": kind,
        "horizon": horizon,
        "lookback": lookback,
        "season": season,
        "shares": shares,
        "ignore": ignore,
        "keep": keep,
        "categorical": categorical,
        "split": split,
        "group": group,
        "time": time,
        "seed": seed,
        "sheet": sheet,
        "missing": missing,
        "encoding": encoding,
        "delimiter": delimiter,
        "header": header,
        "decimal": decimal,
        "date_order": date_order,
        "channels": channels,
        "image_size": image_size,
        "fit": fit,
    }
    client = connect(url)
    if like and not path:
        show_dataset(client.revise_dataset(like, name or next_name(client, like), **options), as_json)
        return
    if like or not path:
        raise typer.BadParameter("give either a file or --like")
    name = name or name_after(path)
    require_free(client.dataset, "dataset", name)
    with packed(path) as file:
        dataset = upload(client, file, name, **options)
    show_dataset(dataset, as_json)


@app.command()
def fetch(
    source: Annotated[str, typer.Argument(help="mnist, fashion-mnist or cifar-10.")],
    name: Annotated[str | None, typer.Option(help="What specs will call it. Default: as above.")] = None,
    mirror: Annotated[str | None, typer.Option(help="The URL of another folder with the same files.")] = None,
    seed: Seed = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Download a well-known dataset, verify its checksums, and upload it."""
    from normlab.datasets import public

    client, key = connect(url), public.find_source(source)
    require_free(client.dataset, "dataset", name or key)
    with tempfile.TemporaryDirectory() as scratch:
        public.fetch(key, Path(scratch, key), mirror, transfer_bar)
        dataset = upload(client, Path(scratch, key), name or key, seed=seed)
    show_dataset(dataset, as_json)
    if not as_json:
        say(f"\n{public.SOURCES[key].credit}.")


@app.command("list")
def list_datasets(
    owner: Owner = None, since: Since = None, before: Before = None, as_json: AsJson = False, url: Url = None
) -> None:
    """List the datasets."""
    datasets = connect(url).datasets(owner=owner, since=since, before=before)
    if as_json:
        print_json(datasets)
        return
    rows = [
        (
            each.name,
            each.kind,
            "×".join(map(str, each.shape)),
            len(each.classes) or each.task,
            *each.splits.model_dump().values(),
        )
        for each in datasets
    ]
    print_listing(("name", "kind", "shape", "classes", "train", "val", "test"), rows, datasets)


@app.command()
def show(name: str, as_json: AsJson = False, url: Url = None) -> None:
    """Show a dataset's splits, classes or target, columns, and what was decided about them."""
    show_dataset(connect(url).dataset(name), as_json)


@app.command()
def download(
    name: str,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", file_okay=False, help="A folder. Default: NAME-splits.")
    ] = None,
    url: Url = None,
) -> None:
    """Save train, val and test as a model gets them, to try another tool on the same samples."""
    from normlab.datasets.format import SPLITS

    client = connect(url)
    dataset = client.dataset(name)
    folder, suffix = output or Path(f"{dataset.name}-splits"), dataset.export_suffix
    folder.mkdir(parents=True, exist_ok=True)
    for split in SPLITS:
        say(f"Saved {client.download_split(name, split, folder / f'{split}.{suffix}')}")


@app.command()
def delete(name: str, yes: Yes = False, url: Url = None) -> None:
    """Delete a dataset that no run uses."""
    if not yes:
        typer.confirm(f"Delete the dataset {name!r}?", abort=True)
    connect(url).delete_dataset(name)
    say(f"Deleted {name}.")


def next_name(client: "Client", name: str) -> str:
    taken = {dataset.name for dataset in client.datasets()}
    return next(each for n in itertools.count(2) if (each := f"{name[:90]}-{n}") not in taken)


@contextmanager
def packed(path: Path) -> Iterator[Path]:
    """A file itself, or a folder as a temporary zip."""
    from normlab.datasets.packing import zip_folder

    if not path.is_dir():
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        with transfer_bar("Packing") as on_progress:
            zip_folder(path, archive := Path(scratch, "folder.zip"), on_progress)
        yield archive


def upload(client: "Client", path: Path, name: str, **options: Any) -> "Dataset":
    with transfer_bar("Uploading and preparing") as on_progress:
        return client.add_dataset(path, name, on_progress=on_progress, **options)


def show_dataset(dataset: "Dataset", as_json: bool) -> None:
    if as_json:
        print_json(dataset)
        return
    splits = dataset.splits
    say(
        f"{dataset.name}: {splits.train + splits.val + splits.test:,} {dataset.samples} "
        f"(train {splits.train:,}, val {splits.val:,}, test {splits.test:,})"
    )
    if target := dataset.target:
        say(
            f"{'Forecast' if dataset.horizon else 'Regression'} of {dataset.label or 'y'}: "
            f"from {target.min:.6g} to {target.max:.6g} in train, "
            f"with mean {target.mean:.6g} and standard deviation {target.std:.6g}"
        )
    elif dataset.kind == "text":
        say(f"Characters: {''.join(dataset.classes[:MOST_CHARACTERS_SHOWN])!r}")
    else:
        _print_first_rows((dataset.label or "class", "rows"), list(dataset.class_counts.items()))
    if dataset.columns:
        rows = [
            (each.name, f"categories ({each.width})" if each.categories else each.meaning, each.missing)
            for each in dataset.columns
        ]
        _print_first_rows(("column", "type", "missing"), list(rows))
    if dataset.decisions:
        say("\nWhat was decided:")
        for decision in dataset.decisions:
            say(f"- {decision}")
        if dataset.keeps_upload:
            say(
                f"To decide otherwise: normlab datasets add --like {shlex.quote(dataset.name)} --OPTION VALUE"
            )
    for warning in dataset.warnings:
        warn(warning)


def _print_first_rows(header: tuple[str, ...], rows: list[tuple[object, ...]]) -> None:
    say()
    print_table(header, rows[:MOST_ROWS_SHOWN])
    if len(rows) > MOST_ROWS_SHOWN:
        say(f"… and {len(rows) - MOST_ROWS_SHOWN:,} more; --json lists all.")
