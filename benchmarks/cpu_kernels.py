"""Forward plus backward on the CPU: our layers beside eager PyTorch, torch.compile and a plain copy.

    python -m benchmarks.cpu_kernels [--cases rms relu] [--layouts contiguous] [--no-compile]

Prints Markdown. A ratio is the peer's time over ours, so above 1 is a win. The copy moves the fewest bytes
that the layer could, so its ratio says how near the limit of the memory we are. The last table has a row for
each case.

torch.compile takes several seconds over each shape and layout. To stay under three minutes, give one case,
and for those with 15 rows one layout.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

import normlab_kernels as ours
from benchmarks.timing import Step, interleaved_medians
from normlab_workers.runtime.memory import keep_freed_pages

Shape = tuple[int, ...]

SHAPES: list[Shape] = [
    (8, 32, 14, 14),
    (32, 256, 7, 7),
    (64, 16, 32, 32),
    (32, 128, 14, 14),
    (128, 32, 28, 28),
    (32, 64, 56, 56),
    (128, 256),
    (256, 1024),
    (4096, 512),
]
# From a small transformer's to a large one's. The narrow rows are attention's heads, as in QK norm.
ROW_SHAPES: list[Shape] = [
    (12, 64, 128),
    (8, 256, 384),
    (8, 1024, 768),
    (2, 1024, 4096),
    (8, 256, 8, 32),
    (4, 1024, 16, 128),
]
# A small ResNet's, and a diffusion model's.
GROUP_SHAPES: list[Shape] = [(32, 32, 16, 16), (32, 256, 7, 7), (4, 320, 32, 32), (2, 128, 128, 128)]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


class Stock(nn.Module):
    """PyTorch's batch norm, followed as users write it."""

    def __init__(self, shape: Shape, relu: bool = False, max_pool: bool = False) -> None:
        super().__init__()
        self.norm = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(shape[1])
        self.relu, self.max_pool = relu, max_pool

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y: Tensor = self.norm(x) if residual is None else self.norm(x) + residual
        y = y.relu() if self.relu else y
        return functional.max_pool2d(y, 2) if self.max_pool else y


class StockL2Norm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # Flattening would charge a channels-last input for a copy.
        return functional.normalize(x, dim=tuple(range(1, x.dim())))  # type: ignore[arg-type]


class StockNormalizeScale(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape[1], *[1] * (len(shape) - 2)))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * functional.normalize(x, dim=1)


class Added(nn.Module):
    """The norm of x + residual, and that sum, which goes on to the next block."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.norm, ours.LayerNorm | ours.RMSNorm):
            return self.norm.add_and_norm(x, residual)
        stream = x + residual
        return self.norm(stream), stream


def batch_norm(shape: Shape, relu: bool = False, max_pool: bool = False) -> nn.Module:
    layer = ours.BatchNorm2d if len(shape) == 4 else ours.BatchNorm1d
    return layer(shape[1], activation="relu" if relu else None, max_pool=max_pool)


class Case(NamedTuple):
    title: str
    layer: Callable[[Shape], nn.Module]
    peer: Callable[[Shape], nn.Module]
    peer_name: str = "eager"
    inputs: int = 1
    passes: float = 5  # the fewest reads and writes of an activation
    needs_images: bool = False
    shapes: list[Shape] = SHAPES


def row_case(title: str, name: str, adds: bool = False) -> Case:
    def make(library: object, shape: Shape) -> nn.Module:
        norm: nn.Module = getattr(library, name)(shape[-1], eps=1e-5)
        return Added(norm) if adds else norm

    inputs, passes = (2, 8) if adds else (1, 5)
    return Case(
        title, partial(make, ours), partial(make, nn), inputs=inputs, passes=passes, shapes=ROW_SHAPES
    )


CASES = {
    "rms": row_case("RMS norm", "RMSNorm"),
    "add-rms": row_case("Add + RMS norm", "RMSNorm", adds=True),
    "layer": row_case("Layer norm", "LayerNorm"),
    "add-layer": row_case("Add + layer norm", "LayerNorm", adds=True),
    "group": Case(
        "Group norm",
        lambda shape: ours.GroupNorm(shape[1] // 8, shape[1]),
        lambda shape: nn.GroupNorm(shape[1] // 8, shape[1]),
        shapes=GROUP_SHAPES,
    ),
    "group-silu": Case(
        "Group norm + SiLU",
        lambda shape: ours.GroupNorm(shape[1] // 8, shape[1], activation="silu"),
        lambda shape: nn.Sequential(nn.GroupNorm(shape[1] // 8, shape[1]), nn.SiLU()),
        shapes=GROUP_SHAPES,
    ),
    "instance": Case(
        "Instance norm",
        lambda shape: ours.InstanceNorm2d(shape[1], affine=True),
        lambda shape: nn.InstanceNorm2d(shape[1], affine=True),
        shapes=GROUP_SHAPES,
    ),
    "norm": Case("Batch norm", batch_norm, Stock),
    "relu": Case(
        "Batch norm + ReLU", lambda shape: batch_norm(shape, True), lambda shape: Stock(shape, True)
    ),
    "residual": Case(
        "Batch norm + residual + ReLU",
        lambda shape: batch_norm(shape, True),
        lambda shape: Stock(shape, True),
        inputs=2,
        passes=8,
    ),
    "pool": Case(
        "Batch norm + ReLU + max pool",
        lambda shape: batch_norm(shape, True, True),
        lambda shape: Stock(shape, True, True),
        passes=3.5,
        needs_images=True,
    ),
    "online": Case(
        "OnlineBatchNorm", lambda shape: ours.OnlineBatchNorm(shape[1]), batch_norm, "our batch norm"
    ),
    "l2": Case("L2Norm", lambda _: ours.L2Norm(), lambda _: StockL2Norm()),
    "scale": Case("NormalizeScale, p = 2", lambda shape: ours.NormalizeScale(shape[1]), StockNormalizeScale),
}


def training_step(layer: nn.Module, inputs: list[Tensor], compiled: bool = False) -> Step:
    run = torch.compile(layer, dynamic=False) if compiled else layer
    leaves, outputs = [*inputs, *layer.parameters()], run(*inputs)
    grad = [torch.randn_like(each) for each in (outputs if isinstance(outputs, tuple) else [outputs])]
    return lambda: torch.autograd.grad(run(*inputs), leaves, grad)


def copy_step(x: Tensor, passes: float) -> Step:
    source = torch.ones(int(x.numel() * passes / 2), dtype=x.dtype)
    destination = torch.empty_like(source)
    return lambda: destination.copy_(source)


def activations_saved(layer: nn.Module, inputs: list[Tensor]) -> float:
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with saved_tensors_hooks(note, lambda tensor: tensor):
        layer(*inputs)
    return sum(sizes.values()) / inputs[0].nbytes


def samples(case: Case, options: argparse.Namespace) -> Iterator[tuple[str, list[Tensor]]]:
    for shape, layout in itertools.product(options.shapes or case.shapes, options.layouts):
        is_image = len(shape) == 4 and case.shapes is not ROW_SHAPES
        if is_image or (layout == "contiguous" and not case.needs_images):
            dtype = getattr(torch, options.dtype)
            inputs = [torch.randn(shape).to(dtype, memory_format=LAYOUTS[layout]) for _ in range(case.inputs)]
            yield f"{'×'.join(map(str, shape))} | {layout}", [tensor.requires_grad_() for tensor in inputs]


def report(case: Case, options: argparse.Namespace) -> str:
    """Print the case's table, and return its row of the summary."""
    with_compile, rounds = not options.no_compile, options.rounds
    peers = [case.peer_name, *["torch.compile"] * (with_compile and case.peer_name == "eager"), "copy"]
    columns = ["Shape", "Layout", "Ours, µs", *peers, f"Activations saved: ours, {case.peer_name}"]
    print(f"\n### {case.title}\n\n| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    rows = []
    for label, inputs in samples(case, options):
        shape = tuple(inputs[0].shape)
        layer, peer = case.layer(shape), case.peer(shape)
        steps = {"ours": training_step(layer, inputs), case.peer_name: training_step(peer, inputs)}
        if "torch.compile" in peers:
            torch.compiler.reset()  # past its limit of recompilations, it would quietly run eagerly
            steps["torch.compile"] = training_step(case.peer(shape), inputs, compiled=True)
        seconds = interleaved_medians({**steps, "copy": copy_step(inputs[0], case.passes)}, rounds)
        rows.append([seconds[name] / seconds["ours"] for name in peers])
        saved = f"{activations_saved(layer, inputs):.2f}, {activations_saved(peer, inputs):.2f}"
        print(f"| {label} | {seconds['ours'] * 1e6:.0f} | {cells(rows[-1])} | {saved} |", flush=True)
    for name, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", min)) if rows else ():
        print(f"| **{name}** | | | {cells([summary(ratios) for ratios in zip(*rows, strict=True)])} | |")
    spreads = {
        name: f"{statistics.geometric_mean(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        for name, ratios in zip(peers, zip(*rows, strict=True), strict=False)
    }
    summary = [spreads.get(name, "") for name in ("eager", "torch.compile", "copy")]
    return f"| {case.title} | {' | '.join(summary)} |"


def cells(ratios: list[float]) -> str:
    return " | ".join(f"{ratio:.2f}×" for ratio in ratios)


def parse_shape(text: str) -> Shape:
    return tuple(map(int, text.split("x")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--shapes", nargs="+", type=parse_shape, help="in place of each case's own")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-compile", action="store_true", help="torch.compile takes minutes and needs g++")
    parser.add_argument(
        "--keep-pages", action="store_true", help="a malloc that keeps them, as a worker's does"
    )
    options = parser.parse_args()
    if options.keep_pages:
        keep_freed_pages()
    torch.manual_seed(0)
    print(
        f"torch {torch.__version__}, {options.dtype}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}, Numba's {ours.threading_layer()} layer"
    )
    summary = [report(CASES[name], options) for name in options.cases]
    print("\n### Geometric means, with the worst and the best\n")
    print("| Layer | Eager | `torch.compile` | Copy |", "| --- | --- | --- | --- |", *summary, sep="\n")


if __name__ == "__main__":
    main()
