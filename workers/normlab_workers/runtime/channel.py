"""A job's line to its supervisor: events go out, and a request to stop comes in."""

from collections.abc import Callable

from normlab_workers.protocol import Event, Logged, Stop


class Interrupted(Exception):
    """Unwinds whatever the job was doing when it was asked to stop."""


class Channel:
    def __init__(self, send: Callable[[Event], None]) -> None:
        self.send = send
        self.stop: Stop | None = None
        """Set from another thread."""

    def log(self, message: str) -> None:
        self.send(Logged(message=message))

    def check_stop(self) -> None:
        if self.stop is not None:
            raise Interrupted
