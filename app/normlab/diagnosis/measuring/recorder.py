"""The history of each normalization layer through training."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from normlab.diagnosis.measuring.activations import ActivationProbe
from normlab.diagnosis.measuring.copies import light_copy, watching_inputs
from normlab.diagnosis.measuring.edits import use_batch_statistics
from normlab.diagnosis.measuring.moments import sample_moments
from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.rules.stability import Activations
from normlab.records import LayerStatistics
from normlab_kernels import BatchNorm1d, BatchNorm2d, L2Norm, NormalizeScale, OnlineBatchNorm
from normlab_kernels.functional import channel_moments

RECORDED_STEPS = 50
# A short run measures its activations less often, so that this stays a small part of its time.
STEPS_FOR_A_READING = 50
_GAPS = ("batch_mean_gap", "batch_variance_gap")
_INPUT_NORMS = ("input_norm_min", "input_norm_median", "input_norm_max")
_NOT_WATCHING = nullcontext()


class Recorder:
    """Records step 0, the last step and about 50 between. It keeps nothing from one of them to the next."""

    def __init__(self, norms: Sequence[Norm], total_steps: int, further_steps: Sequence[int] = ()) -> None:
        self._norms = norms
        self._further_steps = frozenset(further_steps)
        self._total_steps = total_steps
        self._observed: dict[str, Tensor] = {}

    def is_due(self, step: int) -> bool:
        """True for the steps, counted from 1, that end a fiftieth of the run, and for the further ones."""
        passed, passed_before = (s * RECORDED_STEPS // self._total_steps for s in (step, step - 1))
        return (passed > passed_before or step in self._further_steps) and bool(self._norms)

    def watching(self, step: int) -> AbstractContextManager[None]:
        """To put around a step's forward pass."""
        return watching_inputs(self._norms, self._observe) if self.is_due(step) else _NOT_WATCHING

    @torch.no_grad()
    def initial(self, model: nn.Module, inputs: Tensor) -> list[LayerStatistics]:
        """Step 0, for which a copy of the network takes the batch."""
        if self._norms and len(inputs):
            copied, own = light_copy(model), {norm.name: norm for norm in self._norms}
            norms = [norm.within(copied) for norm in self._norms]
            with watching_inputs(norms, lambda norm, x: self._observe(own[norm.name], x)):
                use_batch_statistics(
                    dict.fromkeys(norm.name for norm in norms if not norm.is_always_frozen), copied
                )
                copied(inputs)
        return self.snapshot()

    @torch.no_grad()
    def snapshot(self) -> list[LayerStatistics]:
        """Each layer as it is now, with what was seen of its input since the last snapshot."""
        return [
            LayerStatistics(layer=norm.name, type=norm.type, channels=norm.channels, series=self._row(norm))
            for norm in self._norms
        ]

    def _observe(self, norm: Norm, x: Tensor) -> None:
        if isinstance(norm.module, L2Norm | NormalizeScale):
            self._observed[norm.name] = _input_norms(norm.module, x)
        elif norm.has_running_statistics:
            self._observed[norm.name] = _gaps(norm, x)

    def _row(self, norm: Norm) -> dict[str, list[float]]:
        row = {name: each.tolist() for name, each in norm.per_channel_tensors().items()}
        names = _input_series(norm)
        observed = self._observed.pop(norm.name, None)
        values = [math.nan] * len(names) if observed is None else observed.tolist()
        return row | {name: [value] for name, value in zip(names, values, strict=True)}


class ActivationRecorder:
    """Measures the activations at some of the steps that a `Recorder` records."""

    def __init__(self, model: nn.Module, norms: Sequence[Norm], total_steps: int) -> None:
        self._probe = ActivationProbe(model, norms)
        readings = min(max(total_steps // STEPS_FOR_A_READING, 1), RECORDED_STEPS)
        records = {1, *(math.ceil(each * RECORDED_STEPS / readings) for each in range(1, readings + 1))}
        self._steps = {math.ceil(each * total_steps / RECORDED_STEPS) for each in records} if norms else set()

    def watching(self, step: int) -> AbstractContextManager[None]:
        """To put around a step's forward and backward pass."""
        return self._probing() if step in self._steps else _NOT_WATCHING

    def take(self) -> Activations:
        """Empty unless a step was measured since this was last called."""
        reading = self._probe.take()
        return reading.named(reading.values) if reading else {}

    @contextmanager
    def _probing(self) -> Iterator[None]:
        self._probe.start()
        try:
            yield
        finally:
            self._probe.stop()


def _input_series(norm: Norm) -> tuple[str, ...]:
    if isinstance(norm.module, L2Norm | NormalizeScale):
        return _INPUT_NORMS
    return _GAPS if norm.has_running_statistics else ()


def _gaps(norm: Norm, x: Tensor) -> Tensor:
    """How far the batch's statistics lie from the running ones. A single value has no variance."""
    mean, variance = _batch_moments(norm, x)
    running_mean, running_var = norm.statistics
    running_var = running_var + norm.eps
    mean_gap = (mean - running_mean).abs() / running_var.sqrt()
    variance_gap = (running_var / (variance + norm.eps)).log().abs()
    return torch.stack([mean_gap, variance_gap]).mean(1).float()


def _batch_moments(norm: Norm, x: Tensor) -> tuple[Tensor, Tensor]:
    """By our kernels only for our layers: another model would wait for them to compile."""
    if isinstance(norm.module, BatchNorm1d | BatchNorm2d | OnlineBatchNorm):
        count, mean, squares = channel_moments(x)
        return mean, squares / (count - 1)
    means, variances = sample_moments(x)
    values = x.numel() // x.shape[1]
    return means.mean(0), (means.var(0, correction=0) + variances.mean(0)) * values / (values - 1)


def _input_norms(module: L2Norm | NormalizeScale, x: Tensor) -> Tensor:
    p, whole_sample = getattr(module, "p", 2), getattr(module, "across_spatial", True)
    dimensions = tuple(range(1, x.dim())) if whole_sample else (1,)
    norms = torch.linalg.vector_norm(x.float() if p <= 2 else x.double(), p, dimensions)
    return torch.stack([norms.min(), norms.median(), norms.max()])
