"""Where this worker meets its peers, and which workers those may be."""

import importlib.metadata
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from normlab.errors import CannotStart
from normlab.loopback import is_loopback
from normlab.version import __version__


@dataclass(frozen=True)
class NodeAddress:
    host: str
    interface: str

    @classmethod
    def find(cls, given: str) -> Self:
        """gloo and NCCL are told an interface, and listen on its first address."""
        firsts = {
            interface: next((each.address for each in addresses if each.family == socket.AF_INET), None)
            for interface, addresses in psutil.net_if_addrs().items()
        }
        for interface, host in firsts.items():
            if host and given in (interface, host):
                return cls(host, interface)
        known = ", ".join(f"{host} ({interface})" for interface, host in firsts.items() if host)
        raise CannotStart(f"NORMLAB_NODE_ADDRESS must be one of this machine's: {known}.")

    @property
    def group(self) -> str:
        """Only workers with the same one are joined."""
        versions = f"normlab {__version__} with PyTorch {importlib.metadata.version('torch')}"
        if not is_loopback(self.host):
            return versions
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        network = Path("/proc/self/ns/net").stat().st_ino
        return f"{versions} on the loopback of {socket.gethostname()} ({boot}-{network})"
