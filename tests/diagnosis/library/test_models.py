"""Any kind of norm and any wrapper, and that the model and the random states are left as they were."""

import copy
import random
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import normlab
import normlab_kernels
from tests.diagnosis.library.digits import (
    VAL_X,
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


def timm_norm(channels):
    from timm.layers import BatchNormAct2d

    return BatchNormAct2d(channels)


class ChannelsLast(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Around(nn.Module):
    """Gives its norm the images in another shape, and by keyword where it can."""

    def __init__(self, norm, into, back):
        super().__init__()
        self.norm, self.into, self.back = norm, into, back

    def forward(self, x):
        y = self.norm(self.into(x)) if isinstance(self.norm, ChannelsLast) else self.norm(input=self.into(x))
        return self.back(y).reshape(x.shape)


NORMS = {
    "3d": lambda c: Around(nn.BatchNorm3d(c), lambda x: x[:, :, None], lambda y: y),
    "channels last": lambda c: Around(ChannelsLast(c), lambda x: x.flatten(2).mT, lambda y: y.mT),
    "pixels as rows": lambda c: Around(
        nn.BatchNorm1d(c), lambda x: x.movedim(1, 3).flatten(0, 2), lambda y: y.view(-1, 36, c).mT
    ),
    "sync": nn.SyncBatchNorm,
    "lazy": lambda _: nn.LazyBatchNorm2d(),
    "instance": partial(nn.InstanceNorm2d, affine=True, track_running_stats=True),
    "timm": timm_norm,
    "ours": partial(normlab_kernels.BatchNorm2d, activation="relu"),
    "online": normlab_kernels.OnlineBatchNorm,
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_every_kind_of_norm_is_measured_and_recalibrated(norm):
    model = convnet(norm, nn.Identity)
    model(X[:2])
    good = accuracy(fit(model, steps=80))
    report = normlab.diagnose(spoil(model), loader(), val_loader())
    normlab.recalibrate(model, loader())

    assert alarms(report)[0] == "stale_statistics"
    assert report.findings[0].layer in ("1", "1.norm")
    assert report.scores.running < good - 0.05
    assert min(accuracy(model), accuracy(report.repaired()), report.scores.batch) > good - 0.03


def test_recalibrated_statistics_are_those_of_the_data_with_dropout_off():
    model = fit(convnet(between=partial(nn.Dropout, 0.5)), steps=20).train()
    normlab.recalibrate(model, loader(shuffle=False))
    assert model.training
    with torch.no_grad():
        first, second = model.eval()[0](X), model[:6](X)
    torch.testing.assert_close(
        (model[1].running_var, model[1].running_mean), torch.var_mean(first, (0, 2, 3))
    )
    torch.testing.assert_close(model[6].running_var, second.var(0), rtol=0.02, atol=0)


def torchvision_frozen(model):
    from torchvision.ops import FrozenBatchNorm2d

    return FrozenBatchNorm2d(8)


def detr_frozen(model):
    from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

    return DetrFrozenBatchNorm2d(8)


class StaysInEval(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize("frozen", [torchvision_frozen, detr_frozen, lambda _: StaysInEval(8), "by a call"])
def test_frozen_layers_are_left_alone(frozen):
    model = convnet(StaysInEval if frozen == "by a call" else frozen)
    fit(model)
    if frozen == "by a call":
        model[1].__class__ = nn.BatchNorm2d
        model.train()[1].eval()
    report = normlab.diagnose(model, loader(), val_loader())
    normlab.recalibrate(model, loader())

    assert report.health == "healthy"
    assert [layer.frozen for layer in report.measurements.layers] == [True, False]
    assert model[1].running_var.tolist() == [1] * 8


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_wrappers_are_seen_through():
    inner = spoil(healthy())
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(inner))
    report = normlab.diagnose(wrapped, loader(), val_loader())
    normlab.recalibrate(wrapped, loader())
    assert report.findings[0].layer == "6"
    assert report.repaired().state_dict().keys() == inner.state_dict().keys()
    assert accuracy(inner) > 0.95


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions(dtype):
    report = normlab.diagnose(spoil(healthy()).to(dtype), loader(), val_loader(), samples=256)
    assert alarms(report) == ["stale_statistics"]
    assert accuracy(report.repaired(), VAL_X.to(dtype)) > 0.95


def test_a_model_that_deepcopy_refuses():
    model = spoil(healthy())
    model.lock, model.last_output = threading.Lock(), model(X[:2])
    assert accuracy(normlab.diagnose(model, loader(), val_loader()).repaired()) > 0.95


def test_a_layer_that_only_training_runs_is_reported_as_not_measured():
    model = healthy()
    model[0].auxiliary = nn.BatchNorm1d(3)
    assert "never runs them: 0.auxiliary" in normlab.diagnose(model, loader(), val_loader()).diagnosis.summary


def test_nothing_is_called_healthy_that_could_not_be_measured():
    model = spoil(healthy())
    with pytest.raises(ValueError, match="in place of its copy"):
        normlab.diagnose(model, loader(), forward=lambda _, batch: model(batch[0]))
    with pytest.raises(ValueError, match="TorchScript"), pytest.warns((DeprecationWarning, FutureWarning)):
        normlab.diagnose(torch.jit.script(model), loader())
    with pytest.raises(ValueError, match="never run"):
        normlab.diagnose(convnet(lambda _: nn.LazyBatchNorm2d()), loader())


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.01 * (random.random() + np.random.rand() + torch.rand(())), y


@pytest.mark.parametrize("fails_at", [None, 1, 7, 12])
def test_everything_is_left_as_it_was_also_after_an_error(fails_at):
    model, generator, calls = spoil(healthy()).train(), torch.Generator().manual_seed(0), []
    model[2].eval()
    model(X[:8]).sum().backward()

    def state():
        modes = [
            (each.training, len(each._forward_pre_hooks), len(each._forward_hooks))
            for each in model.modules()
        ]
        tensors = [
            *model.state_dict().values(),
            model[0].weight.grad,
            torch.get_rng_state(),
            generator.get_state(),
        ]
        return modes, [each.tolist() for each in tensors], random.getstate(), np.random.get_state()[1:3]

    def forward(model, batch):
        calls.append(model)
        if len(calls) == fails_at:
            raise KeyboardInterrupt
        return model(batch[0].mul_(1))

    before, batches = copy.deepcopy(state()), DataLoader(Noisy(X, Y), 32, shuffle=True, generator=generator)
    try:
        normlab.diagnose(model, batches, val_loader(), forward=forward)
    except KeyboardInterrupt:
        assert len(calls) == fails_at
    else:
        assert fails_at is None
    np.testing.assert_equal(state(), before)


def test_a_healthy_model_takes_six_passes_over_a_bounded_number_of_samples():
    model, seen, loaded = healthy(), [], []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))

    def endless(x, y):
        while True:
            for batch in loader(x, y):
                loaded.append(len(batch[0]))
                yield batch

    report = normlab.diagnose(model, endless(X, Y), endless(X, Y), samples=512)
    assert (report.scores.samples, sum(loaded)) == (512, 2 * 512)
    assert 6 * 512 <= sum(seen) <= 6.5 * 512


def test_a_report_refuses_to_repair_weights_that_have_moved_on():
    model = spoil(healthy())
    report = normlab.diagnose(model, loader(), val_loader())
    fit(model, steps=1)
    with pytest.raises(ValueError, match="have changed"):
        report.repaired()


def test_the_page_is_one_file_in_which_names_stay_text(tmp_path):
    model = nn.Sequential()
    model.add_module("<script>alert(1)</script>", spoil(healthy()))
    report = normlab.diagnose(model, loader(), val_loader())
    report.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()

    assert "&lt;script&gt;alert(1)&lt;/script&gt;.6" in page
    assert not any(mark in page for mark in ("<script", "http", "src="))
    assert page.count("<circle") == 2 * 32
    assert report._repr_html_() in page


def test_no_web_queue_or_database_library_is_imported():
    program = (
        "import sys, torch, normlab;"
        "normlab.diagnose(torch.nn.BatchNorm1d(3), torch.randn(64, 3).split(8));"
        "print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    unwanted = {
        "fastapi",
        "starlette",
        "uvicorn",
        "httpx",
        "celery",
        "kombu",
        "redis",
        "sqlalchemy",
        "duckdb",
        "numba",
    }
    assert "normlab.diagnosis.library" in modules.split()
    assert not unwanted & set(modules.split())


def compiled(model):
    model.forward = torch.compile(model.forward)


def wrapped_in_a_closure(model):
    forward = model.forward
    model.forward = torch.autocast("cpu", enabled=False)(lambda x: forward(x))


def wrapped_in_a_script(model):
    exec("inner = model.forward; model.forward = lambda x: inner(x)", {"model": model})


def bound_by_a_default(model):
    model[6].forward = partial(lambda x, forward=model[6].forward: forward(x))


@pytest.mark.parametrize("bind", [compiled, wrapped_in_a_closure, wrapped_in_a_script, bound_by_a_default])
def test_an_attribute_that_is_bound_to_the_original_follows_the_copy(bind):
    model = spoil(healthy()).train()
    bind(model)
    before = copy.deepcopy(model.state_dict())
    report = normlab.diagnose(model, loader(), val_loader(), samples=256)

    assert (alarms(report), report.findings[0].layer) == (["stale_statistics"], "6")
    assert accuracy(report.repaired()) > 0.95
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
