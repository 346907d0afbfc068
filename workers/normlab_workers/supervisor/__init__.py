"""Claims jobs, has a child process do them, and stores what it reports. It never imports torch."""

from normlab_workers.supervisor.worker import run_worker

__all__ = ["run_worker"]
