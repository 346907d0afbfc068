"""One worker's part in a running attempt: its lease, and what it knows of its peers."""

import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from sqlalchemy import update
from sqlalchemy.orm import Session

from normlab.service.context import Service
from normlab.service.queue import nodes
from normlab.service.queue.leases import Lease, LeaseLost
from normlab.service.store.columns import now
from normlab.service.store.database import OUTAGES
from normlab.service.store.tables import Run, Seat
from normlab_workers.protocol import NodeOrders
from normlab_workers.supervisor.nodes.address import NodeAddress
from normlab_workers.supervisor.watch import Watch

POLL_SECONDS = 0.25
# Of the lease. Its ranks then have a little time to be stopped in.
SILENCE_SHARE = 0.6


@dataclass(frozen=True)
class SeatLease(Lease[Run]):
    seat: Seat

    def hold(self, session: Session) -> Run:
        """Only the first node renews the run's own lease."""
        run = super().hold(session) if self.seat.rank == 0 else self.lock(session)
        self.note(session, lease_expires_at=now(self.seconds))
        return run

    def note(self, session: Session, **values: Any) -> None:
        """Unless its part has ended."""
        own = {name: getattr(self.seat, name) for name in ("run_id", "attempt", "worker")}
        change = update(Seat).filter_by(**own).where(Seat.lease_expires_at.is_not(None)).values(**values)
        session.execute(change, execution_options={"synchronize_session": False})


class Node:
    def __init__(
        self, service: Service, run: Run, seats: Sequence[Seat], rank: int, address: NodeAddress
    ) -> None:
        self.run, self.rank, self.seats = run, rank, seats
        self.lease = SeatLease(run, service.settings.lease_seconds, seats[rank])
        self.orders = NodeOrders(
            rank=rank,
            interface=address.interface,
            store_host=seats[0].address,
            store_port=seats[0].store_port,
        )
        self.trouble: str | None = None
        """Why this node has stopped its own ranks, if a peer fell silent."""
        self._database = service.database

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def title(self) -> str:
        return f"Node {self.rank} ({self.seats[self.rank].worker})"

    def peers(self, session: Session) -> list[Seat]:
        seats = nodes.seats_of(session, self.run.id, self.lease.seat.attempt)
        return [seat for seat in seats if seat.rank != self.rank]

    @contextmanager
    def taking_part(self, watch: Watch) -> Iterator[None]:
        done = threading.Event()
        # The first, which has the store, and the next in the ring. Together the nodes cover the whole ring.
        probed = {0, (self.rank + 1) % len(self.seats)} - {self.rank}
        for rank in probed:
            threading.Thread(target=self._probe, args=(self.seats[rank], watch, done), daemon=True).start()
        threading.Thread(target=self._listen, args=(watch, done), daemon=True).start()
        try:
            yield
        except LeaseLost:
            self._end()
            raise
        finally:
            done.set()
        self._end()  # After any other error its seat lapses, which is how the others learn of it.

    def _end(self) -> None:
        with suppress(*OUTAGES), self._database.writing() as session:
            self.lease.note(session, lease_expires_at=None)

    def _listen(self, watch: Watch, done: threading.Event) -> None:
        def look() -> None:
            with suppress(*OUTAGES, LeaseLost):
                with self._database.reading() as session:
                    self.seats = nodes.seats_of(session, self.run.id, self.lease.seat.attempt) or self.seats
                if watch.reason == "shutdown" and not self.seats[self.rank].is_leaving:
                    with self._database.writing() as session:
                        self.lease.note(session, is_leaving=True)

        def keep_looking() -> None:
            while not done.wait(POLL_SECONDS):
                look()

        # Apart, since a query to a database that is cut off may hang for minutes.
        threading.Thread(target=keep_looking, daemon=True).start()
        while not done.wait(POLL_SECONDS / 2):
            if time.monotonic() > watch.lease_end():
                self.trouble = self.trouble or "It could not renew its lease in time."
                watch.stop("lease_lost")
            elif any(seat.trouble for seat in self.seats):
                watch.stop("peer")
            elif any(seat.is_leaving for seat in self.seats):
                watch.stop("shutdown")

    def _probe(self, peer: Seat, watch: Watch, done: threading.Event) -> None:
        """A collective would wait for half an hour. A refusal is an answer too, so nothing has to listen."""
        assert peer.rank is not None
        patience, heard_at = SILENCE_SHARE * self.lease.seconds, time.monotonic()
        while not done.wait(patience / 6) and self.seats[peer.rank].lease_expires_at is not None:
            try:
                socket.create_connection((peer.address, peer.probe_port), patience / 6).close()
            except ConnectionRefusedError:
                heard_at = time.monotonic()
            except OSError:
                if time.monotonic() > heard_at + patience:
                    self.trouble = f"It cannot reach node {peer.rank} at {peer.address}."
                    return watch.stop("peer")
        return None
