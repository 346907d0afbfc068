"""A container's health check: it passes while the database lists a worker of this host as alive."""

import socket
import sys

from normlab.service.store.database import Database
from normlab.service.store.workers import host_of, list_workers
from normlab.settings import Settings

if __name__ == "__main__":
    with Database.from_settings(Settings()).reading() as session:
        hosts = {host_of(worker.name) for worker in list_workers(session)}
    sys.exit(None if socket.gethostname() in hosts else "No worker of this host is alive.")
