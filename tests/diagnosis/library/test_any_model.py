"""Models without running statistics: each cause beside its healthy twin, and the score that suits them."""

import copy
import weakref
from functools import partial

import pytest
import torch
from sklearn import metrics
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
    loader,
    val_loader,
)

diagnose = partial(normlab.diagnose, progress=False)


def mlp(norm=nn.LayerNorm, between=nn.Identity, outputs=10):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(64, 64), norm(64), nn.ReLU(), between()),
        *(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, outputs)),
    )


def found(report):
    return [(each.code, each.layer) for each in report.findings if each.severity != "info"]


class Attending(nn.Module):
    def __init__(self, slope):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Linear(16, 16), nn.Linear(16, 10)
        self.block = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.1, batch_first=True)
        steps = torch.arange(4.0)
        self.bias = slope and slope * (steps[:, None] - steps)

    def forward(self, x):
        return self.head(self.block(self.embed(x.view(-1, 4, 16)), self.bias)[:, 0])


def test_a_path_that_only_eval_mode_takes_is_found_and_avoided():
    assert diagnose(fit(Attending(None), steps=60), loader(), val_loader()).findings == []
    model = fit(Attending(0.1), steps=60)
    report = diagnose(model, loader(), val_loader())

    assert found(report) == [("differs_in_eval", "block")]
    assert report.scores.running == pytest.approx(accuracy(model))
    assert accuracy(report.repaired().eval()) > accuracy(model) + 0.1
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict(report.repaired().state_dict())


class Drop(nn.Module):
    def __init__(self, rescale=1):
        super().__init__()
        self.rescale = rescale

    def forward(self, x):
        return x * (torch.rand_like(x) < 0.5) * self.rescale if self.training else x


@pytest.mark.parametrize("has_labels", [True, False])
def test_dropping_without_rescaling(has_labels):
    def report(rescale):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), Drop(rescale), nn.Linear(256, 1))
        ink, val_ink = (x[:, 0, :4].sum((1, 2))[:, None] / 2 for x in (X, VAL_X))
        fit(model, loader(X, ink), 100, functional.mse_loss)
        return diagnose(
            model, *((loader(X, ink), val_loader(VAL_X, val_ink)) if has_labels else [X.split(32)])
        )

    assert (found(report(1)), found(report(2))) == ([("differs_in_eval", "3")], [])


class Centre(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("average", torch.zeros(width))

    def forward(self, x):
        if self.training:
            self.average.lerp_(x.detach().mean(0), 0.1)
        return x - (x.mean(0) if self.training else self.average)


def test_a_stale_buffer_is_refreshed_and_loads_into_the_users_class():
    model = fit(mlp(Centre))
    assert diagnose(model, loader(), val_loader()).findings == []
    model[2].average -= 2
    report = diagnose(model, loader(), val_loader())
    before = accuracy(model)
    model.load_state_dict(report.repaired().state_dict())

    assert found(report) == [("differs_in_eval", "2")]
    assert "stale (2.average)" in report.findings[0].message
    assert accuracy(model) > 0.93 > 0.8 > before


class BatchStatistics(nn.Module):
    def forward(self, x):
        return functional.batch_norm(x, None, None, training=True)


def test_the_eval_score_is_that_of_the_users_loader():
    model, x, y = fit(mlp(lambda _: BatchStatistics())), VAL_X[:400], VAL_Y[:400]
    report = diagnose(model, loader(), loader(x, y, 2, shuffle=False))
    assert (found(report), report.health) == ([("batch_dependent", "2")], "error")
    assert report.scores.running == pytest.approx(accuracy(model, x, y, batch_size=2))
    assert report.findings[0].evidence["cost"] > 0.3


def test_an_instance_norm_with_running_statistics_is_not_told_of_its_batch_size():
    torch.manual_seed(0)
    x, val_x = (
        each * torch.randn(len(each), 1, 1, 1).exp() + torch.randn(len(each), 1, 1, 1) for each in (X, VAL_X)
    )
    model = fit(convnet(partial(nn.InstanceNorm2d, track_running_stats=True), nn.Identity), loader(x))
    report = diagnose(model, loader(x), val_loader(val_x))
    assert found(report) == [("differs_in_eval", "1")]
    assert "track_running_stats=False" in str(report)
    assert "batches of only" not in str(report)


class Merging(nn.Linear):
    """Writes to its weights when its mode changes, as LoRA does."""

    def train(self, mode=True):
        self.weight.data += self.training - mode
        return super().train(mode)


class Clipping(nn.Linear):
    def forward(self, x):
        if self.training:
            self.weight.data.clamp_(-0.01, 0.01)
        return super().forward(x)


@pytest.mark.parametrize("layer", [Merging, Clipping])
def test_a_model_that_writes_to_its_weights_is_left_as_it_was(layer):
    model = nn.Sequential(nn.Flatten(), layer(64, 10))
    before = copy.deepcopy(model.state_dict())
    diagnose(model, loader(), samples=64)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_train_mode_that_cannot_be_scored_is_reported_as_not_checked():
    class NeedsTargets(nn.Module):
        def forward(self, x):
            assert not self.training, "targets should not be none"
            return x

    model = fit(mlp(), steps=30).append(NeedsTargets())
    summary = diagnose(model, loader(), val_loader()).diagnosis.summary
    assert "Not checked: eval mode against train mode (AssertionError: targets should not be none" in summary


@pytest.mark.parametrize("options", [{}, {"loss": nn.CrossEntropyLoss()}])
def test_a_model_that_is_no_better_than_a_constant(options):
    assert alarms(diagnose(mlp(), loader(), val_loader(), **options)) == ["did_not_learn"]
    model = fit(mlp(), steps=30)
    assert alarms(diagnose(model, loader(), val_loader(), **options)) == []
    assert alarms(diagnose(model, loader(), val_loader(VAL_X[:4], VAL_Y[:4]), **options)) == []


def test_a_criterion_is_the_score():
    model, criterion = fit(mlp(), steps=30), nn.CrossEntropyLoss()
    report = diagnose(model, loader(), val_loader(), loss=criterion)
    assert (report.scores.metric.name, report.scores.metric.higher_is_better) == ("loss", False)
    assert report.scores.running == pytest.approx(criterion(model(VAL_X), VAL_Y).item(), rel=1e-5)


def test_a_loss_that_the_model_computes_itself_is_no_sign_that_it_did_not_learn():
    report = diagnose(
        fit(mlp(), steps=30),
        loader(),
        forward=lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1], reduction="none"),
        score=lambda losses, _: -losses,
    )
    assert report.findings == []


@pytest.mark.parametrize(("timidity", "name"), [(0, "balanced_accuracy"), (30, "auc")])
def test_a_rare_class_gets_a_score_that_suits_it(timidity, name):
    y, val_y = (Y == 8).long(), (VAL_Y == 8).long()
    model = fit(mlp(outputs=2), loader(X, y))
    model[-1].bias.data[0] += timidity
    report = diagnose(model, loader(X, y), val_loader(VAL_X, val_y))
    outputs = model(VAL_X).detach()
    expected = {
        "balanced_accuracy": metrics.balanced_accuracy_score(val_y, outputs.argmax(1)),
        "auc": metrics.roc_auc_score(val_y, outputs[:, 1] - outputs[:, 0]),
    }
    assert (report.findings, report.scores.metric.name) == ([], name)
    assert report.scores.running == pytest.approx(expected[name], abs=1e-4)


@pytest.mark.parametrize(
    ("norm", "words"),
    [
        (partial(nn.GroupNorm, 32), "two values"),
        (partial(nn.GroupNorm, 64), "one value"),
        (partial(nn.LayerNorm, eps=1e4), "times the variance"),
        (partial(nn.BatchNorm1d, eps=1e4), "times the variance"),
    ],
)
def test_a_norm_that_erases_or_ignores_its_input(norm, words):
    report = diagnose(fit(mlp(norm), steps=20), loader(), val_loader())
    assert found(report)[0] == ("degenerate_norm", "2")
    assert words in report.findings[0].message


class EachStep(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.mT).mT


@pytest.mark.parametrize(
    ("padding", "kernel", "norm", "expected"),
    [
        ((2, 0), 3, partial(nn.GroupNorm, 1), [("future_leak", "2")]),
        ((2, 0), 3, nn.InstanceNorm1d, [("future_leak", "2")]),
        ((2, 0), 3, EachStep, []),
        ((1, 1), 3, partial(nn.GroupNorm, 1), []),
        ((0, 0), 1, partial(nn.GroupNorm, 1), []),
    ],
)
def test_only_a_causal_model_can_leak_the_future(padding, kernel, norm, expected):
    torch.manual_seed(0)
    layers = [nn.ConstantPad1d(padding, 0), nn.Conv1d(1, 8, kernel), norm(8), nn.ReLU(), nn.Conv1d(8, 2, 1)]
    walks = torch.randn(64, 1, 32).cumsum(2)
    assert found(diagnose(nn.Sequential(*layers), walks.split(16))) == expected


@pytest.mark.parametrize(
    ("norm", "expected"),
    [(partial(nn.GroupNorm, 2), ["1"]), (nn.InstanceNorm1d, ["1"]), (EachStep, [])],
)
def test_a_samples_output_changes_with_its_padding(norm, expected):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 8, 3, padding=1), norm(8), nn.ReLU(), nn.Conv1d(8, 2, 1))
    batches = [
        (torch.randn(8, 1, length) + 2) * (torch.arange(length) < torch.randint(10, length, (8, 1, 1)))
        for length in (30, 40, 50)
    ]
    assert found(diagnose(model, batches)) == [("padding_in_statistics", layer) for layer in expected]


def test_a_healthy_language_model_takes_few_passes_and_one_copy_of_its_weights():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model, seen = (
        GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2)),
        [],
    )
    tokens = (torch.randint(64, (64, 1)) + torch.arange(16)) % 64
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(15):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    heads, weights = weakref.WeakSet(), []

    def count(head, inputs):
        heads.add(head)
        seen.append(len(inputs[0]))
        weights.append(len({each.weight.data_ptr() for each in heads}))

    heads.add(model.lm_head)
    model.lm_head.register_forward_pre_hook(count)
    report = diagnose(model, [{"input_ids": each, "labels": each} for each in tokens.split(8)])

    assert report.findings == []
    assert "no norm lets it see the future" in report.diagnosis.summary
    assert sum(seen) <= 5 * len(tokens)
    assert max(weights) == 2


def test_without_labels_dropout_alone_is_no_gap_between_the_modes():
    model = nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32), nn.Dropout(0.5), nn.Linear(32, 10))
    report = diagnose(model, X.flatten(1).split(64))
    assert report.findings == []
    assert "apart from noise, train mode gives the same outputs" in report.diagnosis.summary
