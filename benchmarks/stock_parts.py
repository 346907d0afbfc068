"""The parts of training that are ours, beside PyTorch's: `python -m benchmarks.stock_parts`.

Each figure is CPU time on one thread, the least of several rounds.
"""

import copy
import io
import subprocess
import sys
import tempfile
import time
from collections import OrderedDict
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import normlab_kernels as kernels
from normlab.datasets.digits import prepare_digits
from normlab.datasets.format import read_manifest
from normlab.spec import Network, plan_network
from normlab.spec.training import AdamW
from normlab_workers.models.export import Exporter
from normlab_workers.models.network import INPUT_KEY, build_layers, build_network
from normlab_workers.training.optimizers import Optimizer
from normlab_workers.training.ranks.group import SeveralRanks

FIRST_OPTIMIZER = """
import time, torch
started = time.process_time()
torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
print(time.process_time() - started)
"""


def milliseconds(*functions, calls):
    rounds = []
    for _ in range(7):
        rounds.append([])
        for function in functions:
            started = time.process_time()
            for _ in range(calls):
                function()
            rounds[-1].append(1000 * (time.process_time() - started) / calls)
    return [min(each) for each in zip(*rounds, strict=True)]


def compare(name, ours, theirs, calls):
    print(
        "{:45} ours {:8.3f} ms, the other {:8.3f} ms".format(name, *milliseconds(ours, theirs, calls=calls))
    )


def built(manifest, preset):
    plan = plan_network(Network.model_validate({"preset": preset}), manifest.facts())
    return plan, build_network(plan, manifest)


def backward(model, x):
    model(x).sum().backward()


def optimizers(manifest, x):
    plan, model = built(manifest, "mlp")
    backward(model, x)
    ours, theirs = Optimizer.of(model, plan, AdamW()), torch.optim.AdamW(model.parameters(), fused=True)
    compare("An MLP's update, against torch.optim.AdamW", partial(ours.step, 1e-3), theirs.step, 300)
    seconds = float(subprocess.check_output([sys.executable, "-c", FIRST_OPTIMIZER]))
    print(f"A process's first torch.optim class takes {seconds:.2f} s")


def fusers(manifest, x):
    for preset in ("mlp", "convnet", "resnet"):
        plan, model = built(manifest, preset)
        plain = nn.Sequential(OrderedDict({INPUT_KEY: model[0], **build_layers(plan.layers)}))
        converted = kernels.convert(plain.to(memory_format=torch.channels_last), fuse=True, verbose=False)
        name = f"A step of {preset}, against convert(fuse=True)"
        compare(name, partial(backward, model, x), partial(backward, converted, x), 10)


def export(manifest, x):
    exporter = Exporter(built(manifest, "convnet")[1], manifest.shape)
    program = torch.export.load(io.BytesIO(exporter.archive()))
    compare(
        "A model.pt2, against torch.export.save",
        exporter.archive,
        lambda: torch.export.save(program, io.BytesIO()),
        3,
    )


def rank(index, size, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    manifest, ranks = read_manifest(folder), SeveralRanks(index, size)
    ranks.connect(folder / "rendezvous", torch.device("cpu"))
    model = built(manifest, "mlp")[1]
    wrapped = DistributedDataParallel(copy.deepcopy(model), forward_sync_buffers=False)
    x = torch.rand(64, *manifest.shape, generator=torch.Generator().manual_seed(index))

    def gradients(step, module):
        module.zero_grad()
        step()
        return torch.cat([each.grad.flatten() for each in module.parameters()])

    ours = partial(
        gradients, lambda: ranks.backward(model(x).square().mean(), 1 / size, list(model.parameters())), model
    )
    theirs = partial(gradients, lambda: wrapped(x).square().mean().backward(), wrapped)
    changed = [float((step() != step()).float().mean()) for step in (ours, theirs)]
    times = milliseconds(ours, theirs, calls=30)
    if not index:
        print(f"A step of {size} ranks: ours {times[0]:.3f} ms, DistributedDataParallel {times[1]:.3f} ms")
        print(f"Gradients that differ when the first step is repeated: {changed[0]:.0%}, {changed[1]:.0%}")
    ranks.disconnect()


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        prepare_digits(folder := Path(name))
        manifest = read_manifest(folder)
        for measure in (optimizers, fusers, export):
            measure(manifest, 16 * torch.rand(64, *manifest.shape))
        torch.multiprocessing.spawn(rank, (3, folder), nprocs=3)
