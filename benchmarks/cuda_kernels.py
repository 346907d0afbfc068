"""Forward plus backward on a GPU: our layers beside eager PyTorch, torch.compile and a plain copy.

python -m benchmarks.cuda_kernels
python -m benchmarks.cuda_kernels --rehearse    # the same steps on tiny CPU tensors; its times mean nothing
"""

import argparse
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import normlab_kernels

ROUNDS = 7
CALLS_IN_A_ROUND = 20
# Each call gets the next of several inputs, so that L2 has long forgotten one when it comes round again.
L2_MULTIPLE = 4

Step = Callable[[], object]


class StockBatchNorm(nn.BatchNorm2d):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = super().forward(x)
        return (y if residual is None else y.add_(residual)).relu_()


class StockL2Norm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x.flatten(1)).view_as(x)


class StockNormalizeScale(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels, 1, 1), math.sqrt(channels)))

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x) * self.weight.to(x.dtype)


class Added(nn.Module):
    """The norm of x + residual."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        if isinstance(self.norm, normlab_kernels.RMSNorm):
            return self.norm.add_and_norm(x, residual)[0]
        y: Tensor = self.norm(x + residual)
        return y


class Layer(NamedTuple):
    name: str
    ours: Callable[[int], nn.Module]
    stock: Callable[[int], nn.Module]
    inputs: int = 1
    same_function: bool = True
    dimension: int = 1  # whose size the constructors take


BATCH_NORM = Layer(
    "norm + ReLU", functools.partial(normlab_kernels.BatchNorm2d, activation="relu"), StockBatchNorm
)
RESIDUAL = BATCH_NORM._replace(name="norm + add + ReLU", inputs=2)
# PyTorch has no online layer, so the peer is the batch norm that it would replace.
ONLINE = Layer(
    "online + ReLU",
    functools.partial(normlab_kernels.OnlineBatchNorm, activation="relu"),
    StockBatchNorm,
    same_function=False,
)
L2_NORM = Layer("L2 norm", lambda _: normlab_kernels.L2Norm(), lambda _: StockL2Norm())
NORMALIZE_SCALE = Layer("normalize and scale", normlab_kernels.NormalizeScale, StockNormalizeScale)
LAYER_NORM = Layer("layer norm", normlab_kernels.LayerNorm, nn.LayerNorm, dimension=-1)
RMS_NORM = Layer("RMS norm", normlab_kernels.RMSNorm, nn.RMSNorm, dimension=-1)
ADD_RMS_NORM = Layer(
    "add + RMS norm",
    lambda width: Added(normlab_kernels.RMSNorm(width)),
    lambda width: Added(nn.RMSNorm(width)),
    inputs=2,
    dimension=-1,
)
GROUP_NORM = Layer(
    "group norm + SiLU",
    lambda channels: normlab_kernels.GroupNorm(math.gcd(channels, 32), channels, activation="silu"),
    lambda channels: nn.Sequential(nn.GroupNorm(math.gcd(channels, 32), channels), nn.SiLU()),
)
INSTANCE_NORM = Layer(
    "instance norm",
    functools.partial(normlab_kernels.InstanceNorm2d, affine=True),
    functools.partial(nn.InstanceNorm2d, affine=True),
)


class Case(NamedTuple):
    layer: Layer
    shape: tuple[int, int, int, int]
    channels_last: bool = False
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        layout = "NHWC" if self.channels_last else "NCHW"
        shape = "×".join(map(str, self.shape))
        return f"{self.layer.name}, {shape} {layout} {str(self.dtype).removeprefix('torch.')}"


# The most telling first, in case time runs out.
CASES = [
    Case(BATCH_NORM, (256, 64, 56, 56)),
    Case(BATCH_NORM, (256, 64, 56, 56), channels_last=True),
    Case(ADD_RMS_NORM, (1, 8, 2048, 4096)),
    Case(RMS_NORM, (8, 2048, 32, 128)),
    Case(LAYER_NORM, (1, 32, 1024, 768)),
    Case(GROUP_NORM, (16, 320, 64, 64), channels_last=True),
    Case(INSTANCE_NORM, (16, 64, 256, 256)),
    Case(L2_NORM, (16384, 4096, 1, 1)),
    Case(NORMALIZE_SCALE, (64, 512, 38, 38)),
    Case(RESIDUAL, (128, 1024, 14, 14)),
    Case(BATCH_NORM, (256, 64, 56, 56), channels_last=True, dtype=torch.bfloat16),
    Case(BATCH_NORM, (8, 32, 14, 14), channels_last=True),
    Case(L2_NORM, (32, 64, 112, 112)),
    Case(NORMALIZE_SCALE, (64, 512, 38, 38), channels_last=True),
    Case(ONLINE, (64, 64, 112, 112), channels_last=True),
    Case(BATCH_NORM, (128, 3, 224, 224)),
    Case(BATCH_NORM, (256, 2048, 7, 7)),
]


def measure(case: Case, device: torch.device, compiler: str) -> dict[str, float]:
    """Median seconds for a call of each contender, over rounds in which they take turns."""
    ours, stock = (
        build(case.shape[case.layer.dimension]).to(device) for build in (case.layer.ours, case.layer.stock)
    )
    inputs = list(_inputs(case, device))
    if case.layer.same_function:
        _check_agreement(ours, stock, inputs[0][:-1])
    torch.compiler.reset()
    rotation, copy = itertools.cycle(inputs), torch.empty_like(inputs[0][0])
    steps: dict[str, Step] = {
        "ours": _training_step(ours, rotation),
        "eager": _training_step(stock, rotation),
        "compiled": _training_step(torch.compile(stock, backend=compiler, dynamic=False), rotation),
        "copy": lambda: copy.copy_(next(rotation)[-1]),
    }
    # The first round compiles and warms up.
    rounds = [{name: _seconds(step, device) for name, step in steps.items()} for _ in range(1 + ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in steps}


def report(
    cases: list[Case], device: torch.device, compiler: str = "inductor", seconds: float = math.inf
) -> None:
    deadline, untimed = time.monotonic() + seconds, 0
    print("| Forward and backward | Ours, µs | Eager ÷ ours | Compiled ÷ ours | Passes at a copy's speed |")
    print("| --- | --- | --- | --- | --- |")
    for case in cases:
        if time.monotonic() > deadline:
            print(f"| {case} | out of time | | | |")
            untimed += 1
            continue
        times = measure(case, device, compiler)
        ours = times["ours"]
        ratios = (
            f"{times['eager'] / ours:.2f} | {times['compiled'] / ours:.2f} | {2 * ours / times['copy']:.1f}"
        )
        print(f"| {case} | {ours * 1e6:.0f} | {ratios} |", flush=True)
    if untimed:
        raise SystemExit(f"There was no time for {untimed} of the {len(cases)} cases.")


def tiny(case: Case) -> Case:
    samples, channels, height, width = (min(extent, 4) for extent in case.shape)
    return case._replace(shape=(samples, channels, height, width))


def _inputs(case: Case, device: torch.device) -> Iterator[list[Tensor]]:
    """Sets of the layer's inputs, each followed by a gradient."""
    cache = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0
    layout = torch.channels_last if case.channels_last else torch.contiguous_format

    def activation() -> Tensor:
        return torch.randn(case.shape, dtype=case.dtype, device=device).contiguous(memory_format=layout)

    for _ in range(2 + L2_MULTIPLE * cache // (math.prod(case.shape) * case.dtype.itemsize)):
        yield [*(activation().requires_grad_() for _ in range(case.layer.inputs)), activation()]


@torch.no_grad()
def _check_agreement(ours: nn.Module, stock: nn.Module, inputs: list[Tensor]) -> None:
    actual, expected = ours(*inputs), stock(*inputs)
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    if not error < max(1e-4, 2 * torch.finfo(actual.dtype).eps):
        raise RuntimeError(f"{ours} differs from PyTorch's by {error:.2g}, so there is no point in timing it")


def _training_step(layer: Callable[..., Tensor], rotation: Iterator[list[Tensor]]) -> Step:
    assert isinstance(layer, nn.Module)
    parameters = list(layer.parameters())

    def step() -> object:
        *inputs, grad = next(rotation)
        return torch.autograd.grad(layer(*inputs), [*inputs, *parameters], grad)

    return step


def _seconds(step: Step, device: torch.device) -> float:
    """For one call, on the GPU's clock. Where Python cannot keep the GPU busy, its time counts too."""
    event = torch.cuda.Event if device.type == "cuda" else _HostEvent
    start, end = event(enable_timing=True), event(enable_timing=True)
    start.record()
    for _ in range(CALLS_IN_A_ROUND):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / CALLS_IN_A_ROUND


class _HostEvent:
    """As much of a CUDA event as a rehearsal needs."""

    def __init__(self, enable_timing: bool) -> None:
        self.milliseconds = math.nan

    def record(self) -> None:
        self.milliseconds = 1000 * time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostEvent") -> float:
        return end.milliseconds - self.milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true", help="run on tiny CPU tensors")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long")
    arguments = parser.parse_args()
    if arguments.rehearse:
        print("A rehearsal on the CPU: these times mean nothing.\n")
        report([tiny(case) for case in CASES], torch.device("cpu"), "aot_eager", arguments.seconds)
    elif torch.cuda.is_available():
        torch.backends.cudnn.benchmark = True
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
        report(CASES, torch.device("cuda"), seconds=arguments.seconds)
    else:
        parser.error("torch sees no CUDA device; --rehearse runs without one")


if __name__ == "__main__":
    main()
