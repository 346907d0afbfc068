"""Workers in network namespaces of their own, as if on separate machines. Nothing leaves those namespaces.

Each has two links to a hub, in which the caller and the servers run: `service` reaches the hub's 127.0.0.1,
and `peers` is on a bridge with the other machines.
"""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.cluster import TOKEN, Cluster
from tests.support.live import Command, LiveService
from tests.support.programs import find_program
from tests.support.s3 import s3_bucket
from tests.support.servers import Postgres, Redis

CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def ip(*commands):
    program = find_program("ip", package="iproute2", folders=["/usr/sbin"])
    subprocess.run([program, "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Namespace:
    """It has no name, so it goes with its last process."""

    def __init__(self):
        with self._returning():
            if _libc.unshare(CLONE_NEWNET):
                pytest.skip("making a network namespace takes root")
            self.descriptor = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            for scope in ("all", "default"):
                Path(f"/proc/sys/net/ipv4/conf/{scope}/route_localnet").write_text("1")
            ip("link set lo up")
        self.path = f"/proc/{os.getpid()}/fd/{self.descriptor}"

    def close(self):
        os.close(self.descriptor)

    @contextmanager
    def entered(self):
        """For this thread, and the threads and processes that it starts meanwhile."""
        with self._returning():
            assert _libc.setns(self.descriptor, CLONE_NEWNET) == 0
            yield

    @contextmanager
    def _returning(self):
        with Path("/proc/thread-self/ns/net").open() as before:
            try:
                yield
            finally:
                _libc.setns(before.fileno(), CLONE_NEWNET)


class Machine(Command):
    def __init__(self, index, folder, **settings):
        self.index, self.namespace, self.address = index, Namespace(), f"10.2.0.{index + 1}"
        ip(
            f"link add name service{index} type veth peer name service netns {self.namespace.path}",
            f"link add name peers{index} type veth peer name peers netns {self.namespace.path}",
            f"address add 10.1.{index}.1/24 dev service{index}",
            f"link set peers{index} master switch",
        )
        self.plug("service", "peers")
        with self.namespace.entered():
            ip(
                *("address del 127.0.0.1/8 dev lo", f"address add 10.1.{index}.2/24 dev service"),
                *(f"address add {self.address}/24 dev peers", "link set service up", "link set peers up"),
                f"route add 127.0.0.1 via 10.1.{index}.1",
            )
        settings = {"data_dir": folder / f"machine-{index}", "node_address": self.address, **settings}
        super().__init__(["worker"], folder / f"machine-{index}.log", **settings)

    def __exit__(self, *error):
        super().__exit__(*error)
        self.namespace.close()

    def start(self):
        with self.namespace.entered():
            super().start()

    def plug(self, *links, state="up"):
        ip(*(f"link set {link}{self.index} {state}" for link in links))

    @contextmanager
    def cut_off(self, *links):
        self.plug(*links, state="down")
        try:
            yield
        finally:
            self.plug(*links)

    def throttle(self, rate):
        """What it sends to its peers."""
        program = find_program("tc", package="iproute2", folders=["/usr/sbin"])
        limit = ["tbf", "rate", rate, "burst", "2000", "latency", "1s"]
        with self.namespace.entered():
            subprocess.run([program, "qdisc", "replace", "dev", "peers", "root", *limit], check=True)

    def listening(self):
        """The addresses of its TCP sockets that take connections."""
        with self.namespace.entered():
            listed = subprocess.run(["ss", "-Hltn"], capture_output=True, text=True, check=True).stdout
        return {line.split()[3].rpartition(":")[0] for line in listed.splitlines()}


class OpenPostgres(Postgres):
    def prepare(self):
        super().prepare()
        with (self.folder / "data" / "pg_hba.conf").open("a") as rules:
            rules.write("host all all 10.1.0.0/16 trust\n")


@contextmanager
def running_machines(folder, count, **settings):
    """A `Cluster` on PostgreSQL, Redis and S3, whose workers have one core each."""
    with ExitStack() as stack:
        stack.callback((hub := Namespace()).close)
        stack.enter_context(hub.entered())
        ip("link add name switch type bridge", "link set switch up")
        postgres, redis = stack.enter_context(OpenPostgres()), stack.enter_context(Redis())
        storage, environment = stack.enter_context(s3_bucket())
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in environment.items():
            patch.setenv(name, value)
        shared = {
            "database_url": postgres.create_database(),
            "broker_url": redis.url(),
            "storage_url": storage,
        }
        shared |= {"worker_cores": 1} | settings
        service = stack.enter_context(LiveService(folder, workers=0, token=TOKEN, **shared))
        machines = [stack.enter_context(Machine(index, folder, **shared)) for index in range(count)]
        cluster = Cluster(service, machines, postgres, redis)
        cluster.wait_for_workers()
        yield cluster
