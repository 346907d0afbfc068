"""Which user of this machine is at the other end of a TCP connection, as Linux's kernel knows it."""

import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path

from starlette.types import Scope

Address = tuple[str, int]

# From <linux/sock_diag.h> and <linux/inet_diag.h>.
NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
NLM_F_REQUEST = 1
HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence number, sender
QUERY = struct.Struct("=BBxxI")  # inet_diag_req_v2: family, protocol, states
SOCKET_ID = struct.Struct("!HH16s16s4x8s")  # inet_diag_sockid: both ports, both addresses, cookie
ANSWER = struct.Struct("=xB62xII")  # inet_diag_msg: state, user, inode
ANY_STATE, ANY_COOKIE = 0xFFFFFFFF, b"\xff" * 8
LISTENING = 10


def is_from_this_user(scope: Scope) -> bool:
    return user_of(scope["client"], scope["server"]) == os.geteuid()


def user_of(client: Address, server: Address) -> int | None:
    """None where it cannot be known: the client is on another system, or has closed its socket."""
    if sys.platform != "linux":
        return None
    try:
        return ask_sock_diag(client, server)
    except OSError:  # Small kernels and sandboxes lack it.
        return read_socket_tables(client, server)


def ask_sock_diag(client: Address, server: Address) -> int | None:
    """One look-up, however many sockets the machine has. Raises OSError if it finds none."""
    source, target = (ipaddress.ip_address(host) for host, _ in (client, server))
    query = QUERY.pack(
        socket.AF_INET if source.version == 4 else socket.AF_INET6, socket.IPPROTO_TCP, ANY_STATE
    )
    query += SOCKET_ID.pack(client[1], server[1], source.packed, target.packed, ANY_COOKIE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as kernel:
        kernel.send(HEADER.pack(HEADER.size + len(query), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0) + query)
        answer = kernel.recv(8192)
    if HEADER.unpack_from(answer)[1] != SOCK_DIAG_BY_FAMILY:
        (negated,) = struct.unpack_from("=i", answer, HEADER.size)
        raise OSError(-negated, os.strerror(-negated))
    state, user, inode = ANSWER.unpack_from(answer, HEADER.size)
    # Without such a connection, the kernel answers with whatever listens on the client's port.
    return None if state == LISTENING else _holder(user, inode)


def read_socket_tables(client: Address, server: Address) -> int | None:
    ends = [_as_in_tables(client), _as_in_tables(server)]
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()):
            if row[1:3] == ends:
                return _holder(int(row[7]), int(row[9]))
    return None


def _as_in_tables(address: Address) -> str:
    words = struct.iter_unpack("=I", ipaddress.ip_address(address[0]).packed)
    return "".join(f"{word:08X}" for (word,) in words) + f":{address[1]:04X}"


def _holder(user: int, inode: int) -> int | None:
    """A socket that its process has closed has no inode, and is listed as root's."""
    return user if inode else None
