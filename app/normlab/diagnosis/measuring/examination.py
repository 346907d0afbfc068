"""The examination of a trained model: it is scored as it is, and with each suspected fault undone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from normlab.diagnosis.measurements import Divergence, HalfPrecision, Measurements, Trial
from normlab.diagnosis.measuring import degeneracy, modes, precision, statistics
from normlab.diagnosis.measuring.copies import device_of, private_randomness
from normlab.diagnosis.measuring.edits import Edit, Statistics
from normlab.diagnosis.measuring.passes import Passes, Progress, silently
from normlab.diagnosis.measuring.splits import Forward, Regime, Split
from normlab.diagnosis.measuring.survey import survey
from normlab.diagnosis.measuring.trials import Trials

Probe = Callable[[Trials], None]


@dataclass(frozen=True)
class Examination:
    measurements: Measurements
    edits: dict[Trial, Edit] = field(default_factory=dict)
    """What each trial did to its copy of the model."""
    statistics: dict[Trial, Statistics] = field(default_factory=dict)
    """The `precise` and `adapted` ones, for the layers that learn any."""
    conversion: Edit | None = None
    """From float32 to the precision that the model will run in."""


@torch.no_grad()
def examine(
    model: nn.Module,
    forward: Forward,
    train: Split,
    val: Split,
    regime: Regime,
    known: Measurements,
    progress: Progress = silently,
    *,
    further_probes: Sequence[Probe] = (),
    deploy: HalfPrecision | None = None,
) -> Examination:
    """Adds to what is `known` of the model's training."""
    assert val.scorer is not None
    sizes = {"train_samples": len(train), "val_samples": len(val), "labels_per_sample": val.scorer.labels}
    measured = known.model_copy(update={"metric": val.scorer.metric, **sizes}, deep=True)
    if (broken := first_broken_weights(model)) is not None:
        measured.divergence = Divergence(layer=broken, weights_finite=False)
        return Examination(measured)
    passes = Passes(model, forward, survey(model, forward, val.for_probing), progress)
    trials = Trials(passes, train, val, regime, measured, deploy)
    # The precision comes last, since it is tried on the model with its other faults cured.
    probes = (*modes.PROBES, *statistics.PROBES, *degeneracy.PROBES, *further_probes, *precision.PROBES)
    with private_randomness(device_of(model)):
        for probe in probes:
            probe(trials)
    return Examination(measured, trials.edits, trials.statistics, trials.conversion)


def first_broken_weights(model: nn.Module) -> str | None:
    for key, parameter in model.named_parameters():
        values = torch.view_as_real(parameter) if parameter.is_complex() else parameter
        # `isfinite` would take as much memory again as the largest matrix.
        if values.numel() and not torch.stack(values.detach().aminmax()).isfinite().all():
            return key.rpartition(".")[0] or key
    return None
