"""The workers that are alive."""

import secrets
import socket
import zlib
from collections.abc import Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from normlab.records import DeviceReport
from normlab.schema.scripts import ScriptsFrom
from normlab.service.store.columns import now
from normlab.service.store.tables import Worker


def new_worker_name() -> str:
    """Never the name of an earlier process, whose runs would then seem to be in good hands."""
    return f"{socket.gethostname()}-{secrets.token_hex(3)}"


def host_of(worker_name: str) -> str:
    return worker_name.rpartition("-")[0]


def queue_name(gpus: int, scripts_from: ScriptsFrom = "nobody", node_group: str | None = None) -> str:
    """Workers that can take the same jobs share a queue."""
    peers = f".nodes-{zlib.crc32(node_group.encode()):x}" if node_group else ""
    return f"normlab.gpus-{gpus}.scripts-from-{scripts_from}{peers}"


def announce(
    session: Session,
    name: str,
    *,
    cores: int,
    gpus: int,
    memory_bytes: int,
    devices: list[DeviceReport],
    seconds: float,
    scripts_from: ScriptsFrom = "nobody",
    node_group: str | None = None,
) -> None:
    """Say that a worker is alive, and will say so again within `seconds`."""
    # Its own row may have expired too, and must not be deleted by another worker half-way through this.
    session.get(Worker, name, with_for_update=True)
    expired = select(Worker.name).where(Worker.expires_at < now(), Worker.name != name)
    session.execute(delete(Worker).where(Worker.name.in_(expired.with_for_update(skip_locked=True))))
    session.merge(
        Worker(
            name=name,
            cores=cores,
            gpus=gpus,
            memory_bytes=memory_bytes,
            devices=devices,
            node_group=node_group,
            scripts_from=scripts_from,
            expires_at=now(seconds),
        )
    )


def withdraw(session: Session, name: str) -> None:
    session.execute(delete(Worker).filter_by(name=name))


def list_workers(session: Session) -> Sequence[Worker]:
    return session.scalars(select(Worker).where(Worker.expires_at >= now()).order_by(Worker.started_at)).all()
