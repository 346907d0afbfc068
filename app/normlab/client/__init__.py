"""A service's REST API from Python."""

from normlab.client.client import Client

__all__ = ["Client"]
