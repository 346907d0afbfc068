"""A rank other than the first. It takes the same steps, and reports and writes nothing."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from pydantic import BaseModel

from normlab_workers.protocol import Train
from normlab_workers.runtime.channel import Channel, Interrupted
from normlab_workers.runtime.devices import job_environment, rank_devices
from normlab_workers.runtime.failures import Diverged, is_out_of_memory
from normlab_workers.runtime.memory import keep_freed_pages
from normlab_workers.training.ranks.group import SeveralRanks
from normlab_workers.training.trainer import Trainer

OUT_OF_MEMORY_STATUS = 3


class Assignment(BaseModel):
    command: Train
    rank: int
    rendezvous: Path
    reference: bool


class Follower:
    """Its input has the assignment, and then one more line once the leader has finished too.

    If the input closes before that line, the leader has failed.
    """

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._ranks = SeveralRanks(assignment.rank, assignment.command.spec.resources.world_size)
        self._leader_finished = threading.Event()
        self._failing = threading.Lock()

    def run(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._train()
            self._leader_finished.wait()  # Until then it may have a use for this rank's sockets.
            self._ranks.disconnect()
        except BaseException as error:
            report = f"Rank {self._ranks.rank}: {traceback.format_exc()}\n"
            self._abort(OUT_OF_MEMORY_STATUS if is_out_of_memory(error) else 1, report)
        os._exit(0)

    def _train(self) -> None:
        command = self._assignment.command
        device = rank_devices(command)[self._ranks.rank]
        with job_environment(command.threads, device, self._assignment.reference):
            trainer = Trainer(command, Channel(lambda event: None), self._ranks)
            self._ranks.connect(command.node or self._assignment.rendezvous, device)
            with suppress(Interrupted, Diverged):
                trainer.run()

    def _listen(self) -> None:
        if sys.stdin.buffer.readline():
            self._leader_finished.set()
        else:
            self._abort(0)

    def _abort(self, status: int, report: str = "") -> NoReturn:
        with self._failing:  # One thread's abort makes the other fail too, and only the first is the cause.
            try:
                print(report, end="", file=sys.stderr, flush=True)
                self._ranks.abort()
            finally:
                os._exit(status)


if __name__ == "__main__":
    keep_freed_pages()
    Follower(Assignment.model_validate_json(sys.stdin.buffer.readline())).run()
