"""Roughly how long runs take on a CPU. The figures are those of one core of a recent server."""

from collections.abc import Sequence

from normlab.spec.experiment import RunPlan
from normlab.spec.stacking import stack_key

_MULTIPLY_ADDS_IN_A_SECOND = 17e9
_SECONDS_FOR_A_LAYER = 50e-6
# The diagnosis and the export, which a trial does without.
_SECONDS_TO_CONCLUDE = 1.0
# Of the layers' fixed cost, where several runs share it.
_SHARE_IN_A_STACK = 0.3


def core_seconds(runs: Sequence[RunPlan]) -> float:
    """With their trials, none of them pruned."""
    trials = {run.point: run.trials * _training_seconds(run) for run in runs}
    return sum(trials.values()) + sum(_training_seconds(run) + _SECONDS_TO_CONCLUDE for run in runs)


def _training_seconds(run: RunPlan) -> float:
    """The backward pass takes twice the arithmetic of the forward one."""
    arithmetic = 3 * run.network.multiply_adds * run.spec.training.batch_size / _MULTIPLY_ADDS_IN_A_SECOND
    layers = _SECONDS_FOR_A_LAYER * sum(1 for _ in run.network.walk())
    return run.total_steps * (arithmetic + layers * (_SHARE_IN_A_STACK if stack_key(run) else 1))
