"""Networks for text, signals and series: what they compute, what they refuse, and that they learn."""

import copy
import io
import math

import numpy as np
import onnxruntime
import pytest
import torch

from normlab.datasets.format import open_dataset, read_manifest
from normlab.errors import Invalid
from normlab.scores.metrics import LOSS
from normlab.spec import Network, Training, plan_network
from normlab.spec.norms import NORMS
from normlab.spec.tasks import Forecast
from normlab.web.pages.charts import trained_series
from normlab_workers import protocol
from normlab_workers.models.export import Exporter
from normlab_workers.models.network import build_network
from normlab_workers.training.data.windows import in_windows
from tests.datasets.prepared import from_content
from tests.training.runs import assert_same_run, make_command, run_here, statistics_at, stop_when

TINY = {"type": "transformer", "depth": 1, "width": 16, "heads": 2, "context": 8}
CONV = {"type": "conv", "channels": 8, "kernel": 4, "stride": 2}
BLOCK = {"type": "residual", "layers": [{"type": "conv", "channels": 8, "stride": 3}, "norm"]}
SIGNAL_LAYERS = [CONV, "norm", "relu", "max_pool", BLOCK, "relu", "avg_pool", "global_avg_pool", "linear"]
PER_TOKEN_NORMS = [name for name, norm in NORMS.items() if not norm.mixes_samples]


def prepared(factory, content, **options):
    folder = factory.mktemp("sequences")
    from_content(folder, content, **options)
    return folder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Only a word's first letter is a matter of chance."""
    words = np.random.default_rng(0).choice(["abcd ", "efgh ", "ijkl ", "mnop "], 2000)
    return prepared(tmp_path_factory, "".join(words), task="text")


@pytest.fixture(scope="module")
def signals(tmp_path_factory):
    """Slow and fast waves, of 20 to 60 steps."""
    random, lines = np.random.default_rng(0), ["@problemName waves", "@classLabel true slow fast", "@data"]
    for name, pace in [("slow", 0.3), ("fast", 1.2)] * 60:
        wave = np.sin(pace * np.arange(random.integers(20, 61)) + random.uniform(0, 6))
        lines.append(",".join(f"{value:.3f}" for value in wave) + f":{name}")
    return prepared(tmp_path_factory, "\n".join(lines))


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """Hourly, with a daily cycle, a trend that leaves the train split's range, and a few gaps."""
    random, hours = np.random.default_rng(0), np.arange(1200)
    demand = 100 + hours / 10 + 10 * np.sin(hours * math.tau / 24) + random.normal(0, 0.5, len(hours))
    rows = [
        f"{np.datetime64('2024-01-01T00:00') + 60 * hour},{demand[hour]:.2f}" for hour in hours if hour % 97
    ]
    options = {"task": "forecast", "label": "demand", "horizon": 6, "lookback": 48}
    return prepared(tmp_path_factory, "\n".join(["time,demand", *rows]), **options)


def build(dataset, **network):
    manifest = read_manifest(dataset)
    plan = plan_network(Network.model_validate(network), manifest.facts())
    torch.manual_seed(0)
    model = build_network(plan, manifest)
    assert sum(parameter.numel() for parameter in model.parameters()) == plan.parameter_count
    return model


def command(dataset, scratch, network, resume=None, **training):
    return make_command(dataset, scratch, {"network": network, "training": training}, resume)


def tokens(*shape):
    return torch.randint(17, shape, generator=torch.Generator().manual_seed(sum(shape)))


def padded(samples, length):
    return torch.stack(
        [torch.nn.functional.pad(each, (0, length - each.shape[1]), value=math.nan) for each in samples]
    )


def waves(*lengths):
    return [torch.randn(1, length, generator=torch.Generator().manual_seed(length)) for length in lengths]


@pytest.mark.parametrize("placement", ["pre", "post", "peri", "output"])
def test_a_placement_is_its_formula(text, placement):
    model = build(text, preset=TINY | {"placement": placement, "qk_norm": True}, norm="rms_norm").double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    weights, given = model.state_dict(), tokens(3, 8)

    def norm(x, key):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weights[f"{key}.0.weight"]

    def attention(x, key):
        q, k, v = (x @ weights[f"{key}.0.qkv.weight"].T).view(3, 8, 3, 2, 8).permute(2, 0, 3, 1, 4)
        logits = norm(q, f"{key}.0.query_norm") @ norm(k, f"{key}.0.key_norm").mT / math.sqrt(8)
        mixed = logits.masked_fill(torch.ones(8, 8).triu(1).bool(), -math.inf).softmax(-1) @ v
        return mixed.transpose(1, 2).flatten(2) @ weights[f"{key}.0.out.weight"].T

    def mlp(x, key):
        return torch.nn.functional.gelu(x @ weights[f"{key}.0.weight"].T) @ weights[f"{key}.2.weight"].T

    x = weights["embedding.tokens"][given] + weights["embedding.positions"]
    for f, key in [(attention, "encoder.layers.attention_0"), (mlp, "encoder.layers.mlp_0")]:
        y = f(norm(x, f"{key}.pre") if placement in ("pre", "peri") else x, f"{key}.body")
        x = x + (norm(y, f"{key}.output") if placement in ("peri", "output") else y)
        x = norm(x, f"{key}.post") if placement == "post" else x
    x = x if placement == "post" else norm(x, "encoder.final")
    torch.testing.assert_close(model(given), x @ weights["head.weight"].T)


@pytest.mark.parametrize("norm", PER_TOKEN_NORMS)
def test_no_position_sees_a_later_one_at_any_length(text, norm):
    model, given = build(text, preset=TINY | {"qk_norm": True}, norm=norm), tokens(2, 21)
    whole = model(given)
    for length in (1, 7, 8, 9, 13):
        torch.testing.assert_close(model(given[:1, :length]), whole[:1, :length])


@pytest.mark.parametrize(
    ("network", "training", "place", "words"),
    [
        ({"preset": TINY, "norm": "batch_norm"}, {}, "network.norm", "could see later ones"),
        ({"preset": TINY, "norm": "online_batch_norm"}, {}, "network.norm", "could see later ones"),
        ({"preset": "convnet"}, {}, "network.preset", "transformer"),
        ({"layers": ["linear"]}, {}, "network.preset", "transformer"),
        ({"preset": TINY | {"context": 5000}}, {}, "network.preset.context", "longer than a split"),
        ({"preset": TINY | {"heads": 3}}, {}, "network.preset", "do not divide"),
        ({"preset": TINY, "input_norm": "revin"}, {}, "network.input_norm", "the data is text"),
        ({"preset": TINY}, {"class_weights": "balanced"}, "training.class_weights", "task is text"),
        ({"preset": TINY}, {"folds": 3}, "training.folds", "the data is text"),
    ],
)
def test_what_cannot_train_on_text_is_refused(text, tmp_path, network, training, place, words):
    with pytest.raises(Invalid) as refusal:
        command(text, tmp_path, network, **training)
    assert [words in fault.message for fault in refusal.value.faults if fault.place == place] == [True]


def test_online_batch_norm_is_refused_where_it_would_count_padding(signals, tmp_path):
    with pytest.raises(Invalid, match="takes no mask"):
        command(signals, tmp_path, {"preset": "fcn", "norm": "online_batch_norm"})


@pytest.mark.parametrize("network", [{"layers": SIGNAL_LAYERS}, {"preset": TINY | {"qk_norm": True}}])
@pytest.mark.parametrize("norm", sorted(NORMS.keys() - {"online_batch_norm"}))
def test_padding_changes_no_output_gradient_or_statistic(signals, network, norm):
    samples, results = waves(60, 31, 44, 25), []
    for length in (60, 77):
        model = build(signals, norm=norm, **network).double()
        outputs = model(padded(samples, length).double())
        outputs.square().sum().backward()
        results.append([outputs, *(each.grad for each in model.parameters()), *model.buffers()])
    torch.testing.assert_close(*results)
    alone = torch.cat([model.eval()(each[None].double()) for each in samples])
    torch.testing.assert_close(model(padded(samples, 90).double()), alone)


@pytest.mark.parametrize(
    ("data", "network", "batches"),
    [
        ("text", {"preset": TINY}, [tokens(1, 1), tokens(3, 8), tokens(2, 30)]),
        (
            "signals",
            {"layers": [CONV, "norm", "max_pool", "global_avg_pool", "linear"]},
            [padded(waves(1), 1), padded(waves(9, 80), 80)],
        ),
        (
            "series",
            {"layers": ["flatten", "linear"], "input_norm": "last_value"},
            [padded(waves(48), 48), padded(waves(40, 48), 48)],
        ),
    ],
)
def test_an_exported_model_takes_any_batch_and_length(request, data, network, batches):
    model = build(request.getfixturevalue(data), **network).eval()
    exporter = Exporter(copy.deepcopy(model), ())
    program = torch.export.load(io.BytesIO(exporter.archive())).module()
    session = onnxruntime.InferenceSession(exporter.onnx("output"))
    for batch in batches:
        expected = model(batch).detach()
        torch.testing.assert_close(program(batch), expected, rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(
            session.run(None, {"input": batch.numpy()})[0], expected, rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize(("input_norm", "scale", "shift"), [("revin", 3, 500), ("last_value", 1, 500)])
def test_a_forecast_follows_what_its_input_norm_removes(series, input_norm, scale, shift):
    model = build(series, preset="mlp", norm="none", input_norm=input_norm).double()
    windows = 100 * padded(waves(48, 45), 48).double()
    torch.testing.assert_close(
        model(windows * scale + shift), model(windows) * scale + shift, rtol=1e-4, atol=0.01
    )


def test_the_naive_forecasts_and_their_scores_skip_what_is_missing(series):
    facts, nan = read_manifest(series).facts(), math.nan
    task, window = Forecast(facts, Training()), torch.arange(48.0).view(1, 1, 48)
    window[0, 0, [25, 47]] = nan
    forecasts = {name: model(window) for name, model in task.naive_models().items()}
    assert {name: each.tolist() for name, each in forecasts.items()} == {
        "last value": [[46] * 6],
        "last season": [[24, 24, 26, 27, 28, 29]],
    }
    targets = torch.tensor([[49, nan, 42, nan, nan, 46]])
    scores = task.scores(task.condense(forecasts["last value"], targets), targets)
    assert (scores["mse"], scores["mae"]) == pytest.approx((25 / 3, 7 / 3))


def test_a_texts_targets_are_its_next_characters_and_scored_windows_do_not_overlap(text):
    stored = open_dataset(text)
    windows = in_windows(stored, 8)
    last = np.array([len(windows.train) - 1])
    assert windows.train.take(last).tolist() == [stored.train.x[-9:-1].tolist()]
    assert windows.train.targets(last).tolist() == [stored.train.x[-8:].tolist()]
    scored = windows.val.targets(np.arange(len(windows.val))).flatten()
    assert scored.tolist() == stored.val.x[1 : 1 + (len(stored.val) - 1) // 8 * 8].tolist()


def test_a_language_model_learns_what_can_be_learned_and_resumes_to_the_same_bits(text, tmp_path):
    network = {"preset": TINY | {"dropout": 0.1}, "norm": "rms_norm"}
    training = {"steps": 150, "batch_size": 16, "optimizer": {"type": "adamw", "lr": 0.02}}
    whole = run_here(command(text, tmp_path, network, **training))
    results = whole.outcome.results
    # One of four words in five characters; and letter frequencies of 1/5 for the space and 1/20 for the rest.
    assert results.test_loss == pytest.approx(math.log(4) / 5, abs=0.03)
    assert results.baseline.test["loss"] == pytest.approx(0.2 * math.log(5) + 0.8 * math.log(20), abs=0.03)
    assert results.test_perplexity == pytest.approx(math.exp(results.test_loss))
    assert results.baseline_name == "letter frequencies"
    charted = trained_series(LOSS, "text")
    assert len(set(charted)) == len(charted) == 4
    assert all(map(whole.points, charted))
    assert (
        "attention_logit_max"
        in whole.of(protocol.ActivationsRecorded)[-1].layers["encoder.layers.attention_0.body.0"]
    )

    first = run_here(command(text, tmp_path, network, **training), stop_when(statistics_at(70)))
    state = first.of(protocol.StateSaved)[-1]
    rest = run_here(command(text, tmp_path, network, state.folder, **training))
    assert_same_run(first.resumed(state, rest), whole)


def test_signals_of_unequal_lengths_train_and_their_padding_is_no_stale_statistic(signals, tmp_path):
    network = {"preset": {"type": "fcn", "channels": [8, 8], "kernels": [5, 3]}}
    run = run_here(command(signals, tmp_path, network, steps=200), publish=False)
    assert (run.outcome.results.test_accuracy, run.outcome.results.best_step) == (1, 200)
    assert "(best)" not in run.log, "18 signals cannot choose a checkpoint"
    for layer in run.outcome.measurements.layers:
        assert layer.true_var == pytest.approx(layer.running_var, rel=0.1)


def test_a_drifting_series_needs_its_input_norm_and_is_held_against_the_best_naive_forecast(series, tmp_path):
    def outcome(input_norm):
        network = {"preset": {"type": "mlp", "hidden_channels": [16], "activation": "tanh"}, "norm": "none"}
        training = {"steps": 300, "optimizer": {"type": "adamw", "lr": 0.01}}
        return run_here(
            command(series, tmp_path, network | {"input_norm": input_norm}, **training), publish=False
        ).outcome

    revin, standard = outcome("revin"), outcome("standard")
    assert (revin.results.baseline_name, set(revin.results.other_baselines)) == (
        "last season",
        {"last value", "the mean"},
    )
    # A day's trend is 2.4, and the noise 0.5.
    assert revin.results.baseline.test["rmse"] == pytest.approx(2.5, abs=0.3)
    assert revin.results.test_rmse < 1 < 2.5 < standard.results.test_rmse
    for example in revin.evaluation.forecasts:
        assert all(
            true is None or abs(true - own) < 4
            for true, own in zip(example.true, example.predicted, strict=True)
        )
    assert len(revin.evaluation.forecasts) == 6
