"""A training-experiment service for normalization layers."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from normlab.client import Client

__all__ = ["Client"]


def __getattr__(name: str) -> "type[Client]":
    # Late, so that `normlab --help` and the workers do not pay for it.
    if name == "Client":
        from normlab.client import Client

        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
