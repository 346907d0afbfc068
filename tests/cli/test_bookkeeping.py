"""Names, tags and notes, and answers as tables."""

import csv
import io
import uuid

import pytest

from tests.support.specs import tiny_spec
from tests.support.tracked import LAYER, SUCCEEDED, Reporter, progress


@pytest.fixture
def tracked(idle, guarded_service):
    """An experiment of two runs, which differ in `lr`."""
    name = uuid.uuid4().hex
    for lr, accuracy in [(0.1, 0.5), (-0.2, 0.75)]:
        run = Reporter(guarded_service.api, name, parameters={"lr": lr, "net": {"kind": "=1+1<i>"}})
        statistics = {"kind": "statistics", "step": 2, "layers": [LAYER]}
        run.send(progress({"val/accuracy": {1: 0.25, 2: accuracy}}), statistics, SUCCEEDED)
    return idle.experiment(run.run()["experiment_id"])


def test_edit_and_filter(normlab, idle, tracked):
    first, second = (run.id for run in tracked.runs)
    normlab("edit", first, second, "--tag", tracked.name, "--tag", "old")
    shown = normlab("edit", first, "--name", "baseline", "--untag", tracked.name, "--notes", "a note").out
    normlab("edit", "--experiment", tracked.id, "--name", f"new {tracked.name}")

    assert shown == f"Run {first}: baseline; tags old\n  a note\n"
    assert [run.id for run in idle.runs(tag=tracked.name)] == [second]
    assert f"new {tracked.name}" in normlab("experiments", "--tag", tracked.name).out
    assert "baseline" in normlab("runs", "--tag", "old").out
    assert idle.update_run(first, tags="one tag").tags == ["one tag"]


def test_runs_as_csv_are_the_same_from_the_command_and_the_route(normlab, guarded_service, tracked):
    tracked_only = {"experiment": tracked.id, "format": "csv"}
    guarded_service.api.patch(f"/runs/{tracked.runs[1].id}", json={"notes": '@a,"b"\nc'})

    rows = list(csv.DictReader(io.StringIO(normlab("runs", "--experiment", tracked.id, "--csv").out)))

    assert rows == list(
        csv.DictReader(io.StringIO(guarded_service.api.get("/runs", params=tracked_only).text))
    )
    assert [(row["parameters.lr"], row["score"]) for row in rows] == [("-0.2", "0.75"), ("0.1", "0.5")]
    assert rows[0]["notes"] == '\'@a,"b"\nc'
    assert rows[0]["parameters.net.kind"] == "'=1+1<i>"


def test_answers_turn_into_dataframes(normlab, idle, tracked):
    run_id = tracked.runs[0].id

    assert idle.runs(experiment=tracked.id).to_dataframe()["score"].tolist() == [0.75, 0.5]
    assert tracked.to_dataframe()["parameters.lr"].tolist() == [0.1, -0.2]
    assert idle.experiments(search=tracked.name).to_dataframe()["id"].tolist() == [tracked.id]
    assert idle.summary(tracked.id).to_dataframe()[["rank", "lr"]].values.tolist() == [[1, -0.2], [2, 0.1]]
    assert idle.metrics(run_id).to_dataframe()["value"].tolist() == [0.25, 0.5]
    assert idle.statistics(run_id, "bn").to_dataframe()["running_var"].tolist() == [1, 2]
    curves = idle.curves(experiment=tracked.id).to_dataframe()
    assert curves.pivot(index="step", columns="run_id", values="value").loc[2].tolist() == [0.5, 0.75]
    assert normlab("curves", run_id).out.splitlines()[:2] == [
        "run_id,name,step,value",
        f"{run_id},val/accuracy,1,0.25",
    ]


def test_a_notebook_gets_short_tables_with_text_as_text(idle, tracked):
    large = idle.submit(tiny_spec(seeds=list(range(60))))
    idle.delete_experiment(large.id)

    assert len(repr(large)) < 200
    assert large._repr_html_().count("<tr>") == 51
    for answer in (tracked, tracked.runs[0], idle.summary(tracked.id), idle.runs(experiment=tracked.id)):
        assert "<table>" in answer._repr_html_()
        assert "1+1&lt;i&gt;" in answer._repr_html_()
