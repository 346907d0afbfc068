"""Data-parallel training with batch statistics shared by all ranks, on CPUs or GPUs.

    torchrun --standalone --nproc-per-node 2 examples/torchrun_batch_norm.py

Across machines, run it on each with `--nnodes N --rdzv-backend c10d --rdzv-endpoint HOST:PORT` in place of
`--standalone`. Its data comes with scikit-learn: pip install scikit-learn.
"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

from normlab_kernels import BatchNorm1d, BatchNorm2d

SAMPLES_PER_RANK = 4
STEPS = 300
HELD_OUT = 300


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # every rank draws the same batches, and takes its own share of each
    digits = load_digits()
    order = torch.randperm(len(digits.images))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None].to(device)
    labels = torch.tensor(digits.target)[order].to(device)

    # For a model that already has PyTorch's batch norms: convert(model, statistics_group_size=0, fuse=True).
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, bias=False),
        BatchNorm2d(16, activation="relu", statistics_group_size=0),
        nn.Flatten(),
        nn.Linear(16 * 6 * 6, 64, bias=False),
        BatchNorm1d(64, activation="relu", statistics_group_size=0),
        nn.Linear(64, 10),
    ).to(device)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    for batch in torch.randint(HELD_OUT, len(images), (STEPS, world, SAMPLES_PER_RANK)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(images[batch[rank]]), labels[batch[rank]]).backward()
        optimizer.step()

    if rank == 0:
        with torch.no_grad():
            correct = model.eval()(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
        print(f"held-out accuracy with {world} ranks: {correct.float().mean():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
