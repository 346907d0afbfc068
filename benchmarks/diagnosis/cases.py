"""Faults, and the cases that plant each in every setup."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random

from benchmarks.diagnosis.healthy import SETUPS, Part, healthy_spec, train_rows
from normlab.diagnosis.findings import Code
from normlab.spec import Document, apply_patch


@dataclass(frozen=True)
class Planting:
    fault: Document
    setting: Document = field(default_factory=dict)
    """What the fault needs in order to bite. The twin gets it too."""


@dataclass(frozen=True)
class Case:
    fault: str
    setup: str
    causes: tuple[Code, ...]
    """The right answers."""
    healthy: Document
    twin: Document
    """The planted spec without the fault."""
    planted: Document


@dataclass(frozen=True)
class Draw:
    """One case's healthy spec and its dice."""

    spec: Document
    random: Random
    part: Part

    def pick(self, tuning: list[object], held_out: list[object]) -> object:
        """The parts share no strength of a fault, where it has more than a few."""
        return self.random.choice(tuning if self.part == "tuning" else held_out)

    def variant(self, tuning: list[object], held_out: list[object]) -> Document:
        return {"dataset": self.spec["dataset"].replace("plain", self.pick(tuning, held_out))}


_PLAIN_NORM = {"network.norm": {"type": "batch_norm"}}


def _slow_momentum(draw: Draw) -> Planting:
    return Planting({"network.norm.momentum": draw.pick([0.001, 0.003], [0.0005, 0.002, 0.005])})


def _few_steps(draw: Draw) -> Planting:
    setting = {"training.steps": draw.pick([15, 25], [12, 20, 30]), "network.norm.momentum": 0.5}
    return Planting({"network.norm.momentum": draw.pick([0.1, 0.05], [0.1, 0.03])}, setting)


def _dropout_before_norm(draw: Draw) -> Planting | None:
    if "layers" not in draw.spec["network"]:
        return None
    dropout = {"type": "dropout", "p": draw.pick([0.6, 0.8], [0.7, 0.85])}
    layers = draw.spec["network"]["layers"]
    with_dropout = [new for old in layers for new in ([dropout, old] if old["type"] == "norm" else [old])]
    return Planting({"network.layers": with_dropout})


def _decay_as_momentum(draw: Draw) -> Planting:
    setting = _PLAIN_NORM | {"training.batch_size": draw.pick([8, 12], [8, 10])}
    return Planting({"network.norm.momentum": draw.pick([1.0, 0.99], [0.999, 0.9])}, setting)


def _online_momentum(draw: Draw) -> Planting:
    setting = {"network.norm": {"type": "online_batch_norm"}}
    return Planting({"network.norm.momentum": draw.pick([0.9, 0.5], [0.99, 0.7])}, setting)


def _short_last_batch(draw: Draw) -> Planting:
    size = draw.random.choice([16, 32])
    epochs = max(150 * size // train_rows(draw.spec), 1)
    setting = _PLAIN_NORM | {"training.batch_size": size, "training.epochs": epochs}
    return Planting({"training.drop_last": False}, setting)


def _tiny_batch(draw: Draw) -> Planting:
    """A careful user lowers the learning rate with the batch size, and takes more steps."""
    training = draw.spec["training"]
    fault = {
        "network.norm.ghost_batch_size": None,
        "training.batch_size": draw.pick([2, 2, 4], [2, 2, 3]),
        "training.optimizer.lr": training["optimizer"]["lr"] / 4,
        "training.steps": 2 * training["steps"],
    }
    return Planting(fault)


def _tiny_ghost_batch(draw: Draw) -> Planting:
    return Planting({"network.norm.ghost_batch_size": draw.pick([2, 2, 4], [2, 2, 4])})


def _sorted_data(draw: Draw) -> Planting:
    return Planting(draw.variant(["sorted", "halves"], ["sorted", "blocks"]) | {"training.shuffle": False})


def _shifted_validation(draw: Draw) -> Planting:
    return Planting(draw.variant(["washed", "dim", "noisy"], ["washed", "bright", "scaled"]))


def _untracked_variance(draw: Draw) -> Planting:
    norm = {"type": "online_batch_norm", "momentum": draw.pick([0.01, 0.1], [0.005, 0.05])}
    return Planting({"network.norm.track_variance": False}, {"network.norm": norm})


def _variance_stuck_at_zero(draw: Draw) -> Planting:
    momentum = draw.pick([0.0, 1e-6], [1e-7, 1e-5])
    return Planting({"network.norm.initial_variance": 0.0, "network.norm.momentum": momentum})


def _heavy_weight_decay(draw: Draw) -> Planting:
    decay = draw.pick([0.2, 1.0], [0.3, 0.6]) if _is_sgd(draw) else draw.pick([20.0, 50.0], [30.0, 80.0])
    name = draw.random.choice(["weight_decay", "weight_decay", "norm_weight_decay"])
    return Planting({f"training.optimizer.{name}": decay})


def _huge_learning_rate(draw: Draw) -> Planting:
    return Planting(
        {"training.optimizer": {"type": "sgd", "lr": draw.pick([100, 1e4, 1e8], [300, 1e5, 1e7])}}
    )


def _is_sgd(draw: Draw) -> bool:
    return bool(draw.spec["training"]["optimizer"]["type"] == "sgd")


FAULTS: dict[str, tuple[Callable[[Draw], Planting | None], tuple[Code, ...]]] = {
    "slow momentum": (_slow_momentum, ("stale_statistics",)),
    "few steps": (_few_steps, ("stale_statistics",)),
    "dropout before the norm": (_dropout_before_norm, ("stale_statistics",)),
    "decay typed as momentum": (_decay_as_momentum, ("noisy_statistics",)),
    "online momentum too high": (_online_momentum, ("noisy_statistics",)),
    "short last batch": (_short_last_batch, ("noisy_statistics",)),
    "tiny batch": (_tiny_batch, ("batch_too_small",)),
    "tiny ghost batch": (_tiny_ghost_batch, ("batch_too_small",)),
    "sorted data": (_sorted_data, ("batches_not_shuffled",)),
    "shifted validation data": (_shifted_validation, ("validation_shift",)),
    "untracked variance": (_untracked_variance, ("variance_collapse",)),
    "variance stuck at 0": (_variance_stuck_at_zero, ("variance_collapse",)),
    "heavy weight decay": (_heavy_weight_decay, ("dead_channels",)),
    # It overflows, or it kills the ReLUs first.
    "huge learning rate": (_huge_learning_rate, ("diverged", "dead_channels")),
}
# These bring a norm of their own, so their healthy runs are free to try the other norms.
_WITH_OWN_NORM = {_online_momentum, _untracked_variance, _decay_as_momentum}


def cases(part: Part, seed: int) -> Iterator[Case]:
    for data, net in SETUPS[part]:
        for name, (plant, causes) in FAULTS.items():
            random = Random(f"{part} {seed} {data} {net} {name}")
            healthy = healthy_spec(part, data, net, random, any_norm=plant in _WITH_OWN_NORM)
            if planting := plant(Draw(healthy, random, part)):
                twin = apply_patch(healthy, planting.setting)
                yield Case(name, f"{data} {net}", causes, healthy, twin, apply_patch(twin, planting.fault))
