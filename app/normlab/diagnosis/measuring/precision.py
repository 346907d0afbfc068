"""Scores a model in half precision and in float32, and finds the fewest layers that need float32."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from normlab.diagnosis import signals
from normlab.diagnosis.costs import NOTABLE, Cost
from normlab.diagnosis.measurements import HalfPrecision, Limit, Precision, Score, Trial
from normlab.diagnosis.measuring import casting
from normlab.diagnosis.measuring.casting import cast_floats, own_tensors
from normlab.diagnosis.measuring.copies import Arguments, copy_of, light_copy
from normlab.diagnosis.measuring.edits import Edit, in_turn
from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.measuring.passes import Passes
from normlab.diagnosis.measuring.ranges import Fault, Trace, first_fault, largest_tensor, trace
from normlab.diagnosis.measuring.splits import Forward, main_tensor, tensors_in
from normlab.diagnosis.measuring.trials import Trials
from normlab.diagnosis.rules.causes import best_cure

_NAMES: dict[torch.dtype, HalfPrecision] = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
# The relative errors at which a layer is blamed, in each round of the search.
_TOLERANCES = (0.1, 0.1, 0.03, 0.01)
_TRACED_SAMPLES, _HEADROOM_SAMPLES = 8, 64
_FLOAT16 = torch.finfo(torch.float16)


def try_precision(trials: Trials) -> None:
    own = _NAMES.get(casting.main_dtype(trials.passes.model))
    if trials.deploy:
        _compare(trials, trials.deploy, is_own=trials.deploy == own)
        trials.measured.checked.append(f"{trials.deploy} against float32")
    elif own:
        with trials.checking(f"{own} against float32"):  # There may be no room for the copy.
            _compare(trials, own, is_own=True)
    else:
        with trials.checking("the range of its values"):
            trials.measured.headroom = _headroom(trials)


def _compare(trials: Trials, name: HalfPrecision, *, is_own: bool) -> None:
    measured, model, forward = trials.measured, trials.passes.model, trials.passes.forward
    is_broken = any(map(signals.broken_channels, measured.layers))
    cure = best_cure(measured) or ("precise" if is_broken else None)
    wide = light_copy(model)
    casting.widen(wide)
    exact = replace(trials.passes, model=wide, forward=_In(torch.float32, forward))
    is_float32 = casting.main_dtype(model) == torch.float32
    if cure == "precise" and not is_float32:  # What was estimated in half precision may have overflowed.
        estimate = exact.estimate("Statistics in float32", trials.train)
        trials.edits["precise"] = trials.loading(estimate.pooled)
    if cure:
        trials.edits[cure](wide)

    own = {(n, key): t.dtype for n, each in model.named_modules() for key, t in own_tensors(each).items()}
    search = _Search(trials, exact, getattr(torch, name), own if is_own else {})
    if is_float32 and not trials.survey.batch_dependence:
        trials.record("float32", trials.rows[cure or "running"])
    else:
        trials.run("float32", "In float32", in_turn(), search.multiple_of, exact)
    not_finite = search.score("half")
    precision = Precision(dtype=name, is_own=is_own, after=cure, not_finite=not_finite)
    is_costly = not_finite > 0 or Cost(measured, "half", "float32").exceeds(NOTABLE)
    # An overflow that the model clamps, as T5 does, may cost nothing on these samples and much on others.
    if is_costly or (name == "float16" and search.overflows()):
        precision.limit = search.keep_layers()
        precision.kept = list(search.kept)
    measured.precision = precision
    if trials.deploy or search.kept:
        trials.conversion = search.edit


@dataclass
class _In:
    """Calls a model with its inputs in this type, and gives its outputs in float32."""

    dtype: torch.dtype
    forward: Forward
    is_finite: list[Tensor] = field(default_factory=list)
    """For each row of the outputs so far."""

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        # A user's `forward` may make inputs of its own, or call a method that no hook reaches.
        with model.register_forward_pre_hook(self._cast, with_kwargs=True, prepend=True):
            output = cast_floats(self.forward(model, cast_floats(batch, self.dtype)), torch.float32)
        if (main := main_tensor(output)) is not None and main.numel():
            # Minus infinity is a masked logit.
            rows = torch.atleast_1d(main).unsqueeze(-1).flatten(1)
            self.is_finite.append(rows.amax(1).isfinite().cpu())
        return output

    def _cast(self, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return cast_floats(args, self.dtype), cast_floats(kwargs, self.dtype)


@dataclass
class _Search:
    """Keeps in float32 the first layer whose values stray from float32's, and tries again."""

    trials: Trials
    exact: Passes
    dtype: torch.dtype
    own: dict[tuple[str, str], torch.dtype]
    kept: dict[str, bool] = field(default_factory=dict)
    _is_finite: Tensor | None = None

    @property
    def edit(self) -> Edit:
        return partial(casting.narrow, self.dtype, self.own, dict(self.kept))

    @property
    def multiple_of(self) -> int:
        return 2 if self.trials.survey.batch_dependence else 1

    def score(self, trial: Trial) -> float:
        """Gives the share of the outputs that are no longer finite."""
        forward = _In(self.dtype, self.trials.passes.forward)
        try:
            description = f"In {_NAMES[self.dtype]}"
            self.trials.run(
                trial, description, self.edit, self.multiple_of, replace(self.exact, forward=forward)
            )
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            self.trials.measured.scores[trial] = Score(value=math.nan)
            return 1
        self._is_finite = torch.cat(forward.is_finite or [torch.ones(1, dtype=torch.bool)])
        is_number = self.trials.rows["float32"].isfinite().all()
        return 1 - float(self._is_finite.float().mean()) if is_number else 0

    def overflows(self) -> bool:
        run = self._on_worst_samples("half")
        exact = trace(self.exact.model, partial(run, self.exact.forward))
        fault = self._first_fault(exact, run, _TOLERANCES[0])
        return fault is not None and fault.limit.kind != "rounding"

    def keep_layers(self) -> Limit | None:
        """Gives what went wrong first."""
        first, measured = None, self.trials.measured
        for tolerance in _TOLERANCES:
            run, before = self._on_worst_samples("mixed" if self.kept else "half"), dict(self.kept)
            exact = trace(self.exact.model, partial(run, self.exact.forward))
            while fault := self._first_fault(exact, run, tolerance):
                first = first or fault.limit
                if not self._keep_more(fault):
                    break
            if self.kept != before and not (
                self.score("mixed") or Cost(measured, "mixed", "float32").exceeds(NOTABLE)
            ):
                break
        return first

    def _keep_more(self, fault: Fault) -> bool:
        layer, last = fault.limit.layer, next(reversed(self.kept), None)
        if fault.limit.kind == "error" and last is not None and not self.kept[last] and fault.is_mismatch:
            self.kept[last] = True  # Its output met a narrow tensor in an operation that takes one type.
            return True
        parents = [layer.rsplit(".", depth)[0] for depth in range(1, layer.count(".") + 1)]
        feeding = [] if fault.previous is None else [fault.previous]
        nearest = [*feeding, layer] if fault.limit.kind == "stream" else [layer, *feeding]
        for name in (*nearest, *parents, ""):
            if not casting.is_within(name, self.kept):
                outside = {
                    key: each for key, each in self.kept.items() if not casting.is_within(key, {name: False})
                }
                self.kept = outside | {name: False}
                return True
        return False

    def _first_fault(
        self, exact: Trace, run: Callable[[Forward, nn.Module], Any], tolerance: float
    ) -> Fault | None:
        self.edit(model := light_copy(self.exact.model))
        narrow = trace(model, partial(run, _In(self.dtype, self.trials.passes.forward)))
        norms = {norm.name: norm for norm in self.trials.survey.norms}
        return first_fault(self.exact.model, norms, exact, narrow, self.dtype, tolerance)

    def _on_worst_samples(self, trial: Trial) -> Callable[[Forward, nn.Module], Any]:
        val, rows = self.trials.val, self.trials.rows
        harm = torch.zeros(len(val))
        if trial in rows and len(rows[trial]) == len(val):
            harm += (rows[trial].float() - rows["float32"].float()).nan_to_num(1e9, 1e9, 1e9).abs().sum(1)
        if self._is_finite is not None and len(self._is_finite) == len(val):
            harm[~self._is_finite] = math.inf
        if val.can_regroup:
            chosen = val.rows[
                harm.argsort(descending=True, stable=True)[: min(_TRACED_SAMPLES, len(val.parts[0]))]
            ]
        else:
            by_part = harm.split([len(part) for part in val.parts])
            chosen = val.parts[int(torch.stack([each.sum() for each in by_part]).argmax())]
        return lambda forward, model: forward(model, val.take(chosen))


def _headroom(trials: Trials) -> Limit | None:
    """The largest value that float16 would have to hold."""
    model, val = trials.copy(), trials.val
    rows = val.rows[: min(_HEADROOM_SAMPLES, len(val.parts[0]))] if val.can_regroup else val.parts[0]
    limits = [limit for name, module in model.named_modules() if (limit := largest_tensor(name, module))]

    def try_squares(norm: Norm, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Most hand-written norms square in float32, and only a trial tells which do not."""
        largest = float(tensors_in((args, kwargs))[0].abs().max())
        if math.sqrt(_FLOAT16.max) < largest < _FLOAT16.max:
            half = (
                copy_of(module)
                .half()
                .forward(*cast_floats(args, torch.half), **cast_floats(kwargs, torch.half))
            )
            exact = tensors_in(output)[0]
            if not (tensors_in(half)[0] - exact).abs().max() < _TOLERANCES[0] * exact.abs().max():
                limits.append(Limit(layer=norm.name, kind="squares", value=largest**2))

    for norm in (norm for norm in trials.survey.norms if norm.is_hand_written):
        norm.within(model).module.register_forward_hook(partial(try_squares, norm), with_kwargs=True)
    seen = trace(model, lambda model: trials.passes.forward(model, val.take(rows)))
    if seen.error:
        raise seen.error
    plain = (each for each in seen.values.values() if each.is_finite and not each.is_mask)
    limits += [Limit(layer=each.module, kind="output", value=each.largest) for each in plain]
    return max(
        (each for each in limits if math.isfinite(each.value)), key=lambda each: each.value, default=None
    )


PROBES = [try_precision]
