"""What `normlab.diagnose` costs a healthy ResNet-50, in plain forward passes over the same samples."""

import time
from collections.abc import Iterator

import timm
import torch

import normlab

SAMPLES, BATCH_SIZE, SIZE = 128, 16, 224


@torch.no_grad()
def forward_passes() -> Iterator[str]:
    torch.manual_seed(0)
    model = timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True).eval()
    train, val = (torch.randn(SAMPLES, 3, SIZE, SIZE).split(BATCH_SIZE) for _ in range(2))
    normlab.recalibrate(model, train, progress=False)
    # Its own answers as labels make it healthy on any input.
    train, val = ([(x, model(x).argmax(1)) for x in split] for split in (train, val))

    started = time.perf_counter()
    for x, _ in val:
        model(x)
    plain, seen = time.perf_counter() - started, []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    started = time.perf_counter()
    report = normlab.diagnose(model, train, val, samples=SAMPLES, progress=False)
    ours = time.perf_counter() - started
    yield f"{report.health}: {sum(seen) / SAMPLES:.1f} passes by samples, and {ours / plain:.1f} by the clock"
