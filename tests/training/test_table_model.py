"""The default model for tables."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from normlab.datasets.format import open_dataset
from normlab.spec.modules.tabular import FromMembers, ToMembers
from normlab_workers.models.export import Exporter
from normlab_workers.models.weights import restore_network
from tests.datasets.prepared import from_content
from tests.training.runs import assert_same_run, make_command, run_here, run_stacked


def test_eval_mode_averages_the_members_that_training_gives_a_row_each():
    torch.manual_seed(0)
    ensemble = nn.Sequential(ToMembers(3, 5), nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3 * 2), FromMembers(3))
    x = torch.randn(4, 5)
    by_member = ensemble(x.repeat_interleave(3, 0)).view(4, 3, 2)

    assert (by_member.std(1) > 0).all()
    torch.testing.assert_close(ensemble(x), by_member[[0, 1, 2, 3], [0, 1, 2, 0]])
    torch.testing.assert_close(ensemble.eval()(x), by_member.mean(1))


@pytest.fixture(scope="module")
def sales(tmp_path_factory):
    """They are skewed, jump at a price of 20, and triple on Saturdays."""
    folder, random = tmp_path_factory.mktemp("sales"), np.random.default_rng(0)
    days = np.datetime64("2020-01-01") + random.integers(1000, size=1500)
    prices = random.lognormal(3, 1, 1500)
    sold = np.where(prices < 20, 50, 5) * np.where(np.is_busday(days, "Sat"), 3, 1)
    rows = zip(days, prices, sold * random.uniform(0.9, 1.1, 1500), strict=True)
    from_content(
        folder, "day,price,sold\n" + "\n".join(",".join(map(str, row)) for row in rows), label="sold"
    )
    patch = {"network.preset": "mlp", "training.steps": 300}
    return open_dataset(folder), run_here(make_command(folder, folder, patch))


def test_it_learns_a_jump_and_a_weekday_that_a_linear_model_misses(sales):
    results = sales[1].outcome.results
    assert results.test_rmse < 0.4 * results.other_baselines["linear model"].test["rmse"]


def test_weight_decay_leaves_the_members_different(sales):
    assert sales[1].weights("last")["1.weight"].std(0).median() > 0.5


def test_its_files_hold_the_input_norm_and_predict_no_negative_sales(sales):
    data, run = sales
    folder = run.checkpoint("best").folder
    rows = np.concatenate([data.test.x, np.array([[np.nan, 1e30], [-5e4, np.nan]], np.float32)])
    model = restore_network(folder / "model.safetensors").module.eval()
    with torch.no_grad():
        expected = model(torch.tensor(rows)).numpy()
        exported = torch.export.load(folder / "model.pt2").module()(torch.tensor(rows)).numpy()
    session = onnxruntime.InferenceSession(Exporter(model, data.manifest.shape).onnx("prediction"))

    assert np.sqrt(np.mean((expected[:-2, 0] - data.test.y) ** 2)) == pytest.approx(
        run.outcome.results.test_rmse
    )
    assert (expected > 0).all()
    assert exported == pytest.approx(expected, rel=1e-3)
    assert session.run(None, {"input": rows})[0] == pytest.approx(expected, rel=1e-3)


def test_small_ensembles_end_alike_in_a_stack(table, tmp_path):
    preset = {"type": "mlp", "hidden_channels": [8], "embedding": 2, "members": 3}
    patch = {
        "network": {"preset": preset, "input_norm": "robust"},
        "training.steps": 20,
        "training.batch_size": 16,
    }
    commands = [make_command(table, tmp_path, patch | {"seeds": [seed]}) for seed in (0, 1, 1)]
    assert_same_run(run_stacked(commands[:2])[1], run_here(commands[2]))
