"""The loop against a plain PyTorch one, and each training option."""

import math
from importlib.metadata import version

import pytest
import torch
from torch import nn

from normlab.datasets.format import open_dataset
from normlab.scores.formulas import class_totals
from normlab.spec import steps_per_epoch
from normlab.version import __version__
from normlab_workers import protocol
from normlab_workers.runtime.channel import Channel
from normlab_workers.training.ranks.group import Ranks
from normlab_workers.training.setup import Setup
from normlab_workers.training.trainer import Trainer
from normlab_workers.training.validation import Validation
from tests.training.runs import assert_same_run, run_here

STEPS = 12


def stock_network(weights):
    network = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(128, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 10)),
    )
    network.load_state_dict({key: tensor for key, tensor in weights.items() if not key.startswith("_input")})
    return network.double()


def sgd_with_options(network):
    norms = [parameter for index in (1, 6) for parameter in network[index].parameters()]
    others = [parameter for index in (0, 5, 8) for parameter in network[index].parameters()]
    groups = [{"params": others}, {"params": norms, "weight_decay": 0}]
    optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.8, nesterov=True, weight_decay=0.1)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / 4, total_iters=3)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS - 4)
    return optimizer, torch.optim.lr_scheduler.SequentialLR(optimizer, [warm_up, cosine], [4])


def plain_sgd(network):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.05)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def adamw(network):
    optimizer = torch.optim.AdamW(network.parameters(), 0.003, (0.8, 0.99), eps=1e-3, weight_decay=0.5)
    return optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer, 1)


@pytest.mark.parametrize(
    ("options", "make_optimizer"),
    [
        ({"optimizer": {"momentum": 0}}, plain_sgd),
        (
            {
                "optimizer": {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1, "norm_weight_decay": 0},
                "warmup_steps": 4,
                "clip_grad_norm": 0.5,
                "label_smoothing": 0.1,
            },
            sgd_with_options,
        ),
        (
            {
                "optimizer": {
                    "type": "adamw",
                    "lr": 0.012,
                    "base_batch_size": 256,
                    "betas": [0.8, 0.99],
                    "eps": 1e-3,
                    "weight_decay": 0.5,
                },
                "schedule": "constant",
            },
            adamw,
        ),
    ],
)
def test_training_matches_a_plain_pytorch_loop_in_float64(command, digits, options, make_optimizer):
    train = command({"training": {"steps": STEPS, "shuffle": False, **options}})
    initial = Trainer(train, Channel(print), Ranks()).model.state_dict()
    network, data = stock_network(initial), open_dataset(digits).train
    optimizer, schedule = make_optimizer(network)
    losses, accuracies, rates = [], [], []
    for rows in torch.arange(STEPS * 64).split(64):
        inputs = (torch.tensor(data.x[rows]).double() - initial["_input.mean"]) / initial["_input.std"]
        logits, labels = network(inputs), torch.tensor(data.y[rows])
        loss = nn.functional.cross_entropy(logits, labels, label_smoothing=options.get("label_smoothing", 0))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), options.get("clip_grad_norm", math.inf))
        losses.append(loss.item())
        accuracies.append((logits.argmax(1) == labels).double().mean().item())
        rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()

    run = run_here(train)
    assert run.values("train/loss") == pytest.approx(losses, rel=1e-4)
    assert run.values("train/accuracy") == accuracies
    assert run.values("lr") == pytest.approx(rates)
    trained = stock_network(run.weights("last")).state_dict()
    torch.testing.assert_close(trained, network.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_run_reports_everything_in_order(command, digits):
    train = command({"training.epochs": 6})
    run, data = run_here(train), open_dataset(digits)
    epoch = steps_per_epoch(train.spec.training, len(data.train))
    results, confusion = run.outcome.results, run.outcome.confusion_matrix

    assert run.events[0] == protocol.Started(
        device="cpu", backend="cpu", versions={"normlab": __version__, "torch": version("torch")}
    )
    assert run.of(protocol.Progress)[0].step == 1
    assert run.steps("train/loss") == list(range(1, 6 * epoch + 1))
    assert run.steps("val/accuracy") == run.steps("val/loss") == [epoch * n for n in range(1, 7)]
    recorded = [event.step for event in run.of(protocol.StatisticsRecorded)]
    assert (recorded[0], recorded[-1], len(set(recorded))) == (0, 6 * epoch, 51)
    assert results.val_accuracy == max(run.values("val/accuracy")) > 0.9
    assert dict(run.points("val/loss"))[results.best_step] == results.val_loss
    assert confusion.classes == list("0123456789")
    hits, samples, _ = class_totals(confusion)
    assert samples.tolist() == torch.tensor(data.test.y).bincount().tolist()
    assert hits.sum() / len(data.test) == results.test_accuracy
    assert run.outcome.measurements.value("running") == pytest.approx(run.values("val/accuracy")[-1])


def test_validation_runs_at_most_fifty_times_and_at_the_last_step(command):
    patch = {"network": {"preset": "mlp", "norm": "none"}, "training": {"steps": 103, "batch_size": 600}}
    run = run_here(command(patch), publish=False)
    assert run.steps("val/accuracy") == [*range(4, 103, 4), 103]
    assert run.of(protocol.Started)[0].backend is None
    assert not run.of(protocol.StatisticsRecorded)


def test_early_stopping_ends_the_run_and_every_series_with_it(command):
    run = run_here(
        command({"training.epochs": 97, "training.early_stopping": {"patience": 2, "min_delta": 0.9}})
    )
    (*_, last) = validations = run.steps("val/accuracy")
    assert len(validations) == 3
    assert run.steps("train/loss")[-1] == run.steps("lr")[-1] == last == run.checkpoint("last").step
    assert run.of(protocol.StatisticsRecorded)[-1].step == last
    assert run.outcome.measurements.steps == last
    assert "Stopping early" in run.log


def test_early_stopping_works_under_a_distant_bound_on_the_epochs(command):
    stopping = {"patience": 2, "min_delta": 0.9}
    patch = {"training.epochs": 100_000, "training.batch_size": 512, "training.early_stopping": stopping}
    run = run_here(command(patch), publish=False)

    assert run.steps("val/accuracy") == [20, 40, 60]  # An epoch has two steps.
    assert [event.step for event in run.of(protocol.StatisticsRecorded)] == [0, 20, 40, 60]
    assert run.outcome.results.best_step in (20, 40, 60)


@pytest.mark.parametrize(("epochs", "stopping", "first"), [(50, {}, 1), (500, {}, 10), (5000, None, 100)])
def test_other_runs_validate_when_they_always_did(command, epochs, stopping, first):
    patch = {"training.epochs": epochs, "training.batch_size": 1024, "training.early_stopping": stopping}
    validation = Validation(Setup(command(patch), torch.device("cpu")), channel=None)

    assert [step for step in range(1, 2 * first + 1) if validation.is_due(step)] == [first, 2 * first]
    assert validation.early_steps() == []


def test_a_seed_gives_the_same_bits_whatever_ran_before_and_leaves_no_state_behind(command):
    patch = {
        "network": {"preset": {"type": "convnet", "channels": [8], "dropout": 0.3}},
        "training.epochs": 1,
    }
    before = torch.get_rng_state(), torch.get_num_threads()
    first = run_here(command(patch))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.get_num_threads() == before[1]
    other = run_here(command({**patch, "seeds": [1], "training.precision": "bfloat16"}), publish=False)
    again = run_here(command(patch))

    assert_same_run(again, first)
    assert other.values("train/loss") != first.values("train/loss")
    files = [run.checkpoint("last").folder / "model.safetensors" for run in (first, again)]
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize("norm", ["batch_norm", "layer_norm", "rms_norm"])
def test_bfloat16_follows_float32_closely_but_not_exactly(command, norm):
    full, half = (
        run_here(
            command({"network.norm": norm, "training": {"steps": 5, "precision": precision}}), publish=False
        )
        for precision in ("float32", "bfloat16")
    )
    assert half.values("train/loss") == pytest.approx(full.values("train/loss"), rel=0.03)
    assert half.values("train/loss") != pytest.approx(full.values("train/loss"), rel=1e-5)
