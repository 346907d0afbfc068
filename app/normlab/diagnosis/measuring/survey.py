"""What a few samples show of a model: which norms run and how often, and whether its output is steady."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from normlab.diagnosis.measurements import Instability
from normlab.diagnosis.measuring.copies import (
    WithoutDropout,
    device_of,
    light_copy,
    private_randomness,
    watching_inputs,
)
from normlab.diagnosis.measuring.norms import Norm, find_norms
from normlab.diagnosis.measuring.splits import Forward, Split, tensors_in

_VALUES_COMPARED = 2**16
# Relative to the largest value. Some of a GPU's kernels add in another order each time.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-2


@dataclass
class Survey:
    norms: list[Norm] = field(default_factory=list)
    """Those that run in eval mode, in the order of their first calls."""
    calls: Counter[str] = field(default_factory=Counter)
    """The most that one call of the model makes to each."""
    rows_per_sample: dict[str, int] = field(default_factory=dict)
    """More than 1 where a model folds its time steps or points into the batch."""
    dropouts: dict[str, list[str]] = field(default_factory=dict)
    """For each norm, those that ran since the norm before."""
    frozen: set[str] = field(default_factory=set)
    stateless: list[str] = field(default_factory=list)
    """The batch norms that use their batch's statistics even in eval mode."""
    randomness: Instability | None = None
    is_dropout_to_blame: bool = False
    batch_dependence: Instability | None = None

    @property
    def stateful(self) -> list[Norm]:
        return [norm for norm in self.norms if norm.has_running_statistics]

    @property
    def has_statistics(self) -> bool:
        return bool(self.stateful or self.stateless)

    @property
    def learning(self) -> list[Norm]:
        """Those whose statistics can be estimated afresh."""
        kept = (norm for norm in self.norms if norm.has_running_statistics or norm.name in self.stateless)
        return [norm for norm in kept if norm.name not in self.frozen]


def survey(model: nn.Module, forward: Forward, split: Split) -> Survey:
    copied, found = light_copy(model), Survey(frozen=_frozen_layers(model))
    rows, *others = split.few()

    def run(rows: Tensor = rows) -> Any:
        return forward(copied, split.take(rows))

    with private_randomness(device_of(model)):
        _follow_calls(model, copied, run, len(rows), found)
    with private_randomness(device_of(model)):
        output = run()  # Without hooks, which make PyTorch's transformers take another path.
        is_random = differ(output, run())
    with private_randomness(device_of(model)):
        if is_random and (source := _first_to_differ(copied, run, run, slice(None))) is not None:
            found.randomness = Instability(module=source)
            with WithoutDropout():
                found.is_dropout_to_blame = not differ(run(), run())

    def with_same_draws(rows: Tensor) -> Any:
        with private_randomness(device_of(model)):
            return run(rows)

    if found.stateless:
        first = copied.get_submodule(found.stateless[0])
        found.batch_dependence = Instability(
            module=found.stateless[0], places=found.stateless, stays_in_train_mode=first.training
        )
    elif others and differ(output, with_same_draws(others[0]), slice(1), len(rows)):
        runs = (partial(with_same_draws, each) for each in (rows, others[0]))
        source = _first_to_differ(copied, next(runs), next(runs), slice(1))
        found.batch_dependence = None if source is None else Instability(module=source)
    return found


def _frozen_layers(model: nn.Module) -> set[str]:
    """Those that stay in eval mode when the model trains: by their class, its `train`, or a user's call."""
    norms = [norm for norm in find_norms(model) if norm.has_running_statistics]
    is_training = any(each.training and any(True for _ in each.parameters(False)) for each in model.modules())
    in_train_mode = model if is_training else light_copy(model)
    if not is_training:
        in_train_mode.train()
    return {
        norm.name for norm in norms if norm.is_always_frozen or not norm.within(in_train_mode).module.training
    }


def _follow_calls(
    model: nn.Module, copied: nn.Module, run: Callable[[], Any], samples: int, found: Survey
) -> None:
    own, calls, dropouts = {norm.name: norm for norm in find_norms(model)}, Counter[str](), list[str]()

    def observe(norm: Norm, x: Tensor) -> None:
        if norm.name not in found.calls:
            found.norms.append(own[norm.name])
            found.rows_per_sample[norm.name] = max(len(x) // samples, 1)
            found.dropouts[norm.name] = dropouts.copy()
            reads_its_batch = norm.module.training or not norm.has_running_statistics
            if norm.type == "batch_norm" and reads_its_batch and norm.can_keep_statistics:
                found.stateless += [] if norm.is_always_frozen else [norm.name]
        dropouts.clear()
        calls[norm.name] += 1
        found.calls |= calls

    def note_dropout(name: str, *_: object) -> None:
        dropouts.append(name)

    with ExitStack() as hooks:
        hooks.enter_context(copied.register_forward_pre_hook(lambda *_: calls.clear()))
        hooks.enter_context(watching_inputs([norm.within(copied) for norm in own.values()], observe))
        for name, module in copied.named_modules():
            if isinstance(module, _DropoutNd) and module.p:
                hooks.enter_context(module.register_forward_hook(partial(note_dropout, name)))
        run()


class _Call(NamedTuple):
    module: str
    inputs: list[Tensor]
    outputs: list[Tensor]


def _first_to_differ(
    model: nn.Module, one: Callable[[], Any], other: Callable[[], Any], rows: slice
) -> str | None:
    """The innermost module that gave these rows another output for the same input."""
    for a, b in zip(_trace(model, one, rows), _trace(model, other, rows), strict=False):
        if a.module == b.module and not differ(a.inputs, b.inputs) and differ(a.outputs, b.outputs):
            return a.module
    return None


def _trace(model: nn.Module, run: Callable[[], Any], rows: slice) -> list[_Call]:
    """Every module's call, in the order in which they return."""
    entered: list[list[Tensor]] = []
    returned: list[_Call] = []

    def excerpts(nested: Any) -> list[Tensor]:
        flat = [torch.atleast_1d(tensor)[rows].flatten() for tensor in tensors_in(nested)]
        return [values[:: len(values) // _VALUES_COMPARED + 1].clone() for values in flat]

    def leave(name: str, _module: nn.Module, _arguments: object, output: Any) -> None:
        returned.append(_Call(name, entered.pop(), excerpts(output)))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                enter = module.register_forward_pre_hook(
                    lambda _, *given: entered.append(excerpts(given)), with_kwargs=True
                )
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(partial(leave, name)))
        run()
    return returned


def differ(one: Any, other: Any, rows: slice = slice(None), samples: int | None = None) -> bool:
    """With `samples`, only the tensors that have a row for each are compared."""
    pairs: Sequence[tuple[Tensor, Tensor]] = list(zip(tensors_in(one), tensors_in(other), strict=False))
    if samples is not None:
        pairs = [(a[rows], b[rows]) for a, b in pairs if a.shape[:1] == b.shape[:1] == (samples,)]
    return not all(are_close(a, b) for a, b in pairs)


def are_close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not a.numel():
        return a.shape == b.shape
    tolerance = _HALF_TOLERANCE if a.dtype in (torch.float16, torch.bfloat16) else _TOLERANCE
    a, b = (each.float().nan_to_num(0, 0, 0) for each in (a, b))
    return bool((a - b).abs().max() <= tolerance * a.abs().max())
