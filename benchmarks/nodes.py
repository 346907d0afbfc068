"""A step on two machines under added delay: ours, beside a plain `torchrun` script with the same model.

    python -m benchmarks.nodes [--ranks 1] [--delays 0 1 5] [--steps 30]

It needs root. The machines are two network namespaces, and this process carries their packets, since not
every kernel has netem. A delay is one way, in milliseconds. Prints Markdown; a ratio above 1 is a win.
"""

import argparse
import fcntl
import json
import os
import queue
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from normlab.datasets.digits import prepare_digits
from normlab.datasets.format import read_manifest
from normlab.limits import Limits
from normlab.spec import plan_experiment
from normlab_workers.protocol import NodeOrders, Train
from normlab_workers.runtime.channel import Channel
from normlab_workers.training.ranks.group import Ranks, SeveralRanks
from normlab_workers.training.trainer import Trainer
from tests.nodes.machines import Namespace, ip

TUNSETIFF, IFF_TUN_NO_PI = 0x400454CA, 0x1001
HOSTS, LINK, SAMPLES_PER_RANK = ("10.3.0.1", "10.3.0.2"), "link", 8


def command_for(options: argparse.Namespace, group_size: int) -> Train:
    document = {
        "dataset": "digits",
        "network": {"preset": "resnet", "norm": {"type": "batch_norm", "statistics_group_size": group_size}},
        "training": {"steps": 100_000, "batch_size": 2 * options.ranks * SAMPLES_PER_RANK},
        "resources": {"nodes": 2, "ranks": options.ranks},
    }
    data = options.folder / "digits"
    (run,) = plan_experiment(document, lambda _: read_manifest(data).facts(), Limits()).runs
    return Train(
        spec=run.spec, dataset_folder=data, work_folder=options.folder, resume_folder=None, gpus=[], threads=1
    )


def our_step(command: Train, ranks: SeveralRanks) -> Callable[[], None]:
    trainer = Trainer(command, Channel(lambda _: None), ranks)
    trainer.start()

    def step() -> None:
        next_step = trainer.next_step()
        trainer.after_step(next_step, *trainer.learn(next_step))

    return step


def plain_step(command: Train, ranks: SeveralRanks) -> Callable[[], None]:
    """With normlab's layers, since PyTorch's `SyncBatchNorm` needs GPUs."""
    trainer = Trainer(command, Channel(lambda _: None), Ranks())
    model, batch = DistributedDataParallel(trainer.model.train()), trainer.setup.batches.at(1, ranks)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch.inputs), batch.targets).backward()
        optimizer.step()

    return step


def counters() -> tuple[int, int]:
    groups = dist.distributed_c10d._world.pg_map
    sent = psutil.net_io_counters(pernic=True)[LINK].bytes_sent
    return sum(group._get_sequence_number_for_group() for group in groups), sent


def run_rank(options: argparse.Namespace) -> None:
    """Both kinds of step take turns in the same processes, which `torchrun` has started."""
    torch.set_num_threads(1)
    ranks = SeveralRanks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    node = NodeOrders(
        rank=int(os.environ["GROUP_RANK"]), interface=LINK, store_host=HOSTS[0], store_port=29501
    )
    ranks.connect(node, torch.device("cpu"))
    for group_size in dict.fromkeys([1, options.ranks, 0]):
        command = command_for(options, group_size)
        steps = [our_step(command, ranks), plain_step(command, ranks)]
        for delay in options.delays:
            if ranks.rank == 0:
                print(json.dumps(delay), flush=True)
            samples: list[list[tuple[float, int, int]]] = [[], []]
            for turn in range(2 * (options.steps + 3)):
                dist.barrier()
                began, before = time.perf_counter(), counters()
                steps[turn % 2]()
                seconds, after = time.perf_counter() - began, counters()
                samples[turn % 2].append((seconds, after[0] - before[0], after[1] - before[1]))
            if ranks.rank == 0:
                medians = [
                    [statistics.median(each) for each in zip(*kind[3:], strict=True)] for kind in samples
                ]
                print(json.dumps([group_size, *medians]), flush=True)
    ranks.disconnect()


class Wire:
    delay = 0.0

    def carry(self, source: int, target: int) -> None:
        packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

        def take() -> None:
            while packet := os.read(source, 65_536):
                packets.put((time.perf_counter() + self.delay, packet))

        def deliver() -> None:
            for due, packet in iter(packets.get, None):
                if (early := due - time.perf_counter()) > 0:
                    time.sleep(early)
                os.write(target, packet)

        for work in (take, deliver):
            threading.Thread(target=work, daemon=True).start()


def main(options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "digits").mkdir()
        prepare_digits(folder / "digits")
        ends, nodes, wire = [], [], Wire()
        for rank, host in enumerate(HOSTS):
            with Namespace().entered():
                ends.append(os.open("/dev/net/tun", os.O_RDWR))
                fcntl.ioctl(ends[-1], TUNSETIFF, struct.pack("16sH", LINK.encode(), IFF_TUN_NO_PI))
                ip(f"address add {host}/24 dev {LINK}", f"link set dev {LINK} mtu 65000 up")
                torchrun = [
                    sys.executable,
                    "-m",
                    "torch.distributed.run",
                    "--nnodes=2",
                    f"--node-rank={rank}",
                ]
                torchrun += [
                    f"--master-addr={HOSTS[0]}",
                    f"--nproc-per-node={options.ranks}",
                    "-m",
                    __spec__.name,
                ]
                arguments = [*torchrun, *sys.argv[1:], f"--folder={folder}"]
                nodes.append(stack.enter_context(subprocess.Popen(arguments, stdout=subprocess.PIPE)))
                stack.callback(nodes[-1].terminate)
        wire.carry(*ends)
        wire.carry(*ends[::-1])

        titles = ("Delay, ms", "Collectives", "Plain", "Sent, kB", "Plain", "Step, ms", "Plain", "Ratio")
        print(f"| `statistics_group_size` | {' | '.join(titles)} |\n" + "| --- " * 9 + "|")
        assert nodes[0].stdout is not None
        for said in map(json.loads, nodes[0].stdout):
            if not isinstance(said, list):
                wire.delay = said / 1000
                continue
            size, (seconds, count, sent), (plain_seconds, plain_count, plain_sent) = said
            print(
                f"| {size} | {wire.delay * 1000:g} | {count:g} | {plain_count:g} | {sent / 1e3:,.0f} "
                f"| {plain_sent / 1e3:,.0f} | {seconds * 1e3:.1f} | {plain_seconds * 1e3:.1f} "
                f"| {plain_seconds / seconds:.2f} |",
                flush=True,
            )
        sys.exit(nodes[0].wait())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1, help="on each machine")
    parser.add_argument("--delays", nargs="+", type=float, default=[0, 1, 5])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    (run_rank if parsed.folder else main)(parsed)
