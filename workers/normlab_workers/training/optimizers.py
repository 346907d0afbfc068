"""SGD, AdamW and the learning rate, on PyTorch's fused kernels.

These call the operators beneath `torch.optim`'s classes. The classes import the compiler, which takes over
a second, and their bookkeeping is a fifth of a small network's step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from normlab.spec import NetworkPlan, Training
from normlab.spec.training import SGD, AdamW
from normlab_workers.models.network import norm_parameters


def learning_rate(training: Training, step: int, total_steps: int) -> float:
    """For a step counted from 1. The cosine would reach 0 one step after the last."""
    peak, warmup = training.peak_lr, training.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    if training.schedule == "constant":
        return peak
    return peak * (1 + math.cos(math.pi * (step - 1 - warmup) / (total_steps - warmup))) / 2


@dataclass(frozen=True)
class _Group:
    """Parameters that share a weight decay."""

    parameters: list[Tensor]
    state: dict[str, list[Tensor]]
    update: Callable[..., None]


class Optimizer:
    def __init__(self, model: nn.Module, plan: NetworkPlan, options: SGD | AdamW) -> None:
        of_norms = set() if options.norm_weight_decay is None else norm_parameters(model, plan)
        by_decay: dict[float, list[Tensor]] = {}
        for parameter in model.parameters():
            decay = options.norm_weight_decay if parameter in of_norms else options.weight_decay
            by_decay.setdefault(decay or 0.0, []).append(parameter)
        self._groups = [
            _sgd(parameters, decay, options)
            if isinstance(options, SGD)
            else _adamw(parameters, decay, options)
            for decay, parameters in by_decay.items()
        ]

    @torch.no_grad()
    def step(self, lr: float, skip: Tensor | None = None) -> None:
        """Changes nothing where `skip`, a scalar on the device, is 1."""
        for group in self._groups:
            gradients = [parameter.grad for parameter in group.parameters]
            group.update(group.parameters, gradients, lr=lr, found_inf=skip, maximize=False)

    def state(self) -> dict[str, Tensor]:
        """The live tensors: copy into them to restore a state."""
        return {
            f"{number}.{name}.{index}": tensor
            for number, group in enumerate(self._groups)
            for name, tensors in group.state.items()
            for index, tensor in enumerate(tensors)
        }


def _sgd(parameters: list[Tensor], decay: float, options: SGD) -> _Group:
    buffers = _zeros_like(parameters) if options.momentum else []
    update = partial(
        torch._fused_sgd_,
        momentum_buffer_list=buffers,
        momentum=options.momentum,
        nesterov=options.nesterov,
        dampening=0.0,
        weight_decay=decay,
        is_first_step=False,  # Without dampening, buffers of zeros give the same first step.
    )
    return _Group(parameters, {"momentum": buffers}, update)


def _adamw(parameters: list[Tensor], decay: float, options: AdamW) -> _Group:
    means, squares, step = _zeros_like(parameters), _zeros_like(parameters), parameters[0].new_zeros(())
    fused = partial(
        torch._fused_adamw_,
        exp_avgs=means,
        exp_avg_sqs=squares,
        state_steps=[step] * len(parameters),
        max_exp_avg_sqs=[],
        amsgrad=False,
        beta1=options.betas[0],
        beta2=options.betas[1],
        eps=options.eps,
        weight_decay=decay,
    )

    def update(*tensors: list[Tensor], found_inf: Tensor | None, **settings: float) -> None:
        step.add_(1 if found_inf is None else 1 - found_inf)
        fused(*tensors, found_inf=found_inf, **settings)

    return _Group(parameters, {"exp_avg": means, "exp_avg_sq": squares, "step": [step]}, update)


def _zeros_like(parameters: list[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(parameter) for parameter in parameters]
