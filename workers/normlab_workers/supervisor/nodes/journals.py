"""What the nodes of a run store. The first stores the run's results, and decides how its attempt ends."""

import time

from sqlalchemy.orm import Session

from normlab.diagnosis import Measurements
from normlab.records import InterruptionCause, RunError
from normlab.service.context import Service
from normlab.service.queue.leases import Lease
from normlab.service.store import logs
from normlab.service.store.tables import Run, Seat
from normlab_workers import protocol
from normlab_workers.supervisor.journal import Abandoned
from normlab_workers.supervisor.nodes.node import POLL_SECONDS, Node
from normlab_workers.supervisor.run_journal import RunJournal
from normlab_workers.supervisor.watch import Watch


class NodeJournal(RunJournal):
    def __init__(self, service: Service, node: Node, watch: Watch) -> None:
        super().__init__(service, node.lease, watch.out_of_time)
        self._node, self._watch = node, watch

    def note(self, **values: object) -> Run:
        def change(session: Session, run: Run) -> Run:
            self._node.lease.note(session, **values)
            return run

        return self.write(change)

    def record(self, *events: protocol.Report) -> None:
        for event in events:
            if isinstance(event, protocol.Waited):
                self.note(waiting_share=event.share)
        self._record(*events)

    def _record(self, *events: protocol.Report) -> None:
        super().record(*events)


class FollowerJournal(NodeJournal):
    def wait_for_first(self) -> None:
        """Until it has settled which saved state the run goes on from."""
        while not self._node.seats[0].is_ready:
            if self._watch.out_of_time.wait(POLL_SECONDS / 2):
                raise Abandoned

    def _record(self, *events: protocol.Report) -> None:
        def log(session: Session, run: Run) -> None:
            for line in lines:
                logs.write(session, run.id, f"[node {self._node.rank}] {line}")

        if lines := [event.message for event in events if isinstance(event, protocol.Logged)]:
            self.write(log)

    def fail(self, error: RunError, measurements: Measurements | None) -> Run:
        return self.note(trouble=f"{self._node.title}: {error.message}", error_code=error.code)

    def interrupt(self, cause: InterruptionCause, explanation: str) -> Run:
        if self._node.trouble or cause in ("crash", "worker_lost"):
            return self.note(trouble=f"{self._node.title}: {self._node.trouble or explanation}")
        # Without a reason to stop, its ranks have come to the end together with the others.
        return self.note(is_leaving=self._watch.reason in ("pause", "shutdown"))


class LeaderJournal(NodeJournal):
    def fail(self, error: RunError, measurements: Measurements | None) -> Run:
        """When one node goes, the others fail too, on a broken connection. That is no fault of the run's."""
        if error.code == "diverged":
            return super().fail(error, measurements)
        peers = self._heard_from_since_now()
        if crashes := [peer.trouble for peer in peers if peer.trouble and not peer.error_code]:
            return super().interrupt("crash", " ".join(crashes))
        if any(peer.is_leaving for peer in peers) or self._watch.reason not in (None, "peer"):
            return super().interrupt("shutdown", "One of its nodes was stopped.")
        message = " ".join([error.message, *(peer.trouble for peer in peers[:3] if peer.trouble)])
        return super().fail(RunError(code=error.code, message=message), measurements)

    def interrupt(self, cause: InterruptionCause, explanation: str) -> Run:
        if self._node.trouble:
            return super().interrupt("worker_lost", f"{self._node.title}: {self._node.trouble}")
        if cause == "shutdown":
            return super().interrupt(cause, "One of its workers was shut down.")
        if cause != "crash" and self._watch.reason != "peer":
            return super().interrupt(cause, explanation)
        peers = self._heard_from_since_now()
        crashes = [peer.trouble for peer in peers if peer.trouble and not peer.error_code]
        if cause == "crash":
            crashes.insert(0, f"{self._node.title}: {explanation}")
        for peer in peers:
            # A script's error may only be the echo of a crash. Running out of memory is not.
            if peer.error_code and peer.trouble and (peer.error_code != "crashed" or not crashes):
                return super().fail(RunError(code=peer.error_code, message=peer.trouble), None)
        return super().interrupt("crash", " ".join(crashes[:3]))

    def _heard_from_since_now(self) -> list[Seat]:
        """The peers, once each has ended or renewed its lease twice. If one is dead, ours is revoked."""
        seen: dict[str, set[object]] = {}
        while True:
            peers = self.write(lambda session, _: self._node.peers(session))
            for peer in peers:
                seen.setdefault(peer.worker, set()).add(peer.lease_expires_at)
            if all(peer.lease_expires_at is None or len(seen[peer.worker]) > 2 for peer in peers):
                return peers
            time.sleep(POLL_SECONDS)


def journal_for(service: Service, lease: Lease[Run], watch: Watch, node: Node | None) -> RunJournal:
    if node is None:
        return RunJournal(service, lease, watch.out_of_time)
    return (LeaderJournal if node.is_first else FollowerJournal)(service, node, watch)
