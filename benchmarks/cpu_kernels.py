"""Forward plus backward on the CPU: our layers beside eager PyTorch, torch.compile and a plain copy.

    python -m benchmarks.cpu_kernels [--cases relu l2] [--shapes 8x32x14x14 256x1024] [--no-compile]

Prints Markdown. A ratio is the peer's time over ours, so above 1 is a win. The copy moves the fewest bytes
that the layer could, so its ratio says how near the limit of the memory we are.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

import normlab_kernels as ours
from benchmarks.timing import Step, interleaved_medians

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


CASES = {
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
    leaves, grad = [*inputs, *layer.parameters()], torch.randn_like(run(*inputs))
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


def samples(case: Case, shapes: list[Shape], dtype: torch.dtype) -> Iterator[tuple[str, list[Tensor]]]:
    for shape, channels_last in itertools.product(shapes, (False, True)):
        if len(shape) == 4 or not (channels_last or case.needs_images):
            layout = torch.channels_last if channels_last else torch.contiguous_format
            inputs = [torch.randn(shape).to(dtype, memory_format=layout) for _ in range(case.inputs)]
            label = f"{'×'.join(map(str, shape))} | {'channels-last' if channels_last else 'contiguous'}"
            yield label, [tensor.requires_grad_() for tensor in inputs]


def report(case: Case, shapes: list[Shape], dtype: torch.dtype, rounds: int, with_compile: bool) -> None:
    peers = [case.peer_name, *["torch.compile"] * (with_compile and case.peer_name == "eager"), "copy"]
    columns = ["Shape", "Layout", "Ours, µs", *peers, f"Activations saved: ours, {case.peer_name}"]
    print(f"\n### {case.title}\n\n| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    rows = []
    for label, inputs in samples(case, shapes, dtype):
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


def cells(ratios: list[float]) -> str:
    return " | ".join(f"{ratio:.2f}×" for ratio in ratios)


def parse_shape(text: str) -> Shape:
    return tuple(map(int, text.split("x")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=SHAPES)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-compile", action="store_true", help="torch.compile takes minutes and needs g++")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(
        f"torch {torch.__version__}, {options.dtype}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}, Numba's {ours.threading_layer()} layer"
    )
    for name in options.cases:
        report(
            CASES[name], options.shapes, getattr(torch, options.dtype), options.rounds, not options.no_compile
        )


if __name__ == "__main__":
    main()
