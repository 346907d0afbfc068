"""Says which of a model's batch norms are fused, and why the others are not."""

import collections
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from normlab_kernels.batch_norm import BatchNormBase
from normlab_kernels.fusion import calls, classes

_NAMES_SHOWN = 4


@dataclass(frozen=True)
class FusionReport:
    """Both by the layer's name in the model."""

    fused: dict[str, str]  # the pattern: "norm + ReLU" or "norm + add + ReLU"
    left: dict[str, str]  # the reason

    def __str__(self) -> str:
        lines = [f"Fused {len(self.fused)} of {len(self.fused) + len(self.left)} batch norms."]
        lines += lines_by_reason(self.fused)
        if self.left:
            lines += ["Not fused:", *lines_by_reason(self.left)]
        return "\n".join(lines)


def fusion_report(model: nn.Module) -> FusionReport:
    """What `convert(model, fuse=True)` has fused, and what it has left."""
    fused, left = {}, {}
    for name, layer in model.named_modules():
        if not isinstance(layer, _BatchNorm):
            continue
        path, _, attribute = name.rpartition(".")
        parent = model.get_submodule(path)
        if pattern := classes.fused_children(parent).get(attribute):
            fused[name] = pattern
        elif calls.is_fusible(layer):
            left[name] = (
                classes.why_not_rewritable(parent)
                or "its output is not seen to go to a ReLU and nowhere else"
            )
        elif isinstance(layer, BatchNormBase) and (layer.activation or layer.max_pool):
            left[name] = "it has a ReLU or a pool of its own"
        else:
            left[name] = f"{type(layer).__name__} does not run our forward pass"
    return FusionReport(fused, left)


def lines_by_reason(reasons: dict[str, str]) -> list[str]:
    """A line for each reason, with the first few of the layers that it holds for."""
    names = collections.defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name or "the model itself")
    return [f"  {reason}: {_shortened(each)}" for reason, each in names.items()]


def _shortened(names: list[str]) -> str:
    shown, hidden = ", ".join(names[:_NAMES_SHOWN]), len(names) - _NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
