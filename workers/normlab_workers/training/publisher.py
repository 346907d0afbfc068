"""Writes a run's files, and hands each folder to the supervisor once it is complete."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from normlab.records import CheckpointRef
from normlab.spec.tasks import TASKS
from normlab_workers.models.export import Exporter, exporter_for
from normlab_workers.models.files import new_folder
from normlab_workers.models.weights import Checkpoint, write_description, write_weights
from normlab_workers.protocol import CheckpointWritten, StateSaved, Train
from normlab_workers.runtime.channel import Channel
from normlab_workers.runtime.failures import is_disk_full
from normlab_workers.training.setup import Setup
from normlab_workers.training.state import State, write_state

Checkpoints = Mapping[CheckpointRef, Checkpoint]

DISK_RETRY_SECONDS = 1.0


class Publisher:
    def __init__(self, command: Train, setup: Setup, channel: Channel) -> None:
        self._command, self._channel = command, channel
        self._plan, self._manifest = setup.plan, setup.dataset.manifest
        self._published: dict[CheckpointRef, int] = {}
        self._disk_is_full = False

    def save(self, checkpoints: Checkpoints, state: State | None = None) -> None:
        """Weights alone, while the run trains or when it ends early. A full disk costs only this save."""
        changed = {ref: new for ref, new in checkpoints.items() if self._published.get(ref) != new.step}
        with self._unless_disk_is_full(
            "Nothing is saved until there is room; what was saved before is kept."
        ):
            for refs, checkpoint in _distinct(changed):
                self._write(refs, checkpoint, None)
            if state is not None:
                with new_folder(self._command.work_folder, "state") as folder:
                    write_state(folder, state)
                self._channel.send(StateSaved(step=state.position.step, folder=folder))

    def export(self, checkpoints: Checkpoints) -> None:
        """Every format, at the run's end. On a full disk it waits for room, or for a request to stop."""
        exporter = exporter_for(self._command.spec.network, self._plan, self._manifest)
        self._disk_is_full = False
        for refs, checkpoint in _distinct(checkpoints):
            while True:
                self._channel.check_stop()
                with self._unless_disk_is_full(
                    "The run has finished, and writes its model once there is room."
                ):
                    self._write(refs, checkpoint, exporter)
                    break
                time.sleep(DISK_RETRY_SECONDS)

    def _write(self, refs: list[CheckpointRef], checkpoint: Checkpoint, exporter: Exporter | None) -> None:
        spec = self._command.spec
        with new_folder(self._command.work_folder, refs[0]) as folder:
            write_weights(
                folder / "model.safetensors", checkpoint, spec, self._manifest, self._command.architecture
            )
            write_description(folder / "model.json", self._manifest, checkpoint.scores.thresholds)
            if exporter is not None:
                exporter.load(checkpoint.weights)
                (folder / "model.pt2").write_bytes(exporter.archive())
                if spec.checkpoints.onnx:
                    output = TASKS[self._manifest.task].output_name
                    (folder / "model.onnx").write_bytes(exporter.onnx(output))
        written = CheckpointWritten(refs=refs, step=checkpoint.step, scores=checkpoint.scores, folder=folder)
        self._channel.send(written)
        self._published.update(dict.fromkeys(refs, checkpoint.step))

    @contextmanager
    def _unless_disk_is_full(self, consequence: str) -> Iterator[None]:
        was_full, self._disk_is_full = self._disk_is_full, False
        try:
            yield
        except Exception as error:
            if not is_disk_full(error):
                raise
            self._disk_is_full = True
            if not was_full:
                self._channel.log(f"The worker's disk is full. {consequence}")


def _distinct(checkpoints: Checkpoints) -> list[tuple[list[CheckpointRef], Checkpoint]]:
    """Where the last step is also the best, one folder serves both."""
    best, last = checkpoints.get("best"), checkpoints.get("last")
    if best is None or last is None or best.step != last.step:
        return [([ref], checkpoint) for ref, checkpoint in checkpoints.items()]
    others = dict(checkpoints)
    del others["best"], others["last"]
    return [(["best", "last"], best), *_distinct(others)]
