"""Runs that start from a pretrained model or a checkpoint, in this process."""

import sys

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional

import normlab_kernels as kernels
from normlab.datasets.format import open_dataset
from normlab_workers import protocol
from normlab_workers.runtime.devices import CPU, check_device
from normlab_workers.training import load_checkpoint
from normlab_workers.training.learner import Learner
from normlab_workers.training.ranks.group import Ranks
from normlab_workers.training.setup import Setup
from tests.datasets.prepared import from_arrays
from tests.pretrained.conftest import images
from tests.support.fake_gpu import fake_gpu
from tests.support.models import stand_in, traced
from tests.training.runs import assert_same_run, run_here, statistics_at, stop_when

RESNET = {"pretrained": "test_resnet", "image_size": 32, "norm": "batch_norm"}
VIT = {"pretrained": "test_vit", "image_size": 32}
START = {"start_from": {"run": 1}}
AUGMENTED = {
    "training.steps": 6,
    "training.random_resized_crop": {"scale": [0.5, 1]},
    "training.optimizer.backbone_lr_factor": 0.1,
    "network.freeze": ["conv1"],
}


def first_network(command):
    return Learner(Setup(command, CPU), Ranks()).model.eval()


def timm_with(name, weights):
    model = timm.create_model(name, num_classes=3).eval()
    model.load_state_dict(weights)
    return model


def prepared(name, pixels):
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (traced(name).mean, traced(name).std))
    return (functional.interpolate(pixels / 255, 32, mode="bilinear").expand(-1, 3, -1, -1) - mean) / std


def as_a_script_would(name, weights, pixels):
    return timm_with(name, weights)(prepared(name, pixels))


def succeeded(command):
    run = run_here(command)
    assert isinstance(run.outcome, protocol.Succeeded), run.log
    return run


def file_of(run, name="model.safetensors"):
    return run.checkpoint("last").folder / name


@pytest.fixture(scope="module")
def pixels(grey):
    return torch.tensor(open_dataset(grey).test.x[:5]).float()


@pytest.fixture(scope="module")
def trained(command):
    return succeeded(command(RESNET, AUGMENTED))


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet", "test_convnext"])
def test_the_network_starts_as_the_pretrained_one_with_a_new_head_and_on_our_kernels(command, pixels, name):
    network = first_network(command({"pretrained": name, "image_size": 32}))

    weights, original = network.state_dict(), stand_in(name).state_dict()
    backbone = traced(name).tensors
    assert all(torch.equal(weights[key], original[key]) for key in backbone)
    torch.testing.assert_close(
        network(pixels), as_a_script_would(name, weights, pixels), rtol=1e-4, atol=1e-4
    )
    norms = [type(module) for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    assert norms == [kernels.BatchNorm2d] * len(traced(name).batch_norms)


def test_every_norm_but_those_of_shortcuts_is_fused(command):
    left = kernels.fusion_report(first_network(command(RESNET))).left

    assert left
    assert all("downsample" in name for name in left)


def test_another_norm_keeps_the_scale_the_shift_and_the_activation(command, pixels):
    name, norm = "test_efficientnet", {"type": "group_norm", "groups": 2}
    network = first_network(command({"pretrained": name, "image_size": 32, "norm": norm}))
    original, x = stand_in(name).bn1, torch.randn(2, stand_in(name).bn1.num_features, 4, 4)

    expected = functional.silu(functional.group_norm(x, 2, original.weight, original.bias))

    torch.testing.assert_close(network.bn1(x), expected)
    assert not any("running" in key for key in network.state_dict())


def test_values_that_are_not_bytes_reach_the_model_with_a_photographs_spread(command, tmp_path):
    values = np.random.default_rng(0).normal(3000, 500, size=(60, 1, 32, 32)).astype(np.float32)
    from_arrays(tmp_path, x=values, y=np.arange(60) % 2)
    architecture = traced("test_resnet")

    scaled = first_network(command(RESNET, dataset=tmp_path))._input(torch.tensor(values))[:, 0]

    photograph = scaled * architecture.std[0] + architecture.mean[0]
    assert (photograph.mean().item(), photograph.std().item()) == pytest.approx((0.449, 0.226), abs=0.005)


def test_every_file_computes_what_timm_does_with_the_checkpoint(trained, pixels):
    expected = as_a_script_would("test_resnet", trained.weights("last"), pixels)

    for model in (
        load_checkpoint(file_of(trained)).eval(),
        torch.export.load(file_of(trained, "model.pt2")).module(),
    ):
        torch.testing.assert_close(model(pixels), expected, rtol=1e-4, atol=1e-4)
    assert trained.of(protocol.Started)[0].backend == "cpu"
    norms = [layer.name for layer in traced("test_resnet").batch_norms]
    assert [layer.layer for layer in trained.of(protocol.StatisticsRecorded)[0].layers] == norms
    assert {layer.layer: layer.place for layer in trained.outcome.measurements.layers} == dict.fromkeys(
        norms, "network.norm"
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_freeze_holds_parameters_and_frozen_holds_statistics(command, frozen):
    learner = Learner(
        setup := Setup(command(RESNET | {"freeze": "backbone", "norm": {"frozen": frozen}}), CPU), Ranks()
    )
    before = {key: tensor.clone() for key, tensor in learner.model.state_dict().items()}

    learner.differentiate(setup.batches.at(1, Ranks()))
    learner.update(0.01)

    moved = {
        key for key, tensor in learner.model.state_dict().items() if not torch.equal(tensor, before[key])
    }
    statistics = {key for key in before if "running" in key or "num_batches" in key}
    assert moved == {"fc.weight", "fc.bias"} | (set() if frozen else statistics)


def test_the_backbone_takes_its_share_of_the_learning_rate(command):
    optimizer = {"type": "sgd", "momentum": 0, "backbone_lr_factor": 0.1}
    learner = Learner(setup := Setup(command(RESNET, {"training.optimizer": optimizer}), CPU), Ranks())
    learner.differentiate(setup.batches.at(1, Ranks()))
    expected = {
        key: parameter.detach() - (0.5 if key.startswith("fc.") else 0.05) * parameter.grad
        for key, parameter in learner.model.named_parameters()
    }

    learner.update(0.5)

    torch.testing.assert_close(dict(learner.model.named_parameters()), expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_it_takes_the_steps_that_a_plain_script_does(command, frozen):
    optimizer = {"type": "sgd", "lr": 0.01}
    setup = Setup(command(RESNET | {"norm": {"frozen": frozen}}, {"training.optimizer": optimizer}), CPU)
    learner = Learner(setup, Ranks())
    plain = timm_with("test_resnet", learner.model.state_dict()).train(not frozen)
    stepper = torch.optim.SGD(plain.parameters(), lr=0.01, momentum=0.9)

    for step in (1, 2, 3):
        batch = setup.batches.at(step, Ranks())
        learner.differentiate(batch)
        learner.update(0.01)
        stepper.zero_grad()
        functional.cross_entropy(plain(prepared("test_resnet", batch.inputs)), batch.targets).backward()
        stepper.step()

    torch.testing.assert_close(learner.model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_paused_run_ends_with_the_same_bits(command, trained):
    paused = run_here(command(RESNET, AUGMENTED), stop_when(statistics_at(2)))
    state = paused.of(protocol.StateSaved)[-1]

    assert_same_run(paused.resumed(state, run_here(command(RESNET, AUGMENTED, resume=state.folder))), trained)


def test_a_vit_learns_a_quantity_and_continues_at_another_size(command, tmp_path):
    data = images(tmp_path, np.linspace(100, 900, 60), (3, 40, 40), {"task": "regression"})
    x = torch.tensor(open_dataset(data).test.x[:5]).float()

    run = succeeded(command(VIT, {"training.optimizer.norm_weight_decay": 0}, dataset=data))

    predicted = load_checkpoint(file_of(run)).eval()(x)
    torch.testing.assert_close(torch.export.load(file_of(run, "model.pt2")).module()(x), predicted)
    assert ((predicted > 0) & (predicted < 1000)).all()
    assert {layer.type for layer in run.of(protocol.StatisticsRecorded)[0].layers} == {"layer_norm"}
    larger = first_network(command(START | {"image_size": 48}, dataset=data, checkpoint=file_of(run)))
    assert larger.pos_embed.shape[1] == 3 * 3 + 1
    assert torch.equal(larger.head.weight, run.weights("last")["head.weight"])


def test_a_run_that_diverges_names_the_layer(command):
    run = run_here(command(VIT, {"training.optimizer": {"type": "sgd", "lr": 1e30}}), publish=False)

    assert run.outcome.code == "diverged", run.log
    assert "first in layer" in run.outcome.message


@pytest.mark.parametrize("network", [RESNET, {"preset": {"type": "convnet", "channels": [4]}}])
def test_a_checkpoint_is_taken_whole_or_without_its_head(command, network, trained, pixels, tmp_path):
    run = trained if network is RESNET else succeeded(command(network))
    checkpoint, weights = file_of(run), run.weights("last")
    renamed = images(tmp_path, np.arange(60) % 3 + 5)

    same = first_network(command(START, {"seeds": [1]}, checkpoint=checkpoint))
    other = first_network(command(START | {"norm": "layer_norm"}, dataset=renamed, checkpoint=checkpoint))

    assert torch.equal(same(pixels), load_checkpoint(checkpoint).eval()(pixels))
    changed = {key for key, tensor in other.named_parameters() if not torch.equal(tensor, weights[key])}
    head = list(dict(other.named_parameters()))[-2:]
    assert changed == set(head)


def test_it_trains_on_a_gpu_as_on_the_cpu_and_continues_there(command, trained):
    patch = AUGMENTED | {"training.steps": 2, "training.schedule": "constant"}
    commands = command(RESNET, patch), command(START, patch, checkpoint=file_of(trained))
    try:
        with fake_gpu():
            first, continued = (
                run_here(each.model_copy(update={"gpus": [0]}), publish=False) for each in commands
            )
    finally:
        check_device.cache_clear()

    for run in (first, continued):
        assert isinstance(run.outcome, protocol.Succeeded), run.log
        assert run.of(protocol.Started)[0].device == "cuda:0"
    assert first.values("train/loss") == pytest.approx(trained.values("train/loss")[:2], rel=1e-3)


def test_a_worker_without_timm_names_the_extra(command, monkeypatch):
    made = command(RESNET)
    monkeypatch.setitem(sys.modules, "timm", None)

    assert "normlab[pretrained]" in run_here(made).outcome.message


@pytest.mark.slow
def test_two_ranks_with_shared_statistics_train_as_one_process_does(command):
    patch = AUGMENTED | {
        "network.norm.statistics_group_size": 0,
        "training.optimizer": {"type": "sgd", "lr": 0.001},
    }

    one, two = (
        run_here(command(RESNET, patch | {"resources.ranks": ranks}), publish=False) for ranks in (1, 2)
    )

    assert isinstance(two.outcome, protocol.Succeeded), two.log
    assert two.values("train/loss") == pytest.approx(one.values("train/loss"), rel=1e-3)


@pytest.mark.slow
def test_onnx_resizes_and_scales_too(command, tmp_path):
    data = images(tmp_path, np.arange(60) % 2, (3, 40, 48))
    run, x = (
        succeeded(command(RESNET, {"checkpoints.onnx": True}, dataset=data)),
        open_dataset(data).test.x[:3],
    )

    (logits,) = onnxruntime.InferenceSession(file_of(run, "model.onnx")).run(None, {"input": np.float32(x)})

    expected = load_checkpoint(file_of(run)).eval()(torch.tensor(x))
    torch.testing.assert_close(torch.tensor(logits), expected, rtol=1e-3, atol=1e-3)
