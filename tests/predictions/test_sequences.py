"""Text, signals and forecasts, from an upload to predictions."""

import numpy as np
import pandas as pd
import pytest
import torch
from playwright.sync_api import expect

import normlab
from normlab.cli import main
from normlab.errors import Conflict, Invalid
from tests.dashboard.browser import chromium, watched_page
from tests.datasets.test_signals import RAGGED, TRAIN, ts
from tests.predictions.conftest import Trained

SONG = "row, row, row your boat\ngently down the stream\n"
HOURS = np.arange(600)
LOAD = pd.DataFrame(
    {
        "when": pd.date_range("2024-01-01", periods=600, freq="h"),
        "demand": (np.sin(HOURS / 2) * 9 + 50).round(2),
    }
)


def train(client, folder, name, content, preset, steps, **options):
    (upload := folder / "upload").write_bytes(content)
    dataset = client.add_dataset(upload, name, **options)
    spec = {"dataset": name, "network": {"preset": preset}, "training": {"steps": steps}}
    (run,) = client.wait(client.submit(spec).id).runs
    assert run.status == "succeeded", run.error
    client.download(run.id, folder / "checkpoint", ref="best")
    test_file = client.download_split(name, "test", folder / f"test.{dataset.export_suffix}")
    return Trained(run, test_file, folder / "checkpoint")


@pytest.fixture(scope="module")
def singer(client, tmp_path_factory):
    preset = {"type": "transformer", "depth": 1, "width": 32, "heads": 2, "context": 16}
    return train(
        client, tmp_path_factory.mktemp("song"), "song", SONG.encode() * 99, preset, 300, task="text"
    )


@pytest.fixture(scope="module")
def walks(client, tmp_path_factory):
    return train(client, tmp_path_factory.mktemp("walks"), "walks", ts(TRAIN), {"type": "fcn"}, 3)


@pytest.fixture(scope="module")
def load(client, tmp_path_factory):
    options = {"task": "forecast", "label": "demand", "horizon": 6, "lookback": 24}
    content = LOAD.to_csv(index=False).encode()
    return train(client, tmp_path_factory.mktemp("load"), "load", content, {"type": "mlp"}, 200, **options)


def test_a_language_model_continues_a_prompt(client, service, singer, capsys):
    model = normlab.load(singer.folder)
    assert model.generate("row your", length=24, temperature=0) == "row your boat\ngently down the st"[:32]
    wild = {"length": 40, "temperature": 5}
    assert model.generate(**wild) != model.generate(**wild)
    assert model.generate("row", **wild, top_k=1) == model.generate("row", length=40, temperature=0)

    with pytest.raises(SystemExit):
        main(["generate", str(singer.run.id), "gently", "--temperature=5", "--seed=3", "--url", service.url])
    assert capsys.readouterr().out == model.generate("gently", temperature=5, seed=3) + "\n"
    with pytest.raises(Invalid, match="had no 'R'"):
        client.generate(singer.run.id, "Row")


def test_only_text_generates(client, load):
    with pytest.raises(Conflict, match="not trained on text"):
        client.generate(load.run.id)
    with pytest.raises(Invalid, match="Only a model of text"):
        normlab.load(load.folder).generate()


def test_each_line_of_a_text_gets_its_loss(predict, singer, tmp_path):
    (tmp_path / "new.txt").write_text("gently down\nrow? ttt")
    with pytest.warns(UserWarning, match=r"skips: '\?'"):
        rows = predict(singer, tmp_path / "new.txt")
    model = normlab.load(singer.folder)
    ids = torch.tensor([model.classes.index(each) for each in "\ngently down\n"])
    loss = torch.nn.functional.cross_entropy(model.module(ids[None, :-1])[0], ids[1:]).item()
    assert rows["text"] == ["gently down", "row? ttt"]
    assert rows["loss"][0] == pytest.approx(loss, abs=1e-4)
    assert rows["loss"][1] > 2 * loss
    assert (rows.summary.scored_rows, rows.summary.scored_unit) == (19, "character")


@pytest.mark.filterwarnings("ignore:The model learned from signals of 30 steps")
def test_a_signal_is_predicted_alike_in_any_company(predict, walks):
    signals = [*RAGGED[-3:], np.tile(RAGGED[0], 3)]
    model = normlab.load(walks.folder)
    alone = [model.module(torch.from_numpy(each)[None]).softmax(1)[0, 0].item() for each in signals]
    assert predict(walks, signals)["probability_1"] == pytest.approx(alone, abs=1e-5)


def test_a_forecast_gives_the_next_rows_with_their_times(predict, load):
    rows = predict(load, LOAD[:100])
    assert rows["when"] == list(map(str, LOAD.when[100:106]))
    assert rows["prediction"] == pytest.approx(LOAD.demand[100:106].tolist(), abs=1.5)
    assert not rows.scores  # It was trained on these rows.
    with pytest.raises(Invalid, match="needs 24 steps"):
        predict(load, LOAD[:10])


@pytest.mark.parametrize("name", ["load", "walks"])
def test_the_test_split_scores_as_it_did_in_the_run(request, name):
    trained = request.getfixturevalue(name)
    scores = normlab.load(trained.folder).predict(trained.test_file).scores
    assert scores["loss"] == pytest.approx(trained.run.results.scores.test["loss"], rel=1e-4)


def test_the_pages(service, singer, load, tmp_path):
    with chromium() as browser, watched_page(browser, service.url) as page:
        page.goto(f"/runs/{singer.run.id}")
        page.get_by_label("Prompt").fill("row your")
        page.get_by_label("Temperature").fill("0")
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#generate output")).to_contain_text("row your boat")

        page.goto(f"/runs/{load.run.id}")
        expect(page.locator("#test-charts")).to_contain_text("From 2024-01-22 06:00:00")
        page.locator("#predict input[type=file]").set_input_files(load.test_file)
        expect(page.locator("#prediction")).to_contain_text("2024-01-26 00:00:00")

        page.goto("/datasets")
        page.locator("#upload [name=file]").set_input_files(load.test_file)
        page.get_by_label("Label column").fill("demand")
        page.get_by_label("Task").select_option("forecast")
        page.get_by_label("Horizon").fill("2")
        page.get_by_role("button", name="Upload").click()
        expect(page.locator("#decisions")).to_contain_text("A step is 1 hour")
        expect(page.locator("#samples img")).to_have_count(12)
