"""Every kind of run, and predictions, under random faults. It counts what was lost or doubled.

    python -m benchmarks.soak [--faults 300] [--seconds-between-faults 0.6] [--seed 0]

It starts PostgreSQL, Redis, the API and two workers itself, on loopback.
"""

import argparse
import random
import re
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.soak.faults import LEASE_SECONDS, deal
from benchmarks.soak.workloads import Nodes, Predictions, Scripts, Sweeps, TrackedRuns, Tunings, Workload
from normlab.tracking import TrackingWarning
from tests.support.cluster import Cluster, running_cluster


def disturb(
    cluster: Cluster, workloads: list[Workload], count: int, seconds: float, seed: int
) -> Counter[str]:
    """Each workload does one piece after another until the faults are over."""
    chance, over = random.Random(seed), threading.Event()

    def keep_working(workload: Workload) -> None:
        while not over.is_set():
            workload.done.append(workload.work())

    with ThreadPoolExecutor() as users:
        working = [users.submit(keep_working, workload) for workload in workloads]
        try:
            for fault in (faults := deal(count, chance)):
                time.sleep(chance.uniform(0.5, 1.5) * seconds)
                fault(cluster, chance)
        finally:
            over.set()
            for each in working:
                each.result()
    return Counter(fault.__name__ for fault in faults)


def judge(workload: Workload) -> bool:
    workload.finish()
    undisturbed, *others = map(workload.outcome, workload.done)
    assert undisturbed is not None
    lost = [piece for piece, each in zip(workload.done[1:], others, strict=True) if each is None]
    changed = [
        piece
        for piece, each in zip(workload.done[1:], others, strict=True)
        if each not in (None, undisturbed)
    ]
    doubled = max(workload.stored() - len(workload.done), 0)
    print(
        f"{type(workload).__name__}: {len(others)}, lost: {lost or 0}, doubled: {doubled}, "
        f"unlike the undisturbed one: {changed or 0}"
    )
    return not (lost or changed or doubled)


def soak(cluster: Cluster, folder: Path, options: argparse.Namespace) -> bool:
    kinds = Sweeps, Tunings, Nodes, Scripts, Predictions, TrackedRuns
    workloads = [kind(cluster.service, folder) for kind in kinds]
    with ThreadPoolExecutor() as users:
        list(users.map(lambda workload: workload.done.append(workload.work()), workloads))

    began = time.monotonic()
    faults = disturb(cluster, workloads, options.faults, options.seconds_between_faults, options.seed)
    print(f"{faults.total()} faults in {time.monotonic() - began:.0f} s: {dict(faults.most_common())}")

    claims = Counter(re.findall(r"(run|prediction)=(\d+) attempt=(\d+) claimed", cluster.logs()))
    again = Counter(kind for kind, _, attempt in claims if attempt != "1")
    twice = [claim for claim, times in claims.items() if times > 1]
    print(f"attempts: {len(claims)}, after an interruption: {dict(again)}, claimed twice: {twice or 0}")
    stacked = sum(run["stack_size"] > 1 for run in cluster.service.get("/runs", limit=1000)["items"])
    print(f"runs that ended in a stack: {stacked}")
    return all([*map(judge, workloads), not twice])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seconds-between-faults", type=float, default=0.6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the logs")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", TrackingWarning)  # It tells of each outage.
    with tempfile.TemporaryDirectory() as temporary:
        (spools := (folder := options.keep or Path(temporary)) / "spools").mkdir(parents=True)
        offers = {"run_code": 1, "script_dir": folder / "scripts", "node_address": "127.0.0.1"}
        with running_cluster(folder, 2, lease_seconds=LEASE_SECONDS, **offers) as cluster:
            is_whole = soak(cluster, spools, options)
    sys.exit(0 if is_whole else 1)


if __name__ == "__main__":
    main()
