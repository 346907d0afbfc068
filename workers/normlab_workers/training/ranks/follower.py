"""A rank other than the first. It takes the same steps, and reports and writes nothing."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from normlab_workers.protocol import Train
from normlab_workers.runtime.channel import Channel, Interrupted
from normlab_workers.runtime.devices import rank_devices, run_environment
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


def follow(assignment: Assignment) -> None:
    command = assignment.command
    ranks = SeveralRanks(assignment.rank, command.spec.resources.ranks)
    device = rank_devices(command)[ranks.rank]
    with run_environment(command, device, assignment.reference):
        trainer = Trainer(command, Channel(lambda event: None), ranks)
        ranks.connect(assignment.rendezvous, device)
        with suppress(Interrupted, Diverged):
            trainer.run(save=lambda snapshot: None)


def exit_with_leader() -> None:
    sys.stdin.buffer.read()
    os._exit(0)


def main() -> None:
    assignment = Assignment.model_validate_json(sys.stdin.buffer.readline())
    # This thread also keeps a finished rank alive, until the leader has no more use for its sockets.
    threading.Thread(target=exit_with_leader).start()
    keep_freed_pages()
    try:
        follow(assignment)
    except BaseException as error:
        print(f"Rank {assignment.rank}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        os._exit(OUT_OF_MEMORY_STATUS if is_out_of_memory(error) else 1)


if __name__ == "__main__":
    main()
