"""`normlab predict` and `normlab generate`: new data or a prompt through a run's model."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from normlab.cli import reading_options as reading
from normlab.cli.remote import RunOrName, Url, connect
from normlab.cli.terminal import (
    complain,
    print_csv,
    print_json,
    print_table,
    progress_bar,
    say,
    transfer_bar,
    warn,
)

if TYPE_CHECKING:
    from normlab.client import Client
    from normlab.records import PredictionSummary
    from normlab.schema.answers import Prediction

app = typer.Typer()

Ref = Annotated[
    str | None,
    typer.Option(help="best, last, recalibrated, adapted or a step. Default: the recommended one."),
]


@app.command()
def predict(
    run_id: RunOrName,
    data: Annotated[
        list[Path],
        typer.Argument(
            metavar="DATA...",
            exists=True,
            help="A table, text, a .ts, an .npz, a zip or folder, or image files.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="A .csv or .jsonl. The default is to print CSV."),
    ] = None,
    ref: Ref = None,
    sheet: reading.Sheet = None,
    missing: reading.Missing = None,
    encoding: reading.Encoding = None,
    delimiter: reading.Delimiter = None,
    decimal: reading.Decimal = None,
    date_order: reading.DateOrder = None,
    header: reading.Header = None,
    channels: reading.Channels = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --output, print the scores as JSON.")] = False,
    url: Url = None,
) -> None:
    """Predict for new data, and score it if it has labels. It is read as the run's dataset was."""
    from normlab.client.predicting import outcome_of
    from normlab.predictions.results import format_of

    if as_json and output is None:
        raise typer.BadParameter("--json needs --output, for the rows")
    if output and output.exists() and any(map(output.samefile, data)):
        raise typer.BadParameter("--output would overwrite the data")
    client = connect(url)
    with transfer_bar("Uploading") as on_progress:
        started = client.start_prediction(
            run_id,
            data if len(data) > 1 else data[0],
            ref=ref,
            format=format_of(output) if output else "csv",
            on_progress=on_progress,
            sheet=sheet,
            missing=missing,
            encoding=encoding,
            delimiter=delimiter,
            decimal=decimal,
            date_order=date_order,
            header=header,
            channels=channels,
        )
    prediction = _follow(client, started)
    summary, _ = outcome_of(prediction)
    if output is None:
        _print_rows(client, prediction)
    else:
        with transfer_bar("Downloading") as on_progress:
            client.download_prediction(prediction.id, output, on_progress=on_progress)
    for warning in summary.warnings:
        warn(warning)
    if as_json:
        print_json(prediction)
    else:
        _print_summary(prediction, summary, output)


@app.command()
def generate(
    run_id: RunOrName,
    prompt: Annotated[str, typer.Argument(help="The text to continue. Default: a new line.")] = "",
    length: Annotated[int | None, typer.Option(help="How many characters to add. Default: 500.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Lower is more predictable, and 0 the likeliest. Default: 0.8.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="Draw among so many of the likeliest characters.")] = None,
    seed: Annotated[int | None, typer.Option(help="Gives the same text again. Default: a new one.")] = None,
    ref: Ref = None,
    url: Url = None,
) -> None:
    """Continue a prompt with a run that was trained on text."""
    options = {"length": length, "temperature": temperature, "top_k": top_k, "seed": seed}
    say(connect(url).generate(run_id, prompt, ref=ref, **options))


def _follow(client: "Client", started: "Prediction") -> "Prediction":
    from rich.progress import TaskProgressColumn, TimeElapsedColumn

    from normlab.errors import NormlabError

    if started.waiting_for:
        complain(started.waiting_for)
    with progress_bar(TaskProgressColumn(), TimeElapsedColumn()) as bar:
        task = bar.add_task("", total=None)

        def show(now: "Prediction") -> None:
            counted = f"{now.rows_done:,} of {now.rows:,} rows" if now.rows else "reading the data"
            description = counted if now.status == "running" else now.status
            bar.update(task, description=description, completed=now.rows_done, total=now.rows)

        try:
            return client.wait_for_prediction(started.id, on_update=show)
        except KeyboardInterrupt:
            with suppress(NormlabError):  # It may just have finished.
                client.cancel_prediction(started.id)
            raise


def _print_rows(client: "Client", prediction: "Prediction") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        client.download_prediction(prediction.id, path := Path(scratch, "predictions.csv"))
        with path.open(encoding="utf-8", newline="") as file:
            while lines := file.readlines(2**16):
                print_csv("".join(lines))


def _print_summary(prediction: "Prediction", summary: "PredictionSummary", output: Path | None) -> None:
    """Where the rows are printed, it goes to standard error, so that they can be piped."""
    from normlab.cli.reports import counted
    from normlab.scores.metrics import metrics_in

    count = counted(summary.rows - summary.refused, "prediction")
    made = f"{count} by run {prediction.run_id}'s {prediction.ref} checkpoint"
    if summary.refused:
        made += f" (and {counted(summary.refused, 'row')} without one)"
    scored = f"Scores of the {counted(summary.scored_rows, summary.scored_unit)}"
    scored += {"row": " with a label", "window": " whose future the data has"}.get(summary.scored_unit, "")
    rows = [
        (
            metric.name,
            metric.show(summary.scores[metric.name]),
            metric.show(summary.baseline.get(metric.name)),
        )
        for metric in metrics_in(summary.scores)
    ]
    if output is None:
        listed = ", ".join(f"{name} {score} (baseline {baseline})" for name, score, baseline in rows)
        complain(f"{made}. {scored}: {listed}." if rows else f"{made}.")
        return
    say(f"Wrote {made} to {output}.")
    if rows:
        say(f"\n{scored}:")
        print_table(("score", "model", "baseline"), rows)
