"""What comes out, through `normlab.load` and through a worker alike."""

import csv
import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics

import normlab
from normlab.errors import Invalid
from tests.cli.conftest import normlab as command  # noqa: F401
from tests.predictions import conftest
from tests.support.tables import loan_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROW = {"income": "$2,100.00", "share": "92%", "city": "Lima", "joined": "01/02/2023"}


def test_the_test_split_gets_the_scores_that_the_run_reported(predict, trained):
    found, results = predict(trained, trained.test_file), trained.run.results

    assert found.scores == pytest.approx(results.scores.test, rel=1e-5)
    assert found.summary.scored_rows == len(found)
    assert (
        trained.run.metric.gain(found.summary.baseline[trained.run.metric.name], trained.run.test_score) > 0
    )


def test_the_rows_themselves_give_those_scores(predict, defaults, losses, pictures):
    rows, found = pd.read_csv(defaults.test_file), predict(defaults, defaults.test_file)
    reported = defaults.run.results.scores.test
    assert list(found.columns) == ["id", "prediction", "probability_no", "probability_yes", "prediction_note"]
    assert found["id"] == rows["id"].tolist()
    assert metrics.accuracy_score(rows["default"], found["prediction"]) == reported["accuracy"]
    auc = metrics.roc_auc_score(rows["default"], found["probability_yes"])
    assert auc == pytest.approx(reported["auc"])

    rows, found = pd.read_csv(losses.test_file), predict(losses, losses.test_file)
    assert list(found.columns) == ["id", "prediction", "prediction_note"]
    assert metrics.root_mean_squared_error(rows["loss"], found["prediction"]) == pytest.approx(
        losses.run.test_score, rel=1e-5
    )

    hits = [row["file"].startswith(row["prediction"]) for row in predict(pictures, pictures.test_file)]
    assert np.mean(hits) == pictures.run.test_score


def test_a_table_gives_the_same_in_every_form(predict, defaults, tmp_path):
    expected = predict(defaults, defaults.test_file)["probability_yes"]
    frame = pd.read_csv(defaults.test_file).drop(columns="default").iloc[:, ::-1]
    frame.to_excel(tmp_path / "new.xlsx", index=False)
    parsed = frame.assign(
        income=frame["income"].str.replace("[$,]", "", regex=True).astype(float),
        joined=pd.to_datetime(frame["joined"], dayfirst=True),
    )

    for data in (frame, parsed, frame.set_index("id"), frame.to_dict("records"), tmp_path / "new.xlsx"):
        found = predict(defaults, data)
        assert found["probability_yes"] == pytest.approx(expected, abs=1e-6)
        assert (found["id"][-1], found.scores) == ("L1-199", {})


def test_images_keep_the_order_that_they_are_given_in(predict, pictures):
    by_name = {row["file"]: row for row in predict(pictures, pictures.test_file)}
    names = [*sorted(by_name, reverse=True)[::7], min(by_name), min(by_name)]
    paths, expected = [pictures.test_file / name for name in names], [by_name[name] for name in names]
    opened = [Image.open(path).copy() for path in paths]

    assert predict(pictures, paths)["file"] == list(map(str, paths))
    for data in (paths, opened, np.stack(opened)):
        found = predict(pictures, data)
        assert found["probability_two"] == pytest.approx(
            [row["probability_two"] for row in expected], abs=1e-5
        )
    assert predict(pictures, paths[0])["file"] == [paths[0].name]


def test_cells_that_the_model_cannot_use_are_counted_and_warned_of(predict, defaults):
    rows = [ROW | {"city": "Rome"}, ROW | {"city": "Bern", "income": "much"}, ROW | {"city": None}]
    with pytest.warns(UserWarning, match="does not know|no prediction") as warned:
        found = predict(defaults, rows)

    assert (found.summary.unseen, found.summary.unreadable) == ({"city": 2}, {"income": 1})
    assert [str(each.message) for each in warned] == found.warnings
    assert {each.filename for each in warned} == {conftest.__file__}
    assert found[0]["probability_yes"] == pytest.approx(found[2]["probability_yes"])
    assert found[1] == dict.fromkeys(found[1]) | {
        "prediction_note": "income: much cannot be read as a number in $"
    }
    assert (found.summary.refused, [bool(note) for note in found["prediction_note"]]) == (
        1,
        [True, True, False],
    )


def test_reading_options_override_those_of_the_upload(predict, defaults):
    found = predict(defaults, [ROW | {"income": "-999"}, ROW | {"income": ""}], missing=["-999"])
    assert found[0] == pytest.approx(found[1])
    with pytest.raises(Invalid, match="decimals"):
        predict(defaults, ROW, decimals="comma")


def test_a_column_named_like_the_output_is_carried_beside_it(predict, defaults):
    (row,) = predict(defaults, ROW | {"prediction": "old", "input_prediction": "older"})
    assert (row["prediction"], row["input_prediction"], row["input_input_prediction"]) == (
        "yes",
        "old",
        "older",
    )


def test_a_row_in_another_unit_is_neither_predicted_nor_scored(predict, losses):
    with pytest.warns(UserWarning, match="'income' has values far beyond the dataset's"):
        found = predict(losses, [ROW | {"income": 210_000, "loss": 1}, ROW | {"loss": 2}])
    assert found["prediction"][0] is None
    assert found.scores["mae"] == pytest.approx(found["prediction"][1] - 2)


def test_a_row_whose_output_is_not_finite_has_no_prediction(losses):
    model = normlab.load(losses.folder)
    next(model.module.parameters()).data.fill_(float("nan"))
    with pytest.warns(UserWarning, match="1 of 1 rows are neither predicted nor scored"):
        assert model.predict(ROW)["prediction"] == [None]


def test_a_downloaded_model_needs_nothing_that_windows_lacks(defaults, tmp_path):
    pd.read_csv(defaults.test_file).to_parquet(tmp_path / "new.parquet")
    script = """
import os, sys, torch  # PyTorch has its own build for Windows.
for name in ("pread", "preadv", "pwrite", "fork", "getuid", "symlink", "sched_getaffinity"):
    delattr(os, name)
sys.modules.update(dict.fromkeys(["fcntl", "pwd", "grp", "resource", "termios"]))
import normlab
model = normlab.load(sys.argv[1])
print(*(len(model.predict(path)) for path in sys.argv[2:]))
"""
    arguments = [defaults.folder, defaults.test_file, tmp_path / "new.parquet"]
    ran = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert ran.stdout == "200 200\n", ran.stderr


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"income": 1, "share": "2%", "joined": "2023-01-01"}], "'city'"),
        (pd.DataFrame(columns=list(ROW)), "no rows"),
        ([], "no rows"),
        (Image.new("L", (8, 8)), "one table"),
        (np.zeros((2, 9)), "N×4"),
        ("nowhere.csv", "no file or folder"),
        (3, "cannot predict from int"),
    ],
)
def test_data_that_does_not_fit_is_refused_with_the_cause(predict, defaults, data, message):
    with pytest.raises(Invalid, match=message):
        predict(defaults, data)


@pytest.mark.parametrize("order", ["{}", '["a.png", "b.png"]', "[]"])
def test_a_list_of_images_must_have_its_files(pictures, tmp_path, order):
    with zipfile.ZipFile(tmp_path / "list.zip", "w") as archive:
        archive.writestr("normlab-order.json", order)
    with pytest.raises(Invalid, match="must list a name"):
        normlab.load(pictures.folder).predict(tmp_path / "list.zip")


@pytest.mark.parametrize("by", ["loaded", "service"])
def test_a_file_has_every_row_and_no_formula(by, client, defaults, tmp_path):
    ids, model = ["=1+1", "-7", "-", 'a,"b"\nc'], normlab.load(defaults.folder)

    def write(data, name):
        if by == "loaded":
            return model.predict_to_file(data, tmp_path / name)
        return client.predict_to_file(defaults.run.id, data, tmp_path / name)

    for name in ("out.csv", "out.jsonl"):
        assert write([ROW | {"id": each} for each in ids], name).rows == 4
    with pytest.raises(Invalid, match="'city'"):
        write({"income": 1}, "out.csv")
    with pytest.raises(Invalid, match=r"\.csv or \.jsonl"):
        write(ROW, "out.xlsx")

    with (tmp_path / "out.csv").open(newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == ["'=1+1", *ids[1:]]
    assert [json.loads(line)["id"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == ids
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.csv", "out.jsonl"]


def test_a_model_loads_from_what_a_browser_saves_and_says_what_it_takes(defaults, tmp_path):
    with pytest.raises(Invalid, match=r"holds no model\.safetensors"):
        normlab.load(tmp_path)
    shutil.copy(defaults.folder / "model.safetensors", tmp_path / "run-1-best-model.safetensors")
    model = normlab.load(tmp_path)

    assert (model.task, model.classes, model.columns) == ("classification", ["no", "yes"], list(ROW))
    with pytest.raises(Invalid, match="Load its checkpoint's"):
        normlab.load(defaults.folder / "model.pt2")
    (tmp_path / "run-1-last-model.safetensors").write_bytes(b"cut off")
    with pytest.raises(Invalid, match="several models"):
        normlab.load(tmp_path)
    with pytest.raises(Invalid, match="damaged"):
        normlab.load(tmp_path / "run-1-last-model.safetensors")


def test_the_command_writes_a_file_or_prints_the_rows(command, client, defaults, pictures, tmp_path):  # noqa: F811
    def predict(run, *arguments, **expected):
        return command("predict", run.run.id, *arguments, "--url", client.url, **expected)

    written = predict(defaults, defaults.test_file, "--output", "labels.csv")
    assert f"Wrote 200 predictions by run {defaults.run.id}'s best checkpoint to labels.csv." in written.out
    assert defaults.run.metric.show(defaults.run.test_score) in written.out

    printed = predict(defaults, defaults.test_file)
    assert printed.out == (tmp_path / "labels.csv").read_text()
    assert "Scores of the 200 rows with a label" in printed.err

    files = sorted(pictures.test_file.glob("two/*"))[:3]
    assert json.loads(predict(pictures, *files, "-o", "images.jsonl", "--json").out)["summary"]["rows"] == 3

    (tmp_path / "short.csv").write_text(loan_table(3, 2).replace("city", "town"), encoding="utf-8")
    assert "'city'" in predict(defaults, "short.csv", "-o", "none.csv", status=1).err
    assert "overwrite" in predict(defaults, "short.csv", "-o", "short.csv", status=2).err
    assert not (tmp_path / "none.csv").exists()
