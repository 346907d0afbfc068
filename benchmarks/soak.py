"""Short runs on three workers under random kills. It counts the runs that were lost or trained twice.

    python -m benchmarks.soak [--runs 200] [--seconds-between-kills 6]

It starts PostgreSQL, Redis, the API and the workers itself, on loopback.
"""

import argparse
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.cluster import Cluster, running_cluster
from tests.support.live import kill
from tests.support.recovery import fingerprint, sturdy_spec

SEEDS = 5
STEPS = 1000
GIVE_UP_SECONDS = 1800


def kill_training(cluster: Cluster, chance: random.Random) -> None:
    kill(chance.choice(cluster.workers).family("normlab_workers.process"))


def kill_worker(cluster: Cluster, chance: random.Random) -> None:
    worker = chance.choice(cluster.workers)
    worker.kill()
    worker.start()


def kill_api(cluster: Cluster, _: random.Random) -> None:
    cluster.service.kill()
    cluster.service.start()


def kill_redis(cluster: Cluster, _: random.Random) -> None:
    cluster.redis.process.send_signal(signal.SIGKILL)
    cluster.redis.process.wait()
    cluster.redis.start()


def restart_postgres(cluster: Cluster, _: random.Random) -> None:
    cluster.postgres.stop()
    cluster.postgres.start()


FAULTS = {kill_training: 3, kill_worker: 3, kill_api: 1, kill_redis: 1, restart_postgres: 1}


def soak(cluster: Cluster, run_count: int, seconds_between_kills: float) -> bool:
    service, chance = cluster.service, random.Random(0)
    spec = sturdy_spec(STEPS, seeds=list(range(SEEDS)))
    undisturbed = [fingerprint(service, run_id) for run_id in service.submit(spec)]
    run_ids = [run_id for _ in range(run_count // SEEDS) for run_id in service.submit(spec)]

    faults: Counter[str] = Counter()
    began = time.monotonic()
    while service.get("/runs", status=["queued", "running"], limit=1)["items"]:
        if time.monotonic() - began > GIVE_UP_SECONDS:
            break
        (fault,) = chance.choices(list(FAULTS), list(FAULTS.values()))
        fault(cluster, chance)
        faults[fault.__name__] += 1
        time.sleep(chance.uniform(0.5, 1.5) * seconds_between_kills)

    runs = [service.get(f"/runs/{run_id}") for run_id in run_ids]
    lost = [run for run in runs if run["status"] != "succeeded"]
    claims = Counter(re.findall(r"run=(\d+) (attempt=\d+) claimed", cluster.logs()))
    doubled = {int(run_id) for (run_id, _), times in claims.items() if times > 1}
    doubled |= {run_id for run_id in run_ids if service.run_log(run_id).count("Succeeded after") > 1}
    changed = [
        run for run in runs if run not in lost and fingerprint(service, run["id"]) != undisturbed[run["seed"]]
    ]

    print(f"{len(runs)} runs in {time.monotonic() - began:.0f} s, under {dict(faults)}")
    print(f"interruptions: {dict(Counter(each['cause'] for run in runs for each in run['interruptions']))}")
    print(f"lost: {len(lost)}, doubled: {len(doubled)}, unlike an undisturbed twin: {len(changed)}")
    for run in lost + changed:
        print(f"run {run['id']}:\n{service.run_log(run['id'])}")
    return not (lost or doubled or changed)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seconds-between-kills", type=float, default=6)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_cluster(Path(folder), 3, lease_seconds=5) as cluster,
    ):
        is_whole = soak(cluster, options.runs, options.seconds_between_kills)
    sys.exit(0 if is_whole else 1)


if __name__ == "__main__":
    main()
