"""Every kernel in source/, and the instantiations that a plan can ask for."""

import functools
import itertools
from collections.abc import Iterator

import torch

from normlab_kernels.cuda.launch import Kernel
from normlab_kernels.cuda.tiling import PACK_BYTES

ELEMENTS = {torch.float32: "float", torch.bfloat16: "__nv_bfloat16", torch.float16: "__half"}
NORMS = ("EuclideanNorm", "PowerNorm", "MaximumNorm")

# Templates over the element type, the width of a pack and the layout.
TILED = {
    "normalize_on_chip": "batch_norm_forward.cu",
    "measure": "batch_norm_forward.cu",
    "normalize": "batch_norm_forward.cu",
    "normalize_with_running": "batch_norm_forward.cu",
    "backward_on_chip": "batch_norm_backward.cu",
    "sum_gradients": "batch_norm_backward.cu",
    "input_gradient": "batch_norm_backward.cu",
    "vector_weight_gradient": "vector_norm.cu",
    "row_norm_forward": "row_norm.cu",
    "row_norm_backward": "row_norm.cu",
    "row_parameter_gradients": "row_norm.cu",
}
# Those that have one layout, and whether it is the interleaved one.
ONLY_LAYOUT = {"row_norm_forward": False, "row_norm_backward": False, "row_parameter_gradients": True}
# The same, and over the norm.
NORMED = {"vector_norm_forward": "vector_norm.cu", "vector_norm_backward": "vector_norm.cu"}
PER_CHANNEL = {
    name: Kernel(file, name)
    for file, names in {
        "merge.cu": ("merge_moments", "merge_sums"),
        "channel_groups.cu": ("merge_group_moments", "merge_group_sums"),
        "online.cu": ("track_statistics", "control_gradients"),
        "ranks.cu": ("export_moments", "import_moments", "export_sums", "import_sums"),
    }.items()
    for name in names
}


@functools.cache
def instantiation(
    name: str, dtype: torch.dtype, width: int, interleaved: bool, norm: str | None = None
) -> Kernel:
    arguments = f"{ELEMENTS[dtype]}, {width}, {'interleaved' if interleaved else 'planar'}"
    if norm is None:
        return Kernel(TILED[name], f"{name}<{arguments}>")
    return Kernel(NORMED[name], f"{name}<{arguments}, {norm}>")


def all_kernels() -> Iterator[Kernel]:
    yield from PER_CHANNEL.values()
    templates = [*itertools.product(TILED, [None]), *itertools.product(NORMED, NORMS)]
    for (name, norm), dtype, interleaved in itertools.product(templates, ELEMENTS, (False, True)):
        if ONLY_LAYOUT.get(name, interleaved) == interleaved:
            for width in (PACK_BYTES // dtype.itemsize, 1):
                yield instantiation(name, dtype, width, interleaved, norm)
