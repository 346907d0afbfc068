"""Batch norm across CPU ranks, forward plus backward: ours beside stock operators and an all-reduce.

    python -m benchmarks.ranks [--ranks 2] [--shapes 32x32x32x32]

Shapes are each rank's own. Prints Markdown; a ratio above 1 is a win.
"""

import argparse
import itertools
import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.cpu_kernels import Shape, parse_shape, training_step
from benchmarks.timing import interleaved_medians
from normlab_kernels import BatchNorm2d

SHAPES: list[Shape] = [(8, 32, 14, 14), (32, 32, 32, 32), (20, 64, 28, 28), (32, 64, 56, 56)]
_PER_CHANNEL = (0, 2, 3)


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return SumOverRanks.apply(grad)


class StockSharedBatchNorm(nn.BatchNorm2d):
    """The usual recipe, with one all-reduce each way: count, Σx and Σx² in one buffer."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def forward(self, x: Tensor) -> Tensor:
        count = x.new_full((self.num_features,), x.numel() / self.num_features)
        count, sums, squares = SumOverRanks.apply(
            torch.stack([count, x.sum(_PER_CHANNEL), x.square().sum(_PER_CHANNEL)])
        )
        mean = sums / count
        var = squares / count - mean.square()
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(var * count / (count - 1), self.momentum)
        scale = self.weight * (var + self.eps).rsqrt()
        return torch.addcmul((self.bias - mean * scale)[:, None, None], x, scale[:, None, None])


def run_rank(rank: int, options: argparse.Namespace, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(max(torch.get_num_threads() // options.ranks, 1))
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=options.ranks, rank=rank)
    torch.manual_seed(rank)
    lines = [
        f"{options.ranks} ranks over gloo, {torch.get_num_threads()} threads each\n",
        "| Shape on each rank | Layout | Ours, µs | Stock, µs | Ratio | Ours without ranks, µs |",
        "| --- " * 6 + "|",
    ]
    layouts = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
    for shape, layout in itertools.product(options.shapes, layouts):
        x = torch.randn(shape).contiguous(memory_format=layouts[layout]).requires_grad_()
        layers = {
            "ours": BatchNorm2d(shape[1], statistics_group_size=0),
            "stock": StockSharedBatchNorm(shape[1]),
            "local": BatchNorm2d(shape[1]),
        }
        torch.testing.assert_close(layers["ours"](x), layers["stock"](x), atol=1e-3, rtol=1e-3)
        steps = {name: training_step(layer, [x]) for name, layer in layers.items()}
        ours, stock, local = (
            1e6 * each for each in interleaved_medians(steps, options.rounds, calls=10).values()
        )
        size = "×".join(map(str, shape))
        lines.append(f"| {size} | {layout} | {ours:.0f} | {stock:.0f} | {stock / ours:.2f}× | {local:.0f} |")
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=SHAPES)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, folder), nprocs=options.ranks)


if __name__ == "__main__":
    main()
