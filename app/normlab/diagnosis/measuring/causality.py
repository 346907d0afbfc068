"""Whether a model's outputs depend on later inputs only through its norms."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from normlab.diagnosis.measurements import FutureLeak
from normlab.diagnosis.measuring.copies import device_of, private_randomness
from normlab.diagnosis.measuring.splits import main_input, main_tensor, map_leaves, tensors_in
from normlab.diagnosis.measuring.survey import are_close
from normlab.diagnosis.measuring.trials import Trials

_SHORTEST = 4


def try_changing_the_future(trials: Trials) -> None:
    """The axis of time is one that the input and the output share."""
    few = trials.val.for_probing
    x = main_input(few.take(few.few()[0]))
    if x is None or x.dim() < 2 or all(norm.has_running_statistics for norm in trials.survey.norms):
        return
    output = _run(trials, trials.copy())
    if output is None:
        return
    first = int(few.can_regroup)  # Otherwise the time steps may be in front.
    axes = [
        (axis, other)
        for axis in range(first, x.dim())
        for other in range(first, output.dim())
        if _SHORTEST <= x.shape[axis] == output.shape[other] and (axis == other or x.dim() <= 3)
    ]
    if axes:
        with trials.checking("that no norm lets it see the future"):
            leaks = (_leak(trials, output, *pair) for pair in axes)
            trials.measured.future_leak = next(filter(None, leaks), None)


def _leak(trials: Trials, output: Tensor, axis: int, output_axis: int) -> FutureLeak | None:
    middle = output.shape[output_axis] // 2

    def halves(model: nn.Module, changing: slice) -> tuple[Tensor, ...]:
        changed = _run(trials, model, axis, changing)
        assert changed is not None
        return changed.tensor_split([middle], output_axis)

    past, future = output.tensor_split([middle], output_axis)
    leaked, _ = halves(trials.copy(), slice(middle, None))
    if are_close(past, leaked):
        return None
    held = _HeldNorms(trials)
    held.record()
    if not are_close(past, halves(held.replaying(), slice(middle, None))[0]) or not held.spreading:
        return None
    layers = list(held.spreading)
    # Without its norms, a model that treats each position alone does not look at the past either.
    if are_close(future, halves(held.replaying(), slice(middle))[1]):
        return None
    return FutureLeak(layers=layers, change=float((leaked - past).float().std() / past.float().std()))


def _run(trials: Trials, model: nn.Module, axis: int = 0, changing: slice = slice(0)) -> Tensor | None:
    """These time steps are replaced by those from the other end."""
    few = trials.val.for_probing
    batch = few.take(few.few()[0])
    x = main_input(batch)
    assert x is not None
    changed = x.clone()
    changed.movedim(axis, 0)[changing] = x.flip(axis).movedim(axis, 0)[changing]
    with private_randomness(device_of(model)):
        return main_tensor(
            trials.passes.forward(model, map_leaves(lambda t: changed if t is x else t, batch))
        )


class _HeldNorms:
    """Norms that pass no change from one value to another: an input that is as before gives what it gave."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._recorded: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}
        self._calls = Counter[str]()
        self.spreading: dict[str, None] = {}
        """Those whose first steps of output changed, although those of their input did not."""

    def record(self) -> None:
        _run(self._trials, self.replaying())

    def replaying(self) -> nn.Module:
        model = self._trials.copy()
        self._calls.clear()
        for norm in self._trials.survey.norms:
            if not norm.has_running_statistics:
                hook = partial(self._hold, norm.name)
                norm.within(model).module.register_forward_hook(hook, with_kwargs=True)
        return model

    def _hold(self, name: str, _module: nn.Module, args: Any, kwargs: Any, y: Any) -> Tensor | None:
        x, key = tensors_in((args, kwargs))[0], (name, self._calls[name])
        self._calls[name] += 1
        if not isinstance(y, Tensor) or x.shape != y.shape:
            return None
        if key not in self._recorded:
            self._recorded[key] = x.clone(), y.clone()
            return None
        x_before, y_before = self._recorded[key]
        if x.shape != x_before.shape:
            return None
        # Convolutions by FFT or Winograd spread their rounding over all positions.
        is_same = (x - x_before).abs() <= 1e-6 * x_before.abs().max()
        for axis in range(x.dim()):
            start = partial(torch.narrow, dim=axis, start=0, length=max(x.shape[axis] // 4, 1))
            if start(is_same).all() and not are_close(start(y_before), start(y)):
                self.spreading[name] = None
        return y_before.where(is_same, y)


PROBES = [try_changing_the_future]
