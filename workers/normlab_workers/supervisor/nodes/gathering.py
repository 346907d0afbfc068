"""A worker's seat, from when it is taken until the run starts or goes to others."""

import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from sqlalchemy.orm import Session

from normlab.service.context import Service
from normlab.service.queue import nodes
from normlab.service.queue.claims import JobQueue
from normlab.service.store.columns import now
from normlab.service.store.database import OUTAGES
from normlab.service.store.tables import Run, Seat
from normlab_workers.supervisor.nodes.address import NodeAddress
from normlab_workers.supervisor.nodes.node import Node

POLL_SECONDS = 0.2


class Gathering:
    def __init__(
        self, service: Service, worker: str, address: NodeAddress, queues: Sequence[JobQueue[Run]]
    ) -> None:
        self._service, self._worker, self._address, self._queues = service, worker, address, queues

    def next_team(self) -> nodes.Team | None:
        with self._service.database.reading() as session:
            return nodes.next_team(session, self._worker, self._queues)

    def take_seat(self, team: nodes.Team) -> tuple[Run, Seat, socket.socket] | None:
        """The socket keeps the seat's `probe_port`. Nothing listens on it."""
        probed = self._bound()
        with self._bound() as free:
            ports = {"probe_port": probed.getsockname()[1], "store_port": free.getsockname()[1]}
        seat, run = Seat(worker=self._worker, address=self._address.host, **ports), None
        try:
            with self._service.database.writing() as session:
                run = nodes.take_seat(session, team, seat)
        finally:
            if run is None:
                probed.close()
        return (run, seat, probed) if run else None

    def wait(self, seat: Seat, stopping: threading.Event) -> Node | None:
        """None if the seat was given up."""
        answered_at = time.monotonic()
        while time.monotonic() < answered_at + self._service.settings.lease_seconds:
            with suppress(*OUTAGES):
                asked_at = time.monotonic()
                with self._service.database.writing() as session:
                    outcome = self._look(session, seat, is_stopping=stopping.is_set())
                if outcome != "waiting":
                    return outcome
                answered_at = asked_at
            time.sleep(POLL_SECONDS)
        return None

    def _look(self, session: Session, taken: Seat, *, is_stopping: bool) -> Node | Literal["waiting"] | None:
        run = session.get(Run, taken.run_id, with_for_update=True)
        seat = session.get(Seat, (taken.run_id, taken.attempt, taken.worker))
        if run is None or seat is None:
            return None
        if seat.rank is None:
            team = None if is_stopping else nodes.next_team(session, self._worker, self._queues)
            if team is None or (team.run.id, run.attempt + 1, team.on_gpu) != (
                run.id,
                seat.attempt,
                seat.on_gpu,
            ):
                nodes.leave_seat(session, seat)
                return None
            seat.lease_expires_at = now(nodes.WAITING_SECONDS)
            nodes.start_if_gathered(session, team, self._service.settings.lease_seconds)
        if seat.rank is None:
            return "waiting"
        seat.lease_expires_at = now(self._service.settings.lease_seconds)
        return Node(
            self._service, run, nodes.seats_of(session, run.id, seat.attempt), seat.rank, self._address
        )

    def _bound(self) -> socket.socket:
        (bound := socket.socket()).bind((self._address.host, 0))
        return bound
