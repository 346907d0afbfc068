"""Tries each norm on its real input, to see how many values it covers and whether its eps outweighs them."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from normlab.diagnosis.measurements import NormReach
from normlab.diagnosis.measuring.copies import copy_of
from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.measuring.splits import map_leaves, tensors_in
from normlab.diagnosis.measuring.trials import Trials

# An input of this size outweighs any eps.
_LARGE = 1e4


def try_each_norm(trials: Trials) -> None:
    norms = [norm for norm in trials.survey.norms if not norm.can_keep_statistics]
    if not norms:
        return
    model, few, found = trials.copy("precise"), trials.val.for_probing, dict[str, NormReach]()

    def observe(norm: Norm, _module: nn.Module, args: Any, kwargs: Any) -> None:
        if norm.name not in found and tensors_in((args, kwargs))[0].numel():
            found[norm.name] = _reach(norm, args, kwargs)

    with trials.checking("that each norm has enough to normalize"):
        for norm in norms:
            norm.within(model).module.register_forward_pre_hook(partial(observe, norm), with_kwargs=True)
        trials.passes.forward(model, few.take(few.few()[0]))
    trials.measured.norms = list(found.values())


def _reach(norm: Norm, args: Any, kwargs: Any) -> NormReach:
    module, given = copy_of(norm.module).float(), tensors_in((args, kwargs))[0]
    x = given.float()

    def output(x: Tensor) -> Tensor:
        def replaced(leaf: Any) -> Any:
            is_float = isinstance(leaf, Tensor) and leaf.is_floating_point()
            return x.clone() if leaf is given else leaf.float() if is_float else leaf

        positional, named = map_leaves(replaced, (args, kwargs))
        return tensors_in(module.forward(*positional, **named))[0]

    # One NaN spreads to all the values that share its statistics.
    marked = x.nan_to_num(0, 0, 0)
    marked[(0,) * x.dim()] = math.nan
    at_zero, scale = output(torch.zeros_like(x)), max(_LARGE / (float(x.abs().max()) or 1), 1)
    real, ideal = (float((output(each) - at_zero).square().mean()) for each in (x, x * scale))
    return NormReach(
        layer=norm.name,
        type=norm.type,
        values=int(output(marked).isnan().sum()) if at_zero.isfinite().all() else 0,
        # A norm's output has a mean square of variance ÷ (variance + eps), times that of its weight.
        eps_ratio=max(ideal / real - 1, 0) if real > 0 and math.isfinite(ideal) else 0,
    )


PROBES = [try_each_norm]
