"""What a back end computes, and what it may assume of its arguments.

The layers validate and canonicalize once, so every back end but the reference can rely on this:

- An **activation** has its logical shape (N, C, *spatial), holds at least one value, and is float32,
  bfloat16 or float16. It is dense, in one of the two layouts that `Geometry.of` tells apart. Its address
  is aligned to its element and no further. All activations of a call, results included, share one shape,
  dtype and layout: `torch.empty_like(x)` makes a result.
- A **vector** (weight, bias, running or control values, their gradients) is contiguous float32 with one
  value for each channel. An absent weight is 1 and an absent bias 0; their gradients are still returned.
- A **mask** is contiguous float32 (N, *spatial): 1 at real positions, and 0 at padding. Whatever an
  activation holds at padding counts for nothing, n counts only real values, and y and dx are 0 there.
- All tensors are on one device, and autograd is off. Nothing but `Running` and `Control` is written to,
  and nothing is read back to the host.

Notation: g is the gradient behind the activation, h = (x − mean)·r, and r = 1/√(variance + eps).
The ReLU passes NaN on. Its mask drops the gradient where the output is ≤ 0.
"""

from typing import NamedTuple, Protocol

from torch import Tensor


class Running(NamedTuple):
    """Running statistics, updated in place."""

    mean: Tensor
    var: Tensor
    batches: Tensor  # int64, no dimensions


class Control(NamedTuple):
    """The online layer's control process, updated in place by its backward pass."""

    scale: Tensor
    shift: Tensor


class BatchNormOptions(NamedTuple):
    eps: float
    momentum: float | None  # None is the cumulative average: 1 / (batches + 1)
    relu: bool
    batch_statistics: bool  # False normalizes with the running values, and updates nothing
    groups: int = 1  # ghost batches: G equal runs of consecutive samples; 1 without batch statistics
    correction: int = 0  # normalizes with M2 / (n − correction)
    running_correction: int = 1  # stores M2 / (n − running_correction)
    max_pool: bool = False  # set for the CPU back end alone: y and its gradient are pooled 2×2
    silu: bool = False  # in the ReLU's place, and never after a residual or before a pool
    # Group norm and instance norm: each sample is a group, in which this many neighbouring channels share
    # their statistics. They have no running values and no correction. 0 in batch norm.
    group_channels: int = 0


class OnlineOptions(NamedTuple):
    eps: float
    momentum: float
    relu: bool
    track_variance: bool


class VectorNormOptions(NamedTuple):
    p: float  # positive, or infinite
    eps: float  # may be 0
    whole_sample: bool  # a vector is a whole sample, rather than the channels at one position


class RowNormOptions(NamedTuple):
    length: int  # of a row, which is at least 2 values that are neighbours in memory
    eps: float
    centred: bool  # layer norm takes off the mean, and RMS norm does not
    rounds_before_weight: bool  # h is rounded to the dtype of x on its way to y, as in Llama


class Gradients(NamedTuple):
    x: Tensor
    residual: Tensor | None  # g itself, in a new tensor; only where the call was given `y`
    weight: Tensor  # Σgh
    bias: Tensor  # Σg


class Backend(Protocol):
    """A class instance or a module with these members."""

    @property
    def name(self) -> str:
        """What a run records: `reference`, `cpu` or `cuda`."""

    def batch_norm_forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running | None,
        options: BatchNormOptions,
        moments: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return y = relu(weight·h + bias + residual), and the statistics for the backward pass.

        The statistics are contiguous float32 (G, 3, C): the mean rounded to float32, r, and what the
        rounding took from the mean. Large means need that remainder: h = ((x − row 0) − row 2)·r.

        With batch statistics over n = N·S/G values: for n ≤ 1, r = 0. If any group has more, `batches`
        rises by one, and the running values move once towards the mean over those groups.
        A channel keeps both its values if either new one would not be finite in float32.

        `moments`, contiguous float64 (R, 3, C), holds `channel_moments` of R ranks, and then G = 1.
        Their merge, in order, replaces the moments of x, and n is their total count. A rank whose count
        is 0 has zeros for its moments.
        """

    def batch_norm_backward(
        self,
        grad: Tensor,
        x: Tensor,
        y: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        options: BatchNormOptions,
        sums: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Gradients:
        """dx = weight·r·(g − Σg/n − h·Σgh/(n − correction)) in each group; 0 for n ≤ 1.

        Where channels share statistics, the weight goes inside the sums, which cover them all.
        Without batch statistics, dx = weight·r·g. `y` is given only after a residual with a ReLU, and
        then decides the mask. After a ReLU alone, the mask is recomputed from x.

        `sums`, contiguous float64 (3, C), is the total of `gradient_sums` over ranks. It replaces n, Σg
        and Σgh, and the caller then ignores the returned weight and bias gradients.
        """

    def channel_moments(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Contiguous float64 (3, C): each channel's count, mean and M2 = Σ(x − mean)²."""

    def gradient_sums(
        self,
        grad: Tensor,
        x: Tensor,
        y: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        options: BatchNormOptions,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Contiguous float64 (3, C): each channel's count, Σg and Σgh. G = 1."""

    def online_forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        running: Running,
        options: OnlineOptions,
    ) -> tuple[Tensor, Tensor]:
        """One training step of the online layer (its eval mode is `batch_norm_forward`).

        Return y and contiguous float32 (N, 2, C): the mean and r that normalized each sample. With
        m = momentum, a = 1 − m and ⟨·⟩ the mean over a sample's positions, sample by sample:

            d = ⟨x⟩ − mean;  mean += m·d;  var = a·var + m·⟨(x − ⟨x⟩)²⟩ + a·m·d²   (or a·var, untracked)

        Both are rounded to float32 after every sample, so that where batches are cut changes nothing.
        If either is not finite, the channel keeps both, and normalizes that sample with them.
        `batches` rises by one.
        """

    def online_backward(
        self,
        grad: Tensor,
        x: Tensor,
        y: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        statistics: Tensor,
        control: Control | None,
        options: OnlineOptions,
    ) -> Gradients:
        """Without control, dx = weight·r·g. With it, sample by sample:

            q = weight·g − m·scale·h;  dx = q·r − m·shift;  scale += ⟨q·h⟩;  shift += ⟨dx⟩

        Each is rounded to float32 after every sample, and keeps its value if the new one is not finite.
        `y` is as in `batch_norm_backward`.
        """

    def vector_norm_forward(self, x: Tensor, weight: Tensor | None, options: VectorNormOptions) -> Tensor:
        """y = weight·u, with u = x/norm over each vector of `Vectors.of(x, options.whole_sample)`.

        norm = (Σ|x|ᵖ + eps)^(1/p), or max|x| + eps for p = ∞. No finite x may overflow or underflow it.
        An all-zero vector gives 0. `weight` is contiguous float32 (length,), in the order of memory.
        """

    def vector_norm_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, options: VectorNormOptions
    ) -> tuple[Tensor, Tensor | None]:
        """Return dx and, if there is a weight, its gradient Σ grad·u as float32 (length,).

        With q = weight·grad: dx = (q − sign(x)·|u|^(p−1)·Σqu)/norm. The second term is 0 where x = 0; for
        p = ∞ it is sign(x)·Σqu at the first largest |x|, and 0 elsewhere. An all-zero vector gets dx = 0.
        The norm is recomputed in the pass that sums q·x, so the forward pass saves nothing.
        """

    def row_norm_forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        options: RowNormOptions,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return y = weight·h + bias, the stream that h normalizes, and the statistics.

        Here an activation has any shape, and its memory is rows, one after another. The stream is
        x + residual, rounded to their dtype, or else x itself. `weight` and `bias` are contiguous float32 of
        any shape, with a value for each column. The statistics are contiguous float32 (3, rows), with
        h = ((x − row 0) − row 2)·row 1. Unless `centred`, the mean counts as 0.
        """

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
        """Return dx, and the gradient of each parameter that is given. `x` is the stream.

        With q = weight·grad and ⟨·⟩ the mean over a row: dx = r·(q − ⟨q⟩ − h·⟨qh⟩) + stream_grad. Unless
        `centred`, ⟨q⟩ is left out.
        """
