"""An attempt to train a run."""

import threading
from collections.abc import Sequence
from pathlib import Path

from sqlalchemy.orm import Session

from normlab.records import WEIGHTS_FILE, InterruptionCause, RunError
from normlab.service import sources
from normlab.service.context import Service
from normlab.service.integrity import Damaged, Stored, require_whole, whole_folder
from normlab.service.queue import trials
from normlab.service.store.checkpoints import remove_unused_folders
from normlab.service.store.tables import Dataset, Run
from normlab.spec import Spec
from normlab.text import show_bytes
from normlab_workers.protocol import (
    Failed,
    Follow,
    Outcome,
    Report,
    Succeeded,
    Train,
    TrialEnded,
    TrialOrders,
)
from normlab_workers.supervisor.attempt import Attempt, CannotBegin
from normlab_workers.supervisor.capacity import Allocation
from normlab_workers.supervisor.inbox import Exited
from normlab_workers.supervisor.nodes.journals import FollowerJournal, LeaderJournal, journal_for
from normlab_workers.supervisor.nodes.node import Node
from normlab_workers.supervisor.recovery import fetch_newest_state, rewind_to_saved_state
from normlab_workers.supervisor.run_journal import RunJournal


class RunAttempt(Attempt[Run]):
    _journal: RunJournal

    def __init__(
        self, service: Service, run: Run, worker_stopping: threading.Event, node: Node | None = None
    ) -> None:
        super().__init__(service, run, worker_stopping, node)
        self._journal = journal_for(service, self._lease, self._watch, node)
        self._in_use: list[tuple[Stored, Path]] = []

    def _prepare(self, allocation: Allocation, folder: Path) -> Train | Follow:
        assert self._job.threads is not None, "a claim settles the threads"
        dataset, architecture, weights = self._journal.write(
            lambda session, run: (
                session.get_one(Dataset, run.dataset),
                sources.architecture_of(session, run),
                sources.first_weights(session, run),
            )
        )
        train = Train(
            spec=Spec.model_validate(self._job.spec),
            architecture=architecture,
            first_weights=self._local(weights) / WEIGHTS_FILE if weights else None,
            trial=None if self._job.trial is None else self._trial_orders(),
            dataset_folder=self._local(dataset),
            work_folder=folder / "work",
            resume_folder=self._saved_state(folder),
            gpus=list(allocation.gpus),
            threads=self._job.threads,
            node=self._node.orders if self._node else None,
        )
        return Follow(train=train) if self._is_following else train

    def _saved_state(self, folder: Path) -> Path | None:
        if isinstance(self._journal, FollowerJournal):
            self._journal.wait_for_first()
            return fetch_newest_state(self._journal, self._service.storage, folder)
        state = rewind_to_saved_state(self._journal, self._service.storage, folder)
        if isinstance(self._journal, LeaderJournal):
            self._journal.note(is_ready=True)
        return state

    def _local(self, row: Stored) -> Path:
        try:
            folder = self._journal.patiently(lambda: whole_folder(self._service, row))
        except Damaged as damage:
            raise CannotBegin(Failed(code="internal", message=str(damage))) from None
        self._in_use.append((row, folder))
        return folder

    def _trial_orders(self) -> TrialOrders:
        return TrialOrders(completed_curves=self._journal.write(trials.completed_curves))

    def _record(self, events: Sequence[Report]) -> None:
        self._journal.record(*events)

    def _leaves_process_sound(self, outcome: Outcome) -> bool:
        return not isinstance(outcome, Failed) or outcome.code == "diverged"

    def _conclude(self, outcome: Outcome) -> Run:
        try:  # Damage that came while it trained would otherwise pass for a result, or for a divergence.
            for row, folder in self._in_use:
                require_whole(self._service, row, folder)
        except Damaged as damage:
            outcome = Failed(code="internal", message=str(damage))
        if isinstance(outcome, Succeeded):
            return self._journal.succeed(outcome)
        if isinstance(outcome, TrialEnded):
            trial = self._journal.end_trial(outcome.result)
            self._service.reconciler.nudge()
            return trial
        assert isinstance(outcome, Failed)
        if self._node and outcome.code == "internal":  # Most likely a broken connection.
            return self._interrupt("crash", outcome.message)
        return self._journal.fail(RunError(code=outcome.code, message=outcome.message), outcome.measurements)

    def _interrupt(self, cause: InterruptionCause, explanation: str) -> Run:
        return self._journal.interrupt(cause, explanation)

    def _explain(self, exited: Exited) -> str:
        return exited.explain()

    def _overflow(self, taken: int, allocation: Allocation, memory_bytes: int) -> Run:
        remedy = "Lower training.batch_size, or use a smaller network."
        return store_overflow(self._journal, taken, allocation, memory_bytes, remedy)

    def _tidy(self) -> None:
        remove_unused_folders(self._service.database, self._service.storage, self._job.id, self._job.attempt)


def store_overflow(
    journal: RunJournal, taken: int, allocation: Allocation, memory_bytes: int, remedy: str
) -> Run:
    """The run tries again with more room, unless it has had all that there is."""
    if max(taken, allocation.memory_bytes) >= memory_bytes:
        message = f"The run took more than its worker's {show_bytes(memory_bytes)} of memory. {remedy}"
        return journal.fail(RunError(code="out_of_memory", message=message), None)

    def ask_for_more(_: Session, run: Run) -> None:
        if allocation.gpus:
            run.gpu_host_memory_bytes = min(2 * taken, memory_bytes)
        else:
            run.cpu_memory_bytes = min(2 * taken, memory_bytes)

    journal.write(ask_for_more)
    return journal.interrupt(
        "crash", f"It was stopped at {show_bytes(taken)}, when its worker's memory ran out."
    )
