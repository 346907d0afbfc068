"""Layer norm and RMS norm, as sequences of launches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from normlab_kernels.backend import RowNormOptions
from normlab_kernels.cuda.launch import Launcher
from normlab_kernels.cuda.passes import Passes
from normlab_kernels.cuda.tiling import Planner, Slices


@dataclass(frozen=True)
class RowNorms:
    launch: Launcher
    planner: Planner

    def row_norm_forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        options: RowNormOptions,
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = x.numel() // options.length
        passes = Passes(
            self.launch, self.planner, Slices(1, 1, rows, options.length), x, residual, weight, bias
        )
        y, statistics, plan = torch.empty_like(x), passes.floats(3, rows), passes.unsplit(tensors=1)
        stream = None if residual is None else torch.empty_like(x)
        settings = (float(options.eps), int(options.centred), int(options.rounds_before_weight))
        inputs = (x, residual, weight, bias)
        passes.run("row_norm_forward", plan, plan.stashed, *inputs, *settings, y, stream, statistics)
        return y, x if stream is None else stream, statistics

    def row_norm_backward(
        self,
        grad: Tensor,
        stream_grad: Tensor | None,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        options: RowNormOptions,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        rows, length = x.numel() // options.length, options.length
        inputs = (grad, stream_grad, x, weight)
        passes = Passes(self.launch, self.planner, Slices(1, 1, rows, length), x, grad, stream_grad, weight)
        dx, plan = torch.empty_like(x), passes.unsplit(tensors=2)
        passes.run("row_norm_backward", plan, plan.stashed, *inputs, statistics, int(options.centred), dx)
        if weight is None and bias is None:
            return dx, None, None

        across = Passes(self.launch, self.planner, Slices(1, rows, length, 1), x, grad)
        partials = across.floats(2, length, across.streamed.splits)
        across.run("row_parameter_gradients", across.streamed, grad, x, statistics, partials)
        return (
            dx,
            None if weight is None else partials[0].sum(1).view_as(weight),
            None if bias is None else partials[1].sum(1).view_as(bias),
        )
