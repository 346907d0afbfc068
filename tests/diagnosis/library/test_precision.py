"""Each way in which half precision fails is named at its first layer, and the repair takes half inputs."""

import copy
import functools
import io

import pytest
import torch
from torch import nn

import normlab
from tests.diagnosis.library.digits import VAL_X, X, accuracy, alarms, convnet, fit, loader, val_loader


class Rms(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(32)), 1e-12

    def forward(self, x):
        return self.weight * x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.out = norm(), nn.Linear(32, 32)

    def forward(self, x):
        return x + self.out(self.norm(x).relu())


class Masking(nn.Module):
    def forward(self, x):
        return x.masked_fill(x > 1e4, -1e9)


@functools.cache
def trained(norm):
    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(64, 32), Block(norm), Block(norm), norm(), nn.Linear(32, 10)]
    return fit(nn.Sequential(*layers), steps=80)


def stock():
    return nn.RMSNorm(32, eps=1e-12)


def scaled(norm, factor):
    """The same function, with a residual stream that is so many times as large."""
    model = copy.deepcopy(trained(norm))
    for layer in (model[1], model[2].out, model[3].out):
        layer.weight.data *= factor
        layer.bias.data *= factor
    return model


def diagnosed(model, **options):
    return normlab.diagnose(model, loader(), val_loader(), **options)


@pytest.mark.parametrize(
    ("build", "layer", "words"),
    [
        (lambda: scaled(Rms, 1e3), "2.norm", "squares"),
        (lambda: scaled(Rms, 1e-4), "2.norm", "eps of layer 2.norm is 1e-12"),
        (lambda: scaled(stock, 5e4), "1", "float16 ends at 65,504"),
        (lambda: copy.deepcopy(trained(stock)).append(Masking()), "6", "without overflow"),
    ],
)
def test_what_float16_cannot_hold(build, layer, words):
    model = build()
    report = diagnosed(model, deploy="float16")
    torch.save(report.repaired(), saved := io.BytesIO())
    repaired = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)

    assert (alarms(report), report.findings[0].layer) == (["precision_loss"], layer)
    assert words in report.findings[0].message
    assert accuracy(repaired, VAL_X.half()) == pytest.approx(accuracy(model), abs=0.005)
    assert (repaired[5].weight.dtype, model[5].weight.dtype) == (torch.float16, torch.float32)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict(repaired.state_dict())
    assert diagnosed(repaired).health == "healthy"


def test_a_residual_stream_that_outgrows_float16_although_each_branch_fits():
    class Offset(nn.Module):
        """A channel that the norm leaves out."""

        def forward(self, x):
            return (
                nn.functional.pad(nn.functional.rms_norm(x[:, 1:].float(), [31]), (1, 0)).to(x.dtype) + 0 * x
            )

    model = scaled(Offset, 1)
    for layer in (model[1], model[2].out):
        layer.bias.data[0] = 4e4
    report = diagnosed(model, deploy="float16")
    assert (alarms(report), report.findings[0].layer) == (["precision_loss"], "2")
    assert "residual stream" in report.findings[0].message
    assert accuracy(report.repaired(), VAL_X.half()) == pytest.approx(accuracy(model), abs=0.01)


def test_a_model_that_comes_in_float16_is_judged_in_it():
    model = scaled(Rms, 1e3).half()
    report = diagnosed(model)
    assert alarms(report) == ["precision_loss"]
    assert report.scores.running == report.scores.half == pytest.approx(accuracy(model, VAL_X.half()))
    assert accuracy(report.repaired(), VAL_X.half()) > 0.9


def test_a_cast_running_variance_is_not_blamed_on_a_batch():
    model = fit(convnet(), loader(4000 * X), 80).half()
    report = normlab.diagnose(model, loader(4000 * X), val_loader(4000 * VAL_X), samples=256)
    assert (alarms(report), report.findings[0].layer) == (["precision_loss"], "1")
    assert "the cast makes it infinite" in report.findings[0].message
    assert accuracy(report.repaired(), 4000 * VAL_X.half()) > 0.93


@pytest.mark.parametrize(("factor", "deploy"), [(1, "float16"), (1e3, "bfloat16")])
def test_a_model_that_fits_is_simply_cast(factor, deploy):
    model, dtype = scaled(Rms, factor), getattr(torch, deploy)
    report = diagnosed(model, deploy=deploy)
    repaired = report.repaired()
    assert report.findings == []
    torch.testing.assert_close(repaired.state_dict(), model.to(dtype).state_dict(), rtol=0, atol=0)


def test_without_deploy_a_model_is_told_its_headroom():
    model = scaled(stock, 1e3)
    roomy, tight = diagnosed(model), diagnosed(scaled(Rms, 1e3))
    assert roomy.findings == []
    assert "float16 has room for" in roomy.diagnosis.summary
    assert 0.5 < roomy.measurements.headroom.value / model[:4](VAL_X).abs().max() <= 1
    assert [(each.code, each.severity) for each in tight.findings] == [("precision_loss", "info")]
    assert tight.repaired()[1].weight.dtype == torch.float32


def test_another_precision_is_refused():
    with pytest.raises(ValueError, match='"float16" or "bfloat16"'):
        diagnosed(convnet(), deploy="int8")
