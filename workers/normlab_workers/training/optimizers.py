"""SGD, AdamW and the learning rate.

The updates are `torch.optim`'s fused operators, called directly. Its classes import the compiler, which
costs a new process 1.2 s, and take 123 µs for an MLP's update against 46 µs (`benchmarks.stock_parts`).
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from normlab.spec import NetworkPlan, Training
from normlab.spec.architecture import is_under
from normlab.spec.modules.tabular import ToMembers
from normlab.spec.training import SGD, AdamW
from normlab_workers.models.network import norm_parameters

_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")


def learning_rate(training: Training, step: int, total_steps: int) -> float:
    """For a step counted from 1. The cosine would reach its end one step after the last."""
    peak, warmup = training.peak_lr, training.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    if training.schedule == "constant":
        return peak
    end = peak * training.final_lr_factor
    return end + (peak - end) * (1 + math.cos(math.pi * (step - 1 - warmup) / (total_steps - warmup))) / 2


class Slot(NamedTuple):
    parameter: Tensor
    state: dict[str, Tensor]


class Group(NamedTuple):
    weight_decay: float
    lr_factor: float


class Optimizer:
    """Leaves alone a parameter that is frozen or has no gradient, as `torch.optim`'s classes do."""

    def __init__(self, groups: Mapping[Group, list[Slot]], options: SGD | AdamW) -> None:
        self.groups, self._options = groups, options

    @classmethod
    def of(cls, model: nn.Module, plan: NetworkPlan, options: SGD | AdamW) -> Self:
        groups: dict[Group, list[Slot]] = {}
        of_norms = set() if options.norm_weight_decay is None else norm_parameters(model, plan)
        # Decay would wipe out the signs by which an ensemble's members differ.
        exempt = {each.weight for each in model.modules() if isinstance(each, ToMembers)}
        for key, parameter in model.named_parameters():
            if parameter.requires_grad:
                decay = options.norm_weight_decay if parameter in of_norms else options.weight_decay
                decay = 0.0 if parameter in exempt else decay
                group = Group(decay or 0.0, 1.0 if is_under(key, plan.head) else options.backbone_lr_factor)
                groups.setdefault(group, []).append(Slot(parameter, _initial_state(parameter, options)))
        return cls(groups, options)

    @torch.no_grad()
    def step(self, lr: float, skip: Tensor | None = None) -> None:
        """Changes nothing where `skip`, a scalar on the device, is 1."""
        for (decay, factor), slots in self.groups.items():
            if reached := [slot for slot in slots if slot.parameter.grad is not None]:
                self._update(reached, lr * factor, decay, skip)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{group}.{name}.{index}": tensor
            for group, slots in enumerate(self.groups.values())
            for index, slot in enumerate(slots)
            for name, tensor in slot.state.items()
        }

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        for key, tensor in self.state().items():
            tensor.copy_(saved[key])

    def _update(self, slots: list[Slot], lr: float, decay: float, skip: Tensor | None) -> None:
        options, parameters = self._options, [slot.parameter for slot in slots]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        shared: dict[str, Any] = {"found_inf": skip, "lr": lr, "weight_decay": decay, "maximize": False}
        if isinstance(options, SGD):
            buffers = [slot.state["momentum"] for slot in slots] if options.momentum else []
            shared |= {"momentum": options.momentum, "nesterov": options.nesterov, "dampening": 0.0}
            torch._fused_sgd_(parameters, gradients, buffers, is_first_step=False, **shared)
            return
        means, squares, steps = ([slot.state[name] for slot in slots] for name in _ADAM_STATE)
        shared |= {"beta1": options.betas[0], "beta2": options.betas[1], "eps": options.eps}
        torch._foreach_add_(steps, [steps[0].new_ones(()) if skip is None else 1 - skip] * len(steps))
        torch._fused_adamw_(parameters, gradients, means, squares, [], steps, amsgrad=False, **shared)


def _initial_state(parameter: Tensor, options: SGD | AdamW) -> dict[str, Tensor]:
    if isinstance(options, SGD):
        # Without dampening, a buffer of zeros gives the same first step as none.
        return {"momentum": torch.zeros_like(parameter)} if options.momentum else {}
    return {
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
        "step": parameter.new_zeros(()),
    }
