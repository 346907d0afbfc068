"""The estimate of a run's memory, beside the peak that its processes really reach on the CPU.

    python -m benchmarks.memory [CASE ...]

The peak is of what the worker's guard counts, sampled every 10 ms. No case takes more than 3 GB.
"""

import argparse
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from normlab.text import show_bytes
from normlab_workers.supervisor.memory import private_memory
from tests.support.live import FINISHED, LiveService
from tests.support.models import upload
from tests.support.waiting import eventually

WIDE = {"preset": {"type": "mlp", "hidden_channels": [5000, 5000]}}
PADDED = {
    "layers": [
        {"type": "conv", "channels": 32, "padding": 60},
        "norm",
        "relu",
        "max_pool",
        "global_avg_pool",
        "linear",
    ]
}
CASES = {
    "small": {"network": {"preset": "convnet"}},
    "two-ranks": {"network": {"preset": "convnet"}, "resources": {"ranks": 2, "threads": 1}},
    "weights": {"network": WIDE, "training": {"optimizer": "adamw"}},
    "activations": {"network": PADDED, "training": {"batch_size": 96}},
    "activations-batch-2": {"network": PADDED, "training": {"batch_size": 2}},
    "resnet18": {"network": {"pretrained": "resnet18", "image_size": 96}},
    "vit-tiny": {"network": {"pretrained": "vit_tiny_patch16_224", "image_size": 96}},
}


def peak_of(service: LiveService, run_id: int) -> int:
    (trainer,), peak = service.family("normlab_workers.process"), 0
    while service.get(f"/runs/{run_id}")["status"] not in FINISHED:
        with suppress(psutil.NoSuchProcess):
            ranks = [trainer, *trainer.children()]
            for _ in range(50):
                peak = max(peak, sum(map(private_memory, ranks)))
                time.sleep(0.01)
    service.wait_for(run_id)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    cases = parser.parse_args().cases
    print("| Case | Estimate | Peak | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, LiveService(Path(folder)) as service:
        eventually(lambda: service.get("/workers")["items"], "the worker")
        for name in cases:
            case = CASES[name]
            if model := case["network"].get("pretrained"):
                upload(service.api, model, model).raise_for_status()
            spec = case | {"dataset": "digits", "training": {"steps": 3, **case.get("training", {})}}
            (run,) = service.post("/experiments", spec)["runs"]
            estimate, peak = run["memory_bytes"], peak_of(service, run["id"])
            print(
                f"| {name} | {show_bytes(estimate)} | {show_bytes(peak)} | {estimate / peak:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
