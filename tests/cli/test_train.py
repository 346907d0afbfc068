"""`normlab train`."""

import json
import re
from pathlib import Path

from tests.support.tables import price_table


def queued(normlab, *arguments):
    return json.loads(normlab("train", *arguments, "--no-wait", "--json").out)["spec"]


def test_a_file_becomes_a_model_that_predicts(normlab, client):
    Path("flats to let.csv").write_text(price_table())
    out = normlab("train", "flats to let.csv", "--label", "price", "--set", "training.steps=150").out

    assert "dataset: flats-to-let" in out
    assert "steps: 150" in out
    scores = re.search(r"and (\S+) test RMSE \(baseline (\S+), linear model (\S+)\)", out)
    own, constant, linear = (float(each.replace(",", "")) for each in scores.groups())
    assert 8000 < linear < 12_000 < 100_000 < constant
    assert own < 20_000
    assert re.search(r"shuffled\narea .+\ndistrict ", out)
    Path("new.csv").write_text("area,district\n100,north\n")
    command = re.search(r"To predict: normlab (.+) NEW_DATA", out)[1]
    prediction = float(normlab(*command.split(), "new.csv").out.splitlines()[1].split(",")[-2])
    assert abs(prediction - 250_000) < 40_000


def test_a_file_is_uploaded_again_only_if_it_or_its_options_differ(normlab, idle):
    (file := Path("rents.csv")).write_text(price_table(100))
    assert queued(normlab, file, "--label", "price")["dataset"] == "rents"
    assert queued(normlab, file, "--label", "price")["dataset"] == "rents"
    assert queued(normlab, "rents", "--label", "price")["dataset"] == "rents"
    assert "never changes" in normlab("train", "rents", "--label", "area", status=2).err
    assert queued(normlab, file, "--label", "district")["dataset"] == "rents-2"
    file.write_text(price_table(101))
    assert "exists" in normlab("train", file, "--label", "price", "--name", "rents", status=1).err
    assert queued(normlab, file, "--label", "price")["dataset"] == "rents-3"
    assert "neither a file nor a dataset" in normlab("train", "rent.csv", status=1).err


def test_a_change_to_one_field_keeps_the_rest_of_the_default(normlab, idle):
    Path("lets.csv").write_text(price_table(102))
    changes = ["network.preset.hidden_channels=[32]", "training.optimizer.lr=0.002", "training.epochs=3"]
    spec = queued(normlab, "lets.csv", "--label", "price", *(f"--set={each}" for each in changes))

    preset, optimizer = spec["network"]["preset"], spec["training"]["optimizer"]
    assert (preset["hidden_channels"], preset["members"], spec["network"]["input_norm"]) == (
        [32],
        8,
        "quantile",
    )
    assert (optimizer["type"], optimizer["lr"], spec["training"]["epochs"]) == ("adamw", 0.002, 3)
    with_sgd = queued(normlab, "lets", "--set", "training.optimizer.type=sgd")
    assert (with_sgd["training"]["optimizer"]["type"], with_sgd["network"]["preset"]["members"]) == ("sgd", 8)


def test_images_get_their_own_default_unless_another_is_set(normlab, idle):
    assert queued(normlab, "digits")["network"]["preset"]["type"] == "convnet"
    spec = queued(normlab, "digits", "--set", "network.preset=mlp", "--set", "network.preset.dropout=0.25")
    assert (spec["network"]["preset"]["type"], spec["network"]["preset"]["dropout"]) == ("mlp", 0.25)
