"""The workers, and the length of their queue."""

from datetime import datetime

from pydantic import Field

from normlab.records import DeviceReport
from normlab.schema.answers.base import FromRow, Page
from normlab.schema.scripts import ScriptsFrom


class Worker(FromRow):
    name: str
    cores: int
    memory_bytes: int
    """What it shares among its jobs."""
    devices: list[DeviceReport]
    scripts_from: ScriptsFrom = "nobody"
    """Whose scripts it runs. `admins` means that it cannot run them as a separate user."""
    node_group: str | None = None
    """Only workers with the same one are joined for a run. Null if it has no address for its peers."""
    run_ids: list[int] = Field(default_factory=list)
    """The runs that it is training now."""
    started_at: datetime


class Workers(Page[Worker]):
    queued_runs: int
