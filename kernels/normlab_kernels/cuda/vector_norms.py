"""The Lp norms, as sequences of launches."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from normlab_kernels.backend import VectorNormOptions
from normlab_kernels.cuda.launch import Argument, Launcher
from normlab_kernels.cuda.passes import TOTALS, Passes
from normlab_kernels.cuda.tiling import Planner, Slices, Tiling
from normlab_kernels.geometry import Vectors


@dataclass(frozen=True)
class VectorNorms:
    launch: Launcher
    planner: Planner

    def vector_norm_forward(self, x: Tensor, weight: Tensor | None, options: VectorNormOptions) -> Tensor:
        passes = Passes(self.launch, self.planner, _along(Vectors.of(x, options.whole_sample)), x, weight)
        y = torch.empty_like(x)
        _run("vector_norm_forward", passes, passes.on_chip(tensors=1), x, weight, options, y)
        return y

    def vector_norm_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, options: VectorNormOptions
    ) -> tuple[Tensor, Tensor | None]:
        vectors = Vectors.of(x, options.whole_sample)
        passes = Passes(self.launch, self.planner, _along(vectors), x, grad, weight)
        dx = torch.empty_like(x)
        scales = [None if weight is None else passes.floats(passes.slices.number) for _ in range(2)]
        _run("vector_norm_backward", passes, passes.on_chip(tensors=2), x, weight, options, grad, dx, *scales)
        if weight is None:
            return dx, None

        across = Passes(self.launch, self.planner, Slices(1, *vectors), x, grad)
        splits = across.streamed.splits
        partials = across.floats(vectors.length, splits)
        across.run("vector_weight_gradient", across.streamed, x, grad, *scales, partials)
        return dx, partials.sum(1) if splits > 1 else partials.view(-1)


def _along(vectors: Vectors) -> Slices:
    """Each vector as a slice."""
    outer, length, inner = vectors
    return Slices(1, 1, outer, length) if inner == 1 else Slices(outer, length, inner, 1)


def _run(
    name: str,
    passes: Passes,
    on_chip: Tiling | None,
    x: Tensor,
    weight: Tensor | None,
    options: VectorNormOptions,
    *others: Argument,
) -> None:
    p, eps, _ = options
    norm = {2: "EuclideanNorm", math.inf: "MaximumNorm"}.get(p, "PowerNorm")
    floor = eps if math.isinf(p) else eps ** (1 / p)
    arguments = (x, weight, float(p), float(floor), *others)
    plan = on_chip or passes.streamed
    partials = passes.partials(TOTALS) if plan.splits > 1 else None
    if partials is not None:
        passes.run(name, plan, 0, None, partials, *arguments, norm=norm)
    passes.run(name, plan, plan.stashed, partials, None, *arguments, norm=norm)
