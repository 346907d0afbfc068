"""A training step of torchvision's ResNets on the CPU: converted beside unconverted, in the same layout.

    python -m benchmarks.resnet [--models resnet18 resnet50] [--batch 8] [--size 224] [--memory-only]

Prints Markdown. A step is the forward pass, the backward pass and SGD's update. A ratio is the unconverted
model's time over ours, so above 1 is a win. Activation memory is what PyTorch's allocator has handed out, and
not yet got back, between the start of the forward pass and its end. The peak adds the backward pass, and so
the parameters' gradients and the convolutions' workspaces.
"""

import argparse
import copy
import itertools

import torch
import torchvision
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.timing import Step, interleaved_medians
from normlab_kernels import convert

LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def contenders(name: str, layout: torch.memory_format) -> dict[str, nn.Module]:
    stock = torchvision.models.get_model(name).to(memory_format=layout)
    return {
        "stock": stock,
        "convert": convert(copy.deepcopy(stock)),
        "fuse": convert(copy.deepcopy(stock), fuse=True, verbose=False),
    }


def training_step(model: nn.Module, images: Tensor, labels: Tensor) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def megabytes(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[float, float]:
    """Held at the end of the forward pass, and at the peak of both passes."""
    model.zero_grad()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss = nn.functional.cross_entropy(model(images), labels)
        with record_function("backward pass"):
            loss.backward()
        model.zero_grad()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = list(itertools.accumulate(event.nbytes() for event in events))
    forward_end = [event.name() for event in events].index("backward pass")
    return held[forward_end] / 1e6, max(held) / 1e6


def row(name: str, layout: str, options: argparse.Namespace) -> list[str]:
    models = contenders(name, LAYOUTS[layout])
    images = torch.randn(options.batch, 3, options.size, options.size).to(memory_format=LAYOUTS[layout])
    labels = torch.randint(1000, (options.batch,))
    cells = [name, layout]
    if not options.memory_only:
        steps = {key: training_step(model, images, labels) for key, model in models.items()}
        seconds = interleaved_medians(steps, options.rounds, calls=1)
        cells.append(f"{seconds['stock'] * 1e3:.0f}")
        cells += [f"{seconds['stock'] / seconds[key]:.2f}×" for key in ("convert", "fuse")]
    stock, fused = (megabytes(models[key], images, labels) for key in ("stock", "fuse"))
    return cells + [f"{a:.0f} → {b:.0f} ({b / a - 1:+.0%})" for a, b in zip(stock, fused, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["resnet18", "resnet50"])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224, help="the height and width of an image")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory-only", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, "
        f"batches of {options.batch}×3×{options.size}×{options.size}\n"
    )
    times = [] if options.memory_only else ["Unconverted, ms", "`convert`", "`fuse=True`"]
    columns = ["Model", "Layout", *times, "Activations, MB: unconverted → fused", "Peak, MB"]
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    for name, layout in itertools.product(options.models, LAYOUTS):
        print(f"| {' | '.join(row(name, layout, options))} |", flush=True)


if __name__ == "__main__":
    main()
