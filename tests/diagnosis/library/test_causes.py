"""One model for each cause: it is named first, and the repair does what the report says."""

import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import normlab
from tests.diagnosis.library.digits import (
    VAL_X,
    VAL_Y,
    X,
    Y,
    accuracy,
    alarms,
    convnet,
    fit,
    healthy,
    loader,
    spoil,
    val_loader,
)


def diagnosed(model, train=None, val=None):
    return normlab.diagnose(model, train or loader(), val or val_loader())


def test_a_healthy_model_is_cleared_and_its_repair_is_a_plain_copy():
    model = healthy().train()
    report = diagnosed(model)
    repaired = report.repaired()

    assert (report.health, report.findings, report.repair) == ("healthy", [], None)
    assert report.scores.running == pytest.approx(accuracy(repaired))
    assert "statistics fit" in str(report)
    assert "597 validation samples" in report.diagnosis.summary
    assert (repaired.training, model.training) == (False, True)
    torch.testing.assert_close(repaired.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert repaired[0].weight.data_ptr() != model[0].weight.data_ptr()


@pytest.mark.parametrize("layer", ["1", "6"])
def test_stale_statistics_are_traced_to_their_layer_and_the_repair_loads_into_the_users_class(layer):
    model = spoil(healthy(), layer)
    report = diagnosed(model)
    mine = convnet().eval()
    mine.load_state_dict(report.repaired().state_dict())

    assert (alarms(report), report.findings[0].layer) == (["stale_statistics"], layer)
    assert f"layer {layer} alone" in report.findings[0].message
    assert str(report).startswith("error: stale_statistics")
    assert report.scores.running == pytest.approx(accuracy(model))
    assert report.scores.precise == pytest.approx(accuracy(mine))
    assert accuracy(mine) > 0.95 > 0.85 > accuracy(model)


@pytest.mark.parametrize(
    ("build", "batch_size", "code", "advice"),
    [
        (
            partial(convnet, *(partial(kind, momentum=1e-3) for kind in (nn.BatchNorm2d, nn.BatchNorm1d))),
            32,
            "stale_statistics",
            "momentum=0.1",
        ),
        (partial(convnet, second=partial(nn.BatchNorm1d, momentum=0.99)), 6, "noisy_statistics", "Keras"),
        (convnet, 2, "batch_too_small", "batch_size"),
    ],
)
def test_the_advice_speaks_of_the_users_code(build, batch_size, code, advice):
    batches = loader(batch_size=batch_size)
    (finding, *_) = diagnosed(fit(build(), batches, 200), batches).findings
    assert (finding.code, finding.fix) == (code, None)
    assert finding.severity != "info"
    assert advice in finding.message


def test_dropout_before_a_norm_is_named_and_recalibrated_without_it():
    report = diagnosed(fit(convnet(between=partial(nn.Dropout, 0.9)), steps=200))
    assert alarms(report) == ["stale_statistics"]
    assert "dropout (5)" in report.findings[0].message
    assert accuracy(report.repaired()) > report.scores.running + 0.02


@pytest.mark.parametrize(("buffer", "value"), [("running_mean", torch.nan), ("running_var", torch.inf)])
def test_statistics_that_overflowed(buffer, value):
    model = healthy()
    model[1].get_buffer(buffer)[:4] = value
    report = diagnosed(model)
    assert (alarms(report), report.findings[0].layer) == (["statistics_not_finite"], "1")
    assert accuracy(report.repaired()) > 0.95


def test_weights_that_overflowed_are_not_blamed_on_the_statistics():
    model = healthy()
    nn.init.constant_(model[4].weight, torch.nan)
    report = diagnosed(model)
    assert (alarms(report), report.findings[0].layer, report.repair) == (["diverged"], "4", None)
    with pytest.raises(ValueError, match="Layer 4 has NaN"):
        normlab.recalibrate(model, loader())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.step = nn.Linear(16, 32), nn.Linear(32, 32)
        self.norm, self.head = nn.BatchNorm1d(32), nn.Linear(32, 10)

    def forward(self, x):
        state = x.new_zeros(len(x), 32)
        for time, rows in enumerate(x.view(-1, 4, 16).unbind(1)):
            state = self.norm(self.read(rows * 3**time) + self.step(state)).relu()
        return self.head(state)


def test_a_norm_that_serves_every_time_step_gets_statistics_for_each():
    torch.manual_seed(0)
    report = diagnosed(fit(Recurrent(), steps=200))
    torch.save(report.repaired(), saved := io.BytesIO())
    reloaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)

    assert (alarms(report), report.findings[0].layer) == (["shared_layer"], "norm")
    assert report.findings[0].evidence["calls"] == 4
    assert accuracy(reloaded, batch_size=7) > max(0.85, report.scores.precise + 0.1)


def test_two_kinds_of_batch_are_recalibrated_on_the_kind_that_is_served():
    pairs = zip(X.split(32), Y.split(32), strict=True)
    batches = [(x * 4 + 1 if number % 2 else x, y) for number, (x, y) in enumerate(pairs)]
    report = diagnosed(fit(convnet(), batches), batches)
    assert alarms(report)[0] == "batches_not_shuffled"
    assert accuracy(report.repaired()) > max(0.93, report.scores.precise + 0.1)


def test_a_sampler_that_groups_classes_is_blamed_only_if_it_trained_the_model():
    by_class = Y.argsort(stable=True)
    grouped = loader(X[by_class], Y[by_class], shuffle=False)
    assert alarms(diagnosed(fit(convnet(), grouped), grouped))[0] == "batches_not_shuffled"
    assert alarms(diagnosed(healthy(), grouped)) == []


def test_a_network_trained_at_batch_one_goes_on_normalizing_each_sample_by_itself():
    def lit(x):
        return x * torch.logspace(-1, 1, len(x))[torch.randperm(len(x))].view(-1, 1, 1, 1)

    model = convnet(second=nn.Identity)
    x, val_x = lit(X), lit(VAL_X)
    batches = loader(x, batch_size=1)
    report = diagnosed(fit(model, batches, 900, lr=0.003), batches, val_loader(val_x))
    repaired = report.repaired()

    assert alarms(report) == ["batch_too_small"]
    assert accuracy(repaired, val_x) == pytest.approx(accuracy(model.train(), val_x, batch_size=1), abs=0.005)
    assert accuracy(repaired, val_x) > report.scores.precise + 0.05
    with pytest.raises(RuntimeError, match=r"Unexpected key.*normalizes_each_sample"):
        model.load_state_dict(repaired.state_dict())


def test_adapting_to_shifted_validation_data_is_the_users_choice():
    model, washed = healthy(), 0.3 * VAL_X + 0.7
    report = diagnosed(model, val=val_loader(washed))
    assert (alarms(report), report.findings[0].layer) == (["validation_shift"], "1")
    assert accuracy(report.repaired(), washed) == accuracy(model, washed) < 0.8
    assert accuracy(report.repaired(adapt=True), washed) > 0.9


def test_validation_data_sorted_by_class_is_no_shift_even_where_only_a_part_is_taken():
    by_class = VAL_Y.argsort(stable=True)
    report = normlab.diagnose(healthy(), loader(), val_loader(VAL_X[by_class], VAL_Y[by_class]), samples=200)
    assert report.health == "healthy"
    assert report.scores.batch > 0.9
    assert "200 of the 597" in report.diagnosis.summary


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "dropout",
    [
        lambda x: functional.dropout(x, 0.7),
        lambda x: nn.Dropout(0.7)(x),
        lambda x: functional.scaled_dot_product_attention(*[x[:, None, None]] * 3, dropout_p=0.3)[:, 0, 0],
    ],
)
def test_dropout_that_ignores_eval_mode_is_named_with_its_module_and_its_cost(dropout):
    model = healthy()
    model[5] = Calling(dropout)
    report = diagnosed(model)
    assert (alarms(report)[0], report.findings[0].layer) == ("random_in_eval", "5")
    assert report.measurements.value("without_dropout") == pytest.approx(accuracy(healthy()))


def test_a_model_without_batch_norm_gets_the_checks_that_apply():
    model = fit(convnet(partial(nn.GroupNorm, 2), nn.LayerNorm), steps=40)
    report = diagnosed(model)
    assert (report.health, report.scores.precise) == ("healthy", None)
    assert "Checked: that a sample always gets the same output" in report.diagnosis.summary
    for function, code in [
        (lambda x: x + torch.randn_like(x), "random_in_eval"),
        (lambda x: x - x.mean(0), "batch_dependent"),
    ]:
        model[5] = Calling(function)
        assert [(each.code, each.layer) for each in diagnosed(model).findings] == [(code, "5")]


class AlwaysTraining(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(True)


@pytest.mark.parametrize("second", [partial(nn.BatchNorm1d, track_running_stats=False), AlwaysTraining])
def test_a_norm_that_reads_its_batch_in_eval_mode_is_given_statistics(second):
    report = diagnosed(fit(convnet(second=second)))
    repaired = report.repaired().eval()
    assert (alarms(report), report.findings[0].layer, report.health) == (["batch_dependent"], "6", "error")
    assert accuracy(repaired, batch_size=1) == pytest.approx(accuracy(repaired))
    assert accuracy(repaired) > 0.95


@pytest.mark.parametrize(("shortest", "expected"), [(8, ["padding_in_statistics"]), (64, [])])
def test_padding_that_enters_the_statistics(shortest, expected):
    torch.manual_seed(0)
    lengths = torch.randint(shortest, 65, (len(X), 1, 1))
    x = (X.view(-1, 1, 64) + 2) * (torch.arange(64) < lengths)
    model = nn.Sequential(nn.Conv1d(1, 8, 1), nn.BatchNorm1d(8), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))
    assert alarms(normlab.diagnose(fit(model, loader(x)), loader(x))) == expected


def test_a_difference_that_chance_explains_is_no_cost():
    model = spoil(healthy())
    few = diagnosed(model, val=val_loader(VAL_X[:8], VAL_Y[:8]))
    assert few.scores.precise > few.scores.running
    assert "It costs" not in str(few)
    assert "statistics fit" not in str(few)
