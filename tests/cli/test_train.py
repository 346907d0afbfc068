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


def test_images_get_their_own_default_unless_another_is_set(normlab, idle):
    assert queued(normlab, "digits")["network"]["preset"]["type"] == "convnet"
    spec = queued(normlab, "digits", "--set", "network.preset=mlp", "--set", "network.preset.dropout=0.25")
    assert (spec["network"]["preset"]["type"], spec["network"]["preset"]["dropout"]) == ("mlp", 0.25)
