"""The words for what only training shows."""

from collections.abc import Sequence

from normlab.diagnosis.findings import Code, Finding, Severity


def frozen_but_updating(layers: Sequence[str], step: int) -> Finding:
    message = (
        f"The parameters of {_name(layers)} are frozen, but the running statistics go on moving (step "
        f"{step:,}): requires_grad=False does not stop them. So the frozen part's output drifts. To keep it "
        "fixed, call .eval() on that part after each model.train(). If you mean it to adapt to the new "
        "data, all is well."
    )
    return _finding("frozen_but_updating", layers, step, message)


def updated_without_training(layers: Sequence[str], step: int) -> Finding:
    message = (
        f"Around step {step:,}, a forward pass that trained nothing ran in train mode, and moved the running "
        f"statistics of {_name(layers)}. If that is validation, its data leaks into the model, and its "
        "score is not that of eval mode. Call model.eval() before you validate or sample, and model.train() "
        "after."
    )
    return _finding("updated_without_training", layers, step, message)


def training_in_eval_mode(layers: Sequence[str], step: int) -> Finding:
    message = (
        f"At step {step:,} the optimizer is training the model while all of it is in eval mode, so the "
        "running statistics stand still and dropout is off. Call model.train() before training, and again "
        "after each validation."
    )
    return _finding("training_in_eval_mode", layers, step, message)


def updated_twice(layers: Sequence[str], step: int) -> Finding:
    message = (
        f"The backward pass runs {_name(layers)} again (step {step:,}), as activation checkpointing does, so "
        "each batch moves the running statistics twice. A momentum m then acts as 2m − m², and they are "
        "noisier than you set them to be. Keep these layers outside the checkpoints, or give them the "
        "momentum 1 − √(1 − m)."
    )
    return _finding("updated_twice", layers, step, message)


def statistics_not_finite(layers: Sequence[str], step: int) -> Finding:
    message = (
        f"At step {step:,}, the running statistics of {_name(layers)} became NaN or infinite, and they never "
        "recover. Train mode does not use them, so the loss may look well while eval mode is broken. The "
        "usual cause is one overflow in mixed precision, or one bad input. If the weights are still finite, "
        "normlab.recalibrate(model, train_loader) repairs it."
    )
    return _finding("statistics_not_finite", layers, step, message, "error")


def _name(layers: Sequence[str]) -> str:
    first, others = f"layer {layers[0]}" if layers[0] else "the model", len(layers) - 1
    return f"{first} and {others:,} more" if others else first


def _finding(
    code: Code, layers: Sequence[str], step: int, message: str, severity: Severity = "warning"
) -> Finding:
    evidence: dict[str, float] = {"step": step, "layers": len(layers)}
    layer = layers[0] if layers else None
    return Finding(code=code, severity=severity, layer=layer, message=message, evidence=evidence, fix=None)
