"""Hard inputs: odd sizes, every kind of strides, large means, tiny variances and outliers."""

import torch
from hypothesis import strategies as st

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

dtypes = st.sampled_from((torch.float32, *DTYPES))
channel_counts = st.sampled_from((3, 1, 2, 8, 15, 16, 17, 32, 40, 67))
image_sizes = st.sampled_from(((3, 5), (1, 1), (1, 2), (2, 2), (4, 4), (7, 7), (1, 17), (8, 8), (14, 14)))
spatial_sizes = st.one_of(image_sizes, st.just(()), st.sampled_from(((1,), (5,), (32,), (131,))))


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def every_other(x):
    return torch.stack([x, torch.full_like(x, torch.nan)], dim=-1)[..., 0]


def reversed_dimensions(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def misaligned(x):
    """Dense, but one element past an aligned address, and between NaNs."""
    memory = torch.full((x.numel() + 2,), torch.nan, dtype=x.dtype)
    return memory[1:-1].view(x.shape).copy_(x)


def misaligned_channels_last(x):
    return misaligned(x.movedim(1, -1)).movedim(-1, 1)


DENSE_LAYOUTS = (torch.Tensor.contiguous, channels_last)
layouts = st.sampled_from(
    (*DENSE_LAYOUTS, *DENSE_LAYOUTS, misaligned, misaligned_channels_last, every_other, reversed_dimensions)
)


def hard_values(draw, shape, dtype):
    mean, spread = draw(
        st.sampled_from(((0, 1), (3, 2), (1e4, 1), (-1e3, 1e-2), (0, 1e-4), (5, 0), (0, 1e3)))
    )
    x = mean + spread * torch.randn(shape, dtype=torch.float64)
    if draw(st.booleans()):
        position = draw(st.sampled_from((0, x.numel() - 1)) | st.integers(0, x.numel() - 1))
        x.view(-1)[position] = 6e4 if dtype == torch.float16 else 1e7
    return x.to(dtype)
