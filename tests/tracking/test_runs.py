"""`normlab.track` against a real service."""

import argparse
import math
import pickle
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from normlab.errors import Invalid, NormlabError, Unauthorized
from normlab.tracking import TrackingWarning, track
from tests.support.fake_gpu import fake_gpu
from tests.tracking.conftest import Loop, Net, batch


def test_a_loop_becomes_a_run_like_any_other(client, name, spools, tmp_path):
    loop = Loop()
    with track(loop.model, name, parameters={"lr": 0.1}, seed=2, tags="mine", run_name="first") as run:
        losses = loop.train(run, 100)
        run.log({"val/accuracy": np.float32(0.5), "odd <name>": math.inf})
        run.save()

    stored, state = client.run(run.id), loop.model.state_dict()
    assert (stored.status, stored.step, stored.score, stored.device) == ("succeeded", 100, 0.5, "cpu")
    assert (stored.parameters, stored.seed, stored.tags, stored.name) == ({"lr": 0.1}, 2, ["mine"], "first")
    series = client.metrics(run.id)
    assert series["train/loss"].values == [loss.item() for loss in losses]
    assert (series["odd <name>"].steps, series["odd <name>"].values) == ([100], [math.inf])
    assert [each.layer for each in client.recorded_layers(run.id)] == ["body.1", "head.1", "head.3"]
    history = client.statistics(run.id, "head.1")
    assert (history.steps[0], history.steps[-1]) == (0, 100)
    assert 20 < len(history.steps) < 60
    assert history.series["running_var"][0] == [1] * 8
    assert history.series["running_var"][-1] == state["head.1.running_var"].tolist()
    (weights,) = client.download(run.id, tmp_path, ref="last")
    torch.testing.assert_close(safetensors.torch.load_file(weights), state, rtol=0, atol=0)
    assert list(spools.iterdir()) == []


def test_it_changes_no_bit_and_leaves_no_hook():
    plain = Loop()
    for _ in range(10):
        plain.step()
    random_state = torch.get_rng_state()

    loop = Loop()
    with track(loop.model) as run:
        loop.train(run, 10)
        run.save()
        assert b"normlab" not in pickle.dumps(loop.model)

    torch.testing.assert_close(loop.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(module._forward_hooks for module in loop.model.modules())


def test_a_step_does_not_wait_for_a_device_that_is_behind(client, name):
    waits = []

    class NeverReady:
        record = query = staticmethod(lambda *_: False)
        synchronize = staticmethod(lambda: waits.append(1))

    with fake_gpu() as gpu, patch("torch.cuda.Event", NeverReady), patch("torch.cuda.current_stream"):
        loop = Loop(device=gpu.device)
        with track(loop.model, name) as run:
            gpu.reads.clear()
            losses = loop.train(run, 5)
            assert set(gpu.reads) == {("copy to the host", "host_copies.py:request")}
            assert not waits

    assert client.metrics(run.id)["train/loss"].values == [loss.item() for loss in losses]
    assert client.statistics(run.id, "body.1").steps == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyError("x\ud800"), "failed", "KeyError: 'x"),
        (KeyboardInterrupt(), "cancelled", None),
        (SystemExit(0), "succeeded", None),
    ],
)
def test_an_exception_ends_it_and_passes_on(client, name, error, status, message):
    with pytest.raises(type(error)), track(Net(), name) as run:
        raise error

    stored = client.run(run.id)
    assert (stored.status, stored.error and stored.error.message[:12]) == (status, message)


def test_runs_with_one_name_are_ranked_over_parameters_and_seeds(client, name):
    for lr, seed, accuracy in [(1, 0, 0.2), (1, 1, 0.4), (2, 0, 0.8)]:
        arguments = argparse.Namespace(lr=lr, seed=seed, data=Path("x"), act=nn.ReLU, clip=math.inf)
        with track(Net(), name, parameters=arguments) as run:
            run.log({"val_acc": accuracy})

    summary = client.summary(client.run(run.id).experiment_id)
    assert [(item.runs, item.rank) for item in summary.items] == [(2, 2), (1, 1)]
    assert summary.items[1].parameters == {"act": "ReLU", "clip": "Infinity", "data": "x", "lr": 2}


def test_a_finding_joins_the_diagnosis(client, name):
    loop = Loop()
    loop.model.body.requires_grad_(False)
    with pytest.warns(TrackingWarning), track(loop.model, name) as run:
        loop.train(run, 5)

    assert client.diagnosis(run.id).findings == run.findings != []
    assert client.run(run.id).health == "warning"


@pytest.mark.filterwarnings("error::normlab.tracking.TrackingWarning")
def test_a_report_is_stored(client, name):
    loop, batches = Loop(), [batch() for _ in range(20)]
    with track(loop.model, name) as run:
        loop.train(run, 100)
        loop.model.body[1].running_mean += 10
        report = run.diagnose(batches[:10], batches[10:])

    assert [finding.code for finding in report.findings] == ["stale_statistics"]
    assert client.diagnosis(run.id) == report.diagnosis
    assert (client.run(run.id).health, client.run(run.id).score) == ("error", report.scores.running)
    assert client.statistics(run.id, "body.1").true_mean == report.measurements.layers[0].true_mean


@pytest.mark.parametrize(("trains_on", "step", "health"), [(True, 20, None), (False, 25, "error")])
def test_a_diagnosis_is_that_of_its_own_step(client, name, trains_on, step, health):
    loop = Loop()
    with track(loop.model, name) as run:
        loop.train(run, 20)
        then = loop.model.body[1].running_mean.add_(10).tolist()
        run.diagnose([batch() for _ in range(10)])
        loop.train(run, 5) if trains_on else run.log({"test/accuracy": 0.5}, step=25)

    assert (client.diagnosis(run.id).step, client.run(run.id).health) == (step, health)
    assert client.statistics(run.id, "body.1").diagnosed_mean == then
    assert run.findings == []


def test_what_training_showed_comes_first_in_the_report(client, name):
    loop = Loop()
    with pytest.warns(TrackingWarning), track(loop.model, name) as run, torch.no_grad():  # noqa: PT031
        loop.loss(scale=100)
        report = run.diagnose([batch() for _ in range(10)])

    assert report.findings[0].code == "updated_without_training"
    assert client.diagnosis(run.id) == report.diagnosis


def test_steps_in_any_order_and_after_the_end(client, name):
    with track(Net(), name) as run:
        for step, value in [(5, 1), (0, 2), (5, 3), (None, 4)]:
            run.log({"a": value}, step=step)
    run.log({"test/accuracy": 0.5})

    series = client.metrics(run.id)
    assert (series["a"].steps, series["a"].values, series["test/accuracy"].steps) == (
        [0, 5, 6],
        [2, 3, 4],
        [6],
    )


def test_lazy_tied_and_channels_last_models(client, name, tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3), nn.LazyBatchNorm2d())
    model[1].weight = model[0].to(memory_format=torch.channels_last).weight
    with track(model, name) as run:
        model(torch.randn(2, 2, 6, 6))
        run.log({}, step=1)
        run.save("best")

    model.load_state_dict(safetensors.torch.load_file(client.download(run.id, tmp_path)[0]))
    assert client.statistics(run.id, "2").steps == [1]


@pytest.mark.parametrize(
    ("values", "step", "cause"),
    [
        ({"a": torch.ones(3)}, 1, r"a: must be one number, not a tensor of shape \(3,\)"),
        ({"a": None}, 1, "a: must be one number"),
        ({"": 1}, 1, "at least 1 character"),
        ({"a": 1}, 0.5, "step: must be a whole number"),
        (0.5, 1, "must map names to numbers"),
    ],
)
def test_what_cannot_be_logged_says_why(values, step, cause):
    with track(Net()) as run, pytest.raises(Invalid, match=cause):
        run.log(values, step=step)


def test_a_wrong_token_or_path_is_an_error_at_once(client, spools):
    with pytest.raises(Unauthorized, match="NORMLAB_TOKEN"):
        track(Net(), token="wrong")
    with pytest.raises(NormlabError, match="Check the address"):
        track(Net(), url=f"{client.url}/elsewhere")
    assert list(spools.iterdir()) == []


DDP_SCRIPT = """
import sys, torch, normlab.tracking
from tests.tracking.conftest import Loop, Net

torch.distributed.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
loop = Loop(torch.nn.parallel.DistributedDataParallel(Net()))
with normlab.tracking.track(loop.model, sys.argv[3]) as run:
    loop.train(run, 5)
    run.save()
assert run.findings == []
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_under_ddp_one_rank_reports(client, name, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", DDP_SCRIPT, f"file://{tmp_path}/group"]
    with subprocess.Popen([*command, "0", name]) as first, subprocess.Popen([*command, "1", name]) as second:
        pass

    assert (first.returncode, second.returncode) == (0, 0)
    (run,) = client.experiment(client.experiments(search=name)[0].id).runs
    assert client.statistics(run.id, "body.1").steps[-1] == 5
