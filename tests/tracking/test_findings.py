"""What only training shows: each fault warns once, and no sound loop does."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from normlab.tracking import TrackingWarning, track
from tests.tracking.conftest import Loop, Net, batch


def frozen_backbone(loop, run):
    loop.model.body.requires_grad_(False)
    loop.train(run, 8)


def frozen_backbone_without_gradients(loop, run):
    loop.model.body.requires_grad_(False)
    loop.model.body.forward = torch.no_grad()(loop.model.body.forward)
    loop.train(run, 8)


def validating_in_train_mode(context):
    def scenario(loop, run):
        for _ in range(2):
            loop.train(run, 3)
            with context():
                loop.loss(), loop.loss()

    return scenario


def staying_in_eval_mode(loop, run):
    loop.train(run, 3)
    loop.model.eval()
    loop.train(run, 8)


def never_in_train_mode(loop, run):
    loop.model.eval()
    loop.train(run, 8)


def checkpointing(reentrant):
    def scenario(loop, run):
        loop.model.forward = lambda x: checkpoint(
            loop.model.head, loop.model.body(x), use_reentrant=reentrant
        )
        loop.train(run, 5)

    return scenario


def accumulating(loop, run):
    loop.train(run, 6, accumulate=4)


def frozen_properly(loop, run):
    loop.model.body.requires_grad_(False).eval()
    loop.train(run, 6)


def freezing_every_norm_midway(loop, run):
    loop.train(run, 3)
    for module in loop.model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.eval()
    loop.train(run, 6)


def validating_in_eval_mode(loop, run):
    for _ in range(4):
        loop.train(run, 2)
        loop.model.eval()
        with torch.no_grad():
            loop.loss()
        loop.loss().backward()  # As for a saliency map or an adversarial example.
        loop.model.train()


def two_views_in_one_step(loop, run):
    for _ in range(6):
        (loop.loss() + loop.loss()).backward()
        loop.optimizer.step()


def a_copy_runs_in_train_mode(loop, run):
    loop.train(run, 2)
    with torch.no_grad():
        copy.deepcopy(loop.model)(batch()[0])
    loop.train(run, 2)


def recalibrating_for_swa(loop, run):
    loop.train(run, 2)
    torch.optim.swa_utils.update_bn([batch(), batch()], loop.model)


def an_unused_frozen_teacher(loop, run):
    loop.model.forward = lambda x: loop.model.head(x.repeat(1, 2))
    loop.model.body.requires_grad_(False)
    loop.train(run, 6)


def generating_for_a_critic(loop, run):
    critic = Loop(nn.Linear(2, 1))
    for _ in range(4):
        for _ in range(5):
            critic.model(loop.model(batch()[0]).detach()).mean().backward()
            critic.optimizer.step()
        loop.step()


def noticed(scenario, loop):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with track(loop.model) as run:
            scenario(loop, run)
    ours = [each for each in caught if each.category is TrackingWarning]
    assert [str(each.message) for each in ours] == [f"{each.code}: {each.message}" for each in run.findings]
    assert all("tests/tracking" in each.filename for each in ours)
    return [(finding.code, finding.layer) for finding in run.findings]


@pytest.mark.parametrize(
    ("scenario", "code", "layer"),
    [
        (frozen_backbone, "frozen_but_updating", "body.1"),
        (frozen_backbone_without_gradients, "frozen_but_updating", "body.1"),
        (validating_in_train_mode(torch.no_grad), "updated_without_training", "body.1"),
        (validating_in_train_mode(torch.inference_mode), "updated_without_training", "body.1"),
        (validating_in_train_mode(torch.enable_grad), "updated_without_training", "body.1"),
        (staying_in_eval_mode, "training_in_eval_mode", "body.1"),
        (never_in_train_mode, "training_in_eval_mode", "body.1"),
        (checkpointing(reentrant=True), "updated_twice", "head.1"),
        (checkpointing(reentrant=False), "updated_twice", "head.1"),
    ],
)
def test_a_fault_warns_once(scenario, code, layer):
    assert noticed(scenario, Loop()) == [(code, layer)]


@pytest.mark.parametrize(
    "scenario",
    [
        accumulating,
        frozen_properly,
        freezing_every_norm_midway,
        validating_in_eval_mode,
        two_views_in_one_step,
        a_copy_runs_in_train_mode,
        recalibrating_for_swa,
        an_unused_frozen_teacher,
        generating_for_a_critic,
    ],
)
def test_a_sound_loop_does_not(scenario):
    assert noticed(scenario, Loop()) == []


def test_fine_tuning_in_eval_mode_from_the_start_is_a_method():
    (loop := Loop()).step()
    assert noticed(never_in_train_mode, loop) == []


@pytest.mark.parametrize("log_every", [1, 5])
def test_the_step_at_which_a_statistic_stopped_being_finite(log_every, recwarn):
    loop = Loop()
    with track(loop.model) as run:
        for step in range(1, 12):
            loss = loop.loss(scale=1e30 if step == 7 else 1)
            loss.backward()
            loop.optimizer.zero_grad()  # As a gradient scaler would, it drops the bad gradient.
            loop.optimizer.step()
            if step % log_every == 0:
                run.log({"loss": loss}, step=step)
            assert len(recwarn) == (step >= 7)

    assert "statistics_not_finite: At step 7," in str(recwarn.pop(TrackingWarning).message)
    assert (run.findings[0].layer, run.findings[0].severity) == ("body.1", "error")


@pytest.mark.parametrize(
    ("scenario", "codes"),
    [
        (validating_in_eval_mode, []),
        (frozen_backbone, ["frozen_but_updating"]),
        (validating_in_train_mode(torch.no_grad), ["updated_without_training"]),
        (staying_in_eval_mode, ["training_in_eval_mode"]),
    ],
)
def test_a_compiled_model_stays_one_graph_and_is_watched(scenario, codes):
    torch.compiler.reset()
    loop = Loop(torch.compile(Net(), backend="aot_eager", fullgraph=True))

    assert [code for code, _ in noticed(scenario, loop)] == codes
