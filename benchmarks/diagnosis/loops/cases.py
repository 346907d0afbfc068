"""The faults, each planted in a healthy twin. The two parts share no seed, and few strengths."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.diagnosis.healthy import Part
from benchmarks.diagnosis.loops.models import PRETRAINED, SCRATCH, Recipe
from normlab.diagnosis.findings import Code

States = dict[str, dict[str, Tensor]]


@dataclass(frozen=True)
class Case:
    fault: str
    code: Code
    twin: Recipe
    recipe: Recipe
    damage: Callable[[nn.Module, States], None] | None = None
    """What happens to the model after training."""
    shift: Callable[[Tensor], Tensor] | None = None
    """What happens to the validation and test images."""


def _leave_buffers(source: str, share: float, model: nn.Module, states: States) -> None:
    for key, buffer in model.named_buffers():
        if buffer.is_floating_point():
            buffer.lerp_(states[source][key], share)


def _overflow(seed: int, model: nn.Module, _: States) -> None:
    variances = [buffer for key, buffer in model.named_buffers() if key.endswith("running_var")]
    Random(seed).choice(variances)[0] = torch.nan


def _zoomed(factor: float, x: Tensor) -> Tensor:
    grid = functional.affine_grid((torch.eye(2, 3) / factor).expand(len(x), 2, 3), list(x.shape), False)
    return functional.grid_sample(x, grid, align_corners=False)


def _after_training(twin: Recipe, pick: Callable[..., float]) -> Iterator[Case]:
    def case(fault: str, code: Code, **planted: object) -> Case:
        return Case(fault, code, twin, twin, **planted)

    old = pick([0.1, 0.3], [0.15, 0.25]) if twin.model in PRETRAINED else pick([0.2, 0.5], [0.3, 0.4, 0.6])
    yield case("statistics of other data", "stale_statistics", damage=partial(_leave_buffers, "initial", old))
    early = partial(_leave_buffers, "early", pick([0.5, 1], [0.4, 0.7, 1]))
    yield case("weights copied without buffers", "stale_statistics", damage=early)
    yield case("an overflow", "statistics_not_finite", damage=partial(_overflow, twin.seed))
    scale, offset = pick([0.5, 0.7], [0.4, 0.6, 1.6]), pick([0, 0.1], [0, 0.05, 0.15])
    yield case("validation scaled otherwise", "validation_shift", shift=lambda x: x * scale + offset)
    if twin.model not in ("segmenter", "regressor"):  # Their labels would have to be zoomed too.
        yield case(
            "validation zoomed", "validation_shift", shift=partial(_zoomed, pick([1.08, 1.2], [1.1, 1.15]))
        )


def _in_training(twin: Recipe, pick: Callable[..., float]) -> Iterator[Case]:
    def case(fault: str, code: Code, setting: Recipe = twin, **planted: object) -> Case:
        return Case(fault, code, setting, replace(setting, **planted))

    yield case("slow momentum", "stale_statistics", momentum=pick([0.003, 0.008], [0.002, 0.005, 0.01]))
    yield case("dropout before the norms", "stale_statistics", dropout=pick([0.3, 0.5], [0.4, 0.6]))
    small = replace(twin, batch_size=8, steps=2 * twin.steps)
    yield case("Keras's momentum", "noisy_statistics", small, momentum=pick([0.99], [0.9, 0.999]))
    tiny = 1 if twin.model in ("convnet", "segmenter") else 2
    yield case("tiny batches", "batch_too_small", batch_size=tiny, steps=5 * twin.steps, lr=twin.lr / 3)
    yield case("a sampler that groups classes", "batches_not_shuffled", order="by_class")
    yield case(
        "two kinds of batch", "batches_not_shuffled", order="two_kinds", other_kind=pick([0.2, 3], [0.3, 4])
    )
    yield case("a shared norm", "shared_layer", shares_a_norm=True)
    leaky = {"dropout": pick([0.3, 0.5], [0.4, 0.6]), "dropout_ignores_eval": True}
    yield case("dropout that ignores eval()", "random_in_eval", **leaky)
    if tiny == 1:  # PyTorch refuses a single row of a table outright.
        yield case("no running statistics", "batch_dependent", tracks_statistics=False)


def healthy_recipe(part: Part, seed: int, model: str, number: int) -> Recipe:
    random = Random(f"{part} {seed} {model} {number}")
    own_seed = random.randrange(10**6)
    if model in PRETRAINED:
        return Recipe(model, own_seed, 70, 32, 3e-4 if number else 1e-3, frozen=number > 0)
    steps, batch_size = (
        random.choice([200, 250, 300]),
        random.choice([16, 32, 40] if model == "segmenter" else [32, 40, 64]),
    )
    return Recipe(
        model, own_seed, steps, batch_size, random.choice([3e-3, 1e-2]), flips=random.random() < 0.3
    )


def healthy_recipes(part: Part, seed: int) -> Iterator[Recipe]:
    for model in (*SCRATCH, *PRETRAINED):
        count = 2 if model in PRETRAINED else 6 if part == "tuning" else 14
        yield from (healthy_recipe(part, seed, model, number) for number in range(count))


def cases(part: Part, seed: int) -> Iterator[Case]:
    for model in (*SCRATCH, *PRETRAINED):
        for number in range(1 if model in PRETRAINED or part == "tuning" else 2):
            twin = healthy_recipe(part, seed, model, number)
            random = Random(twin.seed)

            def pick(tuning: list[float], held_out: list[float], random: Random = random) -> float:
                return random.choice(tuning if part == "tuning" else held_out)

            yield from _after_training(twin, pick)
            yield from _in_training(twin, pick) if model in SCRATCH else ()
