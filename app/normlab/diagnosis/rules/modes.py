"""A gap between the modes that no other cause explains."""

from normlab.diagnosis.costs import NOTABLE, Cost, cost_of
from normlab.diagnosis.measurements import Measurements, ModeGap
from normlab.diagnosis.rules.remedies import STATISTICS, Advice, Cause, layers_named, listed, named

MODES = "eval mode against train mode"
"""The name of the check."""


def differs_in_eval(measured: Measurements) -> Cause | None:
    if (gap := measured.mode_gap) is None:
        return None
    cost, first = Cost(measured, "running", "switched"), gap.modules[0]
    others = f" The same holds for {layers_named(gap.modules[1:])}." if gap.modules[1:] else ""
    cure = cost_of(measured, "running", "refreshed" if gap.buffers else "kept_training")
    is_cured = cure is not None and cure.exceeds(NOTABLE)
    reason, advice = _reason(measured, gap, is_cured)
    which = "that module" if len(gap.modules) == 1 else "those modules"
    switched = f"with {which} and the norms" if "batch" in measured.scores else f"with just {which}"
    return Cause(
        "differs_in_eval",
        cost.severity,
        first,
        f"In eval mode {named(first)} ({gap.module_class}) behaves differently from training.{others} "
        f"{cost.sentence(f'{switched} in train mode', 'in eval mode')} {reason}",
        {"modules": len(gap.modules), **cost.evidence},
        [Advice(advice)],
        cure=cure.without if cure and is_cured else None,
    )


def _reason(measured: Measurements, gap: ModeGap, is_cured: bool) -> tuple[str, str]:
    if gap.buffers and is_cured:
        return (
            f"What it keeps for eval mode is stale ({listed(gap.buffers)}): once that has seen the training "
            f"data again, eval mode scores {measured.show('refreshed')}.",
            "After you average or copy weights, run some training batches in train mode, without steps.",
        )
    if gap.buffers:
        return (
            f"It updates {listed(gap.buffers)} while it trains, but fresh values do not close the gap.",
            "Check how it uses them when self.training is false.",
        )
    if gap.has_fast_path:
        return (
            "In eval mode without gradients PyTorch takes a fused path, which reads an additive attention "
            "bias as a mask and gives padded positions other values.",
            "Call torch.backends.mha.set_fastpath_enabled(False).",
        )
    if gap.is_random:
        return (
            "In training it draws random numbers, and what eval mode gives is not their average effect.",
            "If it drops values, divide the kept ones by the keep rate, or drop fewer.",
        )
    return "", "Check what it does when self.training is false."


def instance_norm_keeps_statistics(measured: Measurements) -> Cause | None:
    layers = [layer for layer in measured.layers if layer.is_instance_norm and not layer.frozen]
    beyond_fresh = cost_of(measured, "precise", "per_sample")
    if not (layers and beyond_fresh and beyond_fresh.exceeds(NOTABLE)):
        return None
    layer, cost = max(layers, key=lambda each: each.mean_spread), Cost(measured, "running", "per_sample")
    return Cause(
        "differs_in_eval",
        cost.severity if cost.exceeds(NOTABLE) else "info",
        layer.layer,
        f"Layer {layer.layer} is an instance norm with track_running_stats=True. Training normalizes each "
        "sample by its own statistics, whatever the batch size, but eval mode uses one average for all. "
        f"{cost.sentence('when each sample is normalized by itself')}",
        cost.evidence,
        [Advice(f"Build {layers_named(each.layer for each in layers)} with track_running_stats=False.")],
        cure="per_sample",
        echoes=STATISTICS,
    )


RULES = [differs_in_eval, instance_norm_keeps_statistics]
