"""Stores what an attempt at a run reports."""

import itertools
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from sqlalchemy.orm import Session

from normlab.comparison.tuning.trials import TrialResult
from normlab.diagnosis import Measurements
from normlab.records import InterruptionCause, RunError, Series, StoredFile
from normlab.service import ingest
from normlab.service.context import Service
from normlab.service.queue import transitions, trials
from normlab.service.queue.leases import Lease
from normlab.service.store import checkpoints
from normlab.service.store.files import describe_files
from normlab.service.store.tables import ResumeState, Run
from normlab_workers import protocol
from normlab_workers.supervisor.journal import Journal


class RunJournal(Journal[Run]):
    def __init__(self, service: Service, lease: Lease[Run], out_of_time: threading.Event) -> None:
        super().__init__(service, lease, out_of_time)
        self._serials = itertools.count(1)
        self._first_progress: tuple[float, int] | None = None

    def record(self, *events: protocol.Report) -> None:
        """Any that hands over files comes after the notes."""
        if notes := [event for event in events if isinstance(event, protocol.Note)]:
            self.write(lambda session, run: self._keep_notes(session, run, notes))
        if self._out_of_time.is_set():
            return  # Storing large files could hold a cancelled run up for minutes.
        for event in events:
            if isinstance(event, protocol.CheckpointWritten):
                self._keep_checkpoint(event)
            elif isinstance(event, protocol.StateSaved):
                self._keep_state(event)

    def succeed(self, outcome: protocol.Succeeded) -> Run:
        def change(session: Session, run: Run) -> Run:
            ingest.succeed(
                session,
                run,
                outcome.results,
                outcome.confusion_matrix,
                outcome.evaluation,
                outcome.measurements,
                outcome.jackknife,
            )
            return run

        return self.write(change)

    def end_trial(self, result: TrialResult) -> Run:
        def change(session: Session, run: Run) -> Run:
            trials.end(session, run, result)
            return run

        return self.write(change)

    def fail(self, error: RunError, measurements: Measurements | None) -> Run:
        def change(session: Session, run: Run) -> Run:
            ingest.fail(session, run, error, measurements)
            return run

        return self.write(change)

    def interrupt(self, cause: InterruptionCause, explanation: str) -> Run:
        def change(session: Session, run: Run) -> Run:
            transitions.interrupt(session, run, cause, explanation)
            return run

        return self.write(change)

    def _keep_notes(self, session: Session, run: Run, notes: Sequence[protocol.Note]) -> None:
        ingest.record(session, run, *(note for note in notes if not isinstance(note, protocol.Progress)))
        if reports := [note for note in notes if isinstance(note, protocol.Progress)]:
            self._advance(session, run, _merged(reports))

    def _advance(self, session: Session, run: Run, progress: protocol.Progress) -> None:
        self._first_progress = self._first_progress or (time.monotonic(), progress.step)
        began, first_step = self._first_progress
        if progress.step > first_step:
            seconds_per_step = (time.monotonic() - began) / (progress.step - first_step)
            seconds_left = seconds_per_step * (run.total_steps - progress.step)
            progress = progress.model_copy(update={"seconds_left": seconds_left})
        ingest.record(session, run, progress)

    def _keep_checkpoint(self, written: protocol.CheckpointWritten) -> None:
        folder, files = self._store(written.folder)
        self.write(
            lambda session, run: ingest.keep_checkpoint(
                session,
                run,
                written.refs,
                step=written.step,
                scores=written.scores,
                folder=folder,
                files=files,
            )
        )

    def _keep_state(self, saved: protocol.StateSaved) -> None:
        folder, files = self._store(saved.folder)

        def change(session: Session, run: Run) -> None:
            checkpoints.add_state(
                session, ResumeState(run_id=run.id, step=saved.step, folder=folder, files=files)
            )
            if saved.step > (run.resumed_from_step or 0):
                run.crashes_in_a_row = 0

        self.write(change)
        self.patiently(self._remove_superseded_files)

    def _store(self, source: Path) -> tuple[str, list[StoredFile]]:
        files = describe_files(source)
        folder = checkpoints.attempt_folder(self._lease.job.id, self._lease.job.attempt, next(self._serials))
        self.patiently(lambda: self._service.storage.put(source, folder))
        return folder, files

    def _remove_superseded_files(self) -> None:
        database, storage = self._service.database, self._service.storage
        checkpoints.remove_unused_folders(database, storage, self._lease.job.id, self._lease.job.attempt)


def _merged(reports: Sequence[protocol.Progress]) -> protocol.Progress:
    series: dict[str, Series] = {}
    for report in reports:
        for name, points in report.series.items():
            joined = series.setdefault(name, Series(steps=[], values=[]))
            joined.steps.extend(points.steps)
            joined.values.extend(points.values)
    return protocol.Progress(step=max(report.step for report in reports), series=series)
