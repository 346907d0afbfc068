"""A loss that is no longer finite."""

from normlab.diagnosis import fixes
from normlab.diagnosis.channels import variance_collapse
from normlab.diagnosis.findings import Finding
from normlab.diagnosis.measurements import Divergence, Measurements
from normlab.spec import Spec


def diverged(spec: Spec, measured: Measurements) -> Finding | None:
    divergence = measured.divergence
    if divergence is None:
        return None
    learning_rate = spec.training.peak_lr
    if (collapse := variance_collapse(spec, measured)) is not None:
        advice, fix = "It follows from the collapsed variance: mend that first.", collapse.fix
    elif divergence.step == 1:
        advice = (
            "No weight had been updated yet, so look for huge values in the data or in the layers' settings."
        )
        fix = None
    else:
        advice = (
            "Most often the steps are too large: each overshoots further than the last, until the numbers "
            f"overflow. Lower the learning rate, which is {learning_rate:g}."
        )
        fix = fixes.lower_learning_rate(spec)
    return Finding(
        code="diverged",
        severity="error",
        layer=divergence.layer,
        message=(
            f"Training diverged: at step {divergence.step:,} the loss was no longer a finite number. "
            f"{_origin(divergence)} {advice}"
        ),
        evidence={"step": divergence.step, "lr": learning_rate},
        fix=fix,
    )


def _origin(divergence: Divergence) -> str:
    if divergence.layer is None:
        return "Every layer's output was still finite."
    if divergence.weights_finite:
        return f"The first to give NaN or infinity was layer {divergence.layer}."
    return f"The step before had left NaN or infinity in the weights of layer {divergence.layer}."
