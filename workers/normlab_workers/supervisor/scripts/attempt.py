"""An attempt at a run of a user's own script."""

import logging
import re
import shutil
import signal
import socket
import threading
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

from sqlalchemy import insert
from sqlalchemy.orm import Session

from normlab.records import InterruptionCause, RunError
from normlab.schema.events import LONGEST_REASON, MOST_REASONS
from normlab.service.accounts import issue_script_token
from normlab.service.context import Service
from normlab.service.integrity import Damaged, whole_folder
from normlab.service.queue import transitions, trials
from normlab.service.queue.leases import LeaseLost
from normlab.service.scripts.trials import result_of, should_prune
from normlab.service.store import logs
from normlab.service.store.checkpoints import remove_unused_folders
from normlab.service.store.columns import now
from normlab.service.store.tables import Code, Dataset, LogLine, Run
from normlab.service.tracked.reports import note_end_of_script
from normlab.spec.script import ScriptSpec
from normlab.version import __version__
from normlab_workers.protocol import NodeOrders
from normlab_workers.supervisor.attempt import LeasedAttempt
from normlab_workers.supervisor.capacity import Allocation
from normlab_workers.supervisor.hosts import Host
from normlab_workers.supervisor.journal import Abandoned
from normlab_workers.supervisor.memory import MemoryGuard, Usage
from normlab_workers.supervisor.nodes.journals import journal_for
from normlab_workers.supervisor.nodes.node import Node
from normlab_workers.supervisor.run_attempt import store_overflow
from normlab_workers.supervisor.run_journal import RunJournal
from normlab_workers.supervisor.scripts import environments
from normlab_workers.supervisor.scripts.isolation import Sandbox
from normlab_workers.supervisor.scripts.outputs import Outputs
from normlab_workers.supervisor.scripts.process import ScriptProcess
from normlab_workers.supervisor.scripts.records import Records
from normlab_workers.supervisor.scripts.variables import (
    base_variables,
    peer_variables,
    run_variables,
    under_torchrun,
)
from normlab_workers.supervisor.scripts.workspace import Workspace, new_workspace

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.2
LONGEST_QUOTE = 2000
TORCHRUNS_LINE = re.compile(r"\[?[WE][0-9]{3,4} [0-9:.]+ ")


class CannotRun(Exception):
    pass


class Cut(Exception):
    """The command did not end by itself."""

    def __init__(self, process: ScriptProcess, usage: Usage) -> None:
        self.process, self.usage = process, usage


class ScriptAttempt(LeasedAttempt[Run]):
    _journal: RunJournal
    _space: Workspace
    _allocation: Allocation

    def __init__(
        self,
        service: Service,
        run: Run,
        worker_stopping: threading.Event,
        sandbox: Sandbox,
        guard: MemoryGuard,
        node: Node | None,
    ) -> None:
        super().__init__(service, run, worker_stopping, node)
        self._journal = journal_for(service, self._lease, self._watch, node)
        self._sandbox, self._guard = sandbox, guard
        self._spec = ScriptSpec.model_validate(run.spec)
        self._token = self._key = ""
        self._is_pruned, self._judged_step = False, 0

    def _work(self, host: Host, allocation: Allocation, scratch: Path) -> Run:
        self._allocation = allocation
        try:
            with new_workspace(self._sandbox.root, as_other_user=self._sandbox.isolates) as self._space:
                return self._conclude(self._run_script())
        except LeaseLost:
            raise
        except Cut as cut:
            return self._after_cut(cut.process, cut.usage)
        except environments.CannotInstall as error:
            return self._conclude(RunError(code="install_failed", message=str(error)))
        except (CannotRun, Damaged) as error:
            return self._conclude(RunError(code="internal", message=str(error)))
        except Abandoned:
            return self._hand_back()
        except Exception as error:
            logger.exception("%s could not be supervised", self._job.log_label)
            return self._interrupt("crash", f"The worker met {type(error).__name__}: {error}")

    def _run_script(self) -> RunError | None:
        space, run = self._space, self._job
        self._fetch(*self._journal.write(self._begin))
        (outputs := Outputs(self._service, self._journal, run, space)).restore()
        records = Records(self._service, self._journal, run, self._key, space)

        def tick(process: ScriptProcess) -> None:
            if self._is_following:
                return
            records.keep_new()
            if run.trial is not None and self._journal.patiently(self._is_hopeless):
                self._is_pruned = True
                process.kill()
            outputs.keep_if_due()

        with environments.provide(space, self._spec.script, run.owner, self._install, self._wait) as venv:
            if not self._is_following:
                self._journal.write(partial(_note_versions, environments.installed_versions(venv)))
            command = self._spec.arguments(output=str(space.output), dataset=str(space.dataset))
            if self._spec.resources.nodes:
                command = under_torchrun(self._spec, self._orders, command)
            try:
                process = self._execute(command, self._variables(venv), tick)
            except Cut:
                self._collect(records, outputs)
                raise
        self._collect(records, outputs)
        if process.status == 0:
            return None
        own = (line.strip() for line in reversed(process.last_lines) if not TORCHRUNS_LINE.match(line))
        last = next(filter(None, own), None)
        said = f" Its last line: {self._without_token(last)[:LONGEST_QUOTE]}" if last else ""
        return RunError(code="crashed", message=f"The script exited with status {process.status}.{said}")

    def _is_hopeless(self) -> bool:
        with self._service.database.reading() as session:
            trial = session.get(Run, self._job.id)
            if trial is None or trial.step == self._judged_step:
                return False
            self._judged_step = trial.step
            return should_prune(session, trial)

    def _begin(self, session: Session, run: Run) -> tuple[Code, Dataset | None]:
        assert run.script is not None
        assert run.tracking is not None
        self._key = run.tracking.key
        inputs = session.get_one(Code, run.script.code_hash), session.get(Dataset, run.dataset or "")
        if self._is_following:
            return inputs
        self._token = issue_script_token(run)
        run.device = ",".join(f"cuda:{gpu}" for gpu in self._allocation.gpus) or "cpu"
        if run.interruptions:
            run.interruptions[-1].resumed_at = now()
            logs.write(session, run.id, f"Attempt {run.attempt} starts the script again, on {run.worker}.")
        return inputs

    @cached_property
    def _orders(self) -> NodeOrders:
        if self._node:
            return self._node.orders
        with socket.create_server(("127.0.0.1", 0)) as free:
            return NodeOrders(
                rank=0, interface="lo", store_host="127.0.0.1", store_port=free.getsockname()[1]
            )

    def _fetch(self, code: Code, dataset: Dataset | None) -> None:
        space = self._space
        (download := space.folder / "download").mkdir(0o700)
        if not self._journal.patiently(
            lambda: self._service.storage.get_whole(code.folder, code.file, download)
        ):
            raise CannotRun("Its code is missing from storage or damaged. Submit the same folder again.")
        with zipfile.ZipFile(download / code.file.name) as archive:
            for entry in archive.infolist():
                is_program = entry.is_dir() or entry.external_attr >> 16 & 0o100
                Path(archive.extract(entry, space.code)).chmod(0o755 if is_program else 0o644)
        if dataset is not None:
            self._journal.patiently(
                lambda: shutil.copytree(
                    whole_folder(self._service, dataset), space.dataset, dirs_exist_ok=True
                )
            )
            space.dataset.chmod(0o700)
        space.give(*space.own_folders)

    def _variables(self, venv: Path | None) -> dict[str, str]:
        assert self._job.threads is not None, "a claim settles the threads"
        return {
            **base_variables(self._space, venv),
            **run_variables(self._space, self._spec, self._allocation, self._job.threads),
            **(peer_variables(self._orders) if self._spec.resources.nodes else {}),
            "NORMLAB_RUN_ID": str(self._job.id),
            "NORMLAB_RUN_KEY": self._key,
            "NORMLAB_ATTEMPT": str(self._job.attempt),
            "NORMLAB_TOKEN": self._token,
        }

    def _install(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        if (process := self._execute(command, variables, lambda _: None)).status != 0:
            said = "\n".join(process.last_lines)[-LONGEST_QUOTE:]
            raise environments.CannotInstall(f"uv could not build its environment:\n{said}")

    def _wait(self) -> None:
        if self._watch.out_of_time.wait(TICK_SECONDS) or self._watch.reason:
            raise Abandoned

    def _execute(
        self, command: Sequence[str], variables: Mapping[str, str], tick: Callable[[ScriptProcess], None]
    ) -> ScriptProcess:
        """Returns once the command has ended by itself, with an exit status."""
        if self._watch.reason:
            raise Abandoned
        process = ScriptProcess(self._space, command, variables, self._watch.lease_end)
        try:
            with (
                self._guard.watching(process, self._allocation.memory_bytes) as usage,
                self._watch.steering(process),
            ):
                while not process.ended.wait(TICK_SECONDS):
                    self._log(process)
                    tick(process)
        except BaseException:
            process.kill()
            process.ended.wait()
            raise
        self._log(process)
        if process.was_stopped or process.status is None or process.status < 0:
            raise Cut(process, usage)
        return process

    def _log(self, process: ScriptProcess) -> None:
        source = f"[node {self._orders.rank}] " if self._is_following else ""
        lines = [self._without_token(process.lines.popleft()) for _ in range(len(process.lines))]
        if rows := [{"run_id": self._job.id, "message": source + line} for line in lines]:
            self._journal.write(lambda session, _: session.execute(insert(LogLine), rows))

    def _without_token(self, text: str) -> str:
        """Everyone can read the log."""
        return text.replace(self._token, "[hidden]") if self._token else text

    def _collect(self, records: Records, outputs: Outputs) -> None:
        def note_missing(session: Session, run: Run) -> None:
            run.missing = [reason[:LONGEST_REASON] for reason in records.left_out][:MOST_REASONS]
            for reason in outputs.left_out[:MOST_REASONS]:
                logs.write(session, run.id, reason)

        if self._is_following:
            return
        while records.keep_new():
            pass
        outputs.keep(is_final=True)
        self._journal.write(note_missing)

    def _after_cut(self, process: ScriptProcess, usage: Usage) -> Run:
        if self._is_pruned:
            return self._conclude(None)
        if usage.was_killed:
            return store_overflow(
                self._journal, usage.taken, self._allocation, usage.limit, "Make it take less."
            )
        if self._watch.reason:
            return self._hand_back()
        if process.status is None:
            return self._interrupt(
                "worker_lost", "Its worker could not renew its lease in time, and stopped it."
            )
        return self._interrupt("crash", f"The script died of a signal: {signal.strsignal(-process.status)}.")

    def _conclude(self, error: RunError | None) -> Run:
        def change(session: Session, run: Run) -> Run:
            note_end_of_script(run)
            if run.trial is not None:
                trials.end(session, run, result_of(session, run, is_pruned=self._is_pruned))
            else:
                transitions.succeed(session, run)
            return run

        if error is not None:
            run = self._journal.fail(error, None)
        else:
            run = self._job if self._is_following else self._journal.write(change)
        self._service.reconciler.nudge()
        return run

    def _interrupt(self, cause: InterruptionCause, explanation: str) -> Run:
        def forgive_earlier_crashes(_: Session, run: Run) -> None:
            if run.step > max((each.step for each in run.interruptions), default=0):
                run.crashes_in_a_row = 0

        if not self._is_following:
            self._journal.write(forgive_earlier_crashes)
        return self._journal.interrupt(cause, explanation)

    def _tidy(self) -> None:
        remove_unused_folders(self._service.database, self._service.storage, self._job.id, self._job.attempt)


def _note_versions(versions: dict[str, str], _: Session, run: Run) -> None:
    run.versions = versions | {"normlab": __version__}
