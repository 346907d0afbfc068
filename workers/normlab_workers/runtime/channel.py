"""A job's line to its supervisor: events go out, and a request to stop comes in."""

from collections.abc import Callable
from functools import partial
from typing import Any

from normlab_workers.protocol import Event, FromMember, Logged, Stop


class Interrupted(Exception):
    """Unwinds whatever the job was doing when it was asked to stop."""


class Channel:
    def __init__(self, send: Callable[[Event], None], members: int = 0) -> None:
        self.send = send
        self.stop: Stop | None = None
        """Set from another thread."""
        self.members = [Channel(partial(self._send_for, member)) for member in range(members)]
        """One for each run of a stack."""

    def ask_to_stop(self, stop: Stop) -> None:
        for channel in (self, *self.members) if stop.member is None else (self.members[stop.member],):
            channel.stop = channel.stop or stop

    def log(self, message: str) -> None:
        self.send(Logged(message=message))

    def check_stop(self) -> None:
        if self.stop is not None:
            raise Interrupted

    def _send_for(self, member: int, event: Any) -> None:
        self.send(FromMember(member=member, event=event))
