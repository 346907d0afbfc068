"""The run that `normlab.track` returns."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, SupportsFloat

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from normlab.client.connection import Connection
from normlab.client.redaction import Redactor
from normlab.client.spool import Header, Spool
from normlab.diagnosis import Finding
from normlab.diagnosis.library import diagnose
from normlab.diagnosis.measuring.norms import find_norms
from normlab.diagnosis.report.report import Report
from normlab.errors import Invalid
from normlab.schema.events import Diagnosed, Noticed, TrackingRequest
from normlab.schema.tags import Name
from normlab.tracking import surroundings
from normlab.tracking.exits import ScriptExit
from normlab.tracking.history import History
from normlab.tracking.host_copies import HostCopies
from normlab.tracking.outbox import Outbox, logger
from normlab.tracking.readings import Readings
from normlab.tracking.requests import checked_step, checked_value, describe_ending, describe_start
from normlab.tracking.warning import is_library, warn
from normlab.tracking.watcher import Watcher

_SERIES_NAME: TypeAdapter[str] = TypeAdapter(Name)


class TrackedRun:
    """On any rank but the first, `log`, `save` and `finish` do nothing."""

    def __init__(
        self,
        model: nn.Module,
        request: TrackingRequest,
        folder: Path,
        connect: Callable[[], Connection] | None,
        redactor: Redactor,
    ) -> None:
        self.findings: list[Finding] = []
        """What it has noticed in training so far."""
        self.parameters: dict[str, Any] = request.parameters | surroundings.queued_parameters()
        """Those given to `track` and, on a worker, the swept, tuned and set ones."""
        self.seed = int(os.environ.get("NORMLAB_SEED", request.seed))
        self.dataset_dir = Path(given) if (given := os.environ.get("NORMLAB_DATASET_DIR")) else None
        """On a worker, the folder of the dataset that the run has asked for."""
        self._model, self._folder, self._connect = model, folder, connect
        self._header, self._last_serial, self._redactor = Header(request=request), 0, redactor
        self._current_diagnosis: Diagnosed | None = None
        """The last one, for as long as the weights are known to be those that it measured."""
        self._service_url: str | None = None
        self._logged_step = 0
        self._steps_since_log = 0
        self._last_steps: dict[str, int] = {}
        self._warned = 0
        self._copies = HostCopies()
        self._is_reporting = surroundings.rank() == 0
        self._is_running = self._is_watching = False
        if not self._is_reporting:
            return

        self._outbox = self._open_outbox()
        self._outbox.add_event(
            partial(describe_start, next(model.parameters(), torch.empty(0)).device, redactor)
        )
        norms = find_norms(model)
        self._history = History(norms, self._copies, self._outbox, request.total_steps, self._notice)
        self._readings = Readings(model, norms, self._copies, self._outbox, self._notice)
        self._watcher = Watcher(model, norms, self._after_optimizer_step, self._notice)
        self._is_running = self._is_watching = True
        self._exit: ScriptExit | None = ScriptExit(is_library)
        atexit.register(self._finish_at_exit)
        self._watch(self._record, 0)

    @property
    def id(self) -> int | None:
        """None until the service has been reached, and on any rank but the first."""
        return (surroundings.queued_run_id() or self._outbox.run_id) if self._is_reporting else None

    @property
    def url(self) -> str | None:
        """Of its page on the dashboard."""
        service = self._service_url or os.environ.get("NORMLAB_URL")
        return f"{service}/runs/{self.id}" if service and self.id is not None else None

    @property
    def output_dir(self) -> Path:
        """On a worker, the folder that is kept and that a restart finds again. Elsewhere, `outputs`."""
        return surroundings.output_dir()

    @property
    def step(self) -> int:
        """The highest step that was logged, plus the optimizer's steps since."""
        return self._logged_step + self._steps_since_log

    def log(self, values: Mapping[str, SupportsFloat | Tensor], step: int | None = None) -> None:
        """Adds a point to each series. A second value at the same step replaces the first.

        Pass tensors as they are: `.item()` would wait for the GPU, and this does not.
        Without `step`, it is the run's `step`, or the next at which none of these series has a point.
        """
        if not self._is_wanted():
            return
        if not isinstance(values, Mapping):
            raise Invalid.at("values", 'must map names to numbers, as in run.log({"loss": loss}, step=1)')
        points = [(self._checked_name(name), checked_value(name, value)) for name, value in values.items()]
        if step is None:
            step = max([self.step, *(self._last_steps[name] + 1 for name, _ in points)])
        step = checked_step(step)

        with self._reporting() as outbox:
            for name, value in points:
                self._last_steps[name] = step
                if isinstance(value, Tensor):
                    self._copies.request(value, partial(self._add_point, name, step))
                else:
                    self._add_point(name, step, value)
            outbox.reach(step)
        if step >= self._logged_step:
            self._logged_step, self._steps_since_log = step, 0
        self._watch(self._after_log, self.step)

    def log_image(self, name: str, image: Any, step: int | None = None) -> None:
        """Saves a tensor, an array or a PIL image under `output_dir`. A worker's run shows it on its page.

        Channels may come first or last. Values that are not bytes, and leave 0 to 1, are scaled to fit.
        """
        if self._is_wanted():
            surroundings.save_image(name, image, checked_step(self.step if step is None else step))

    def diagnose(
        self, train_loader: Iterable[Any], val_loader: Iterable[Any] | None = None, **options: Any
    ) -> Report:
        """`normlab.diagnose` on the model, with what training showed. It replaces the run's last report."""
        if self._is_running:
            self._readings.pause()
        report = diagnose(self._model, train_loader, val_loader, **options)
        if self._is_wanted():
            step = report.diagnosis.step = self._settled_step()
            event = Diagnosed(diagnosis=report.diagnosis, measurements=report.measurements)
            with self._reporting() as outbox:
                outbox.reach(step)
                outbox.add_event(event.model_copy)
            self._current_diagnosis = event if self._watcher.has_optimizer() else None
            self._watch(self._conclude, step)
        report.diagnosis = report.diagnosis.after(self.findings)
        return report

    def save(self, ref: Literal["last", "best"] = "last") -> None:
        """Stores the model's state dict as this checkpoint, in place of the one before.

        It waits for the disk, as `torch.save` does, and never for the service.
        """
        if ref not in ("last", "best"):
            raise Invalid.at("ref", 'must be "last" or "best". It names a checkpoint, and is not a path.')
        if not self._is_wanted():
            return
        # Copies, because safetensors refuses tied weights and channels-last ones.
        tensors = {
            name: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, value in self._model.state_dict().items()
            if isinstance(value, Tensor)
        }
        with self._reporting() as outbox:
            outbox.spool.add_weights(ref, self._settled_step(), partial(safetensors.torch.save_file, tensors))

    def finish(self, error: BaseException | None = None) -> None:
        """Ends the run: as failed with `error`, or as cancelled if that is a KeyboardInterrupt."""
        if not self._is_running:
            return
        self._is_running, self._exit = False, None
        atexit.unregister(self._finish_at_exit)
        self._stop_hooks()
        step = self._settled_step()
        try:
            self._watch(self._conclude, step)
        finally:
            self._is_watching = False
            self._outbox.reach(step)
            if (event := self._current_diagnosis) and event.diagnosis.step != step:  # Only `log` moved on.
                diagnosis = event.diagnosis.model_copy(update={"step": step})
                self._outbox.add_event(partial(event.model_copy, update={"diagnosis": diagnosis}))
            self._outbox.add_event(partial(describe_ending, error, datetime.now(UTC), self._redactor))
            self._close_outbox()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.finish(error)

    def __repr__(self) -> str:
        return f"TrackedRun(id={self.id}, name={self._header.request.name!r}, url={self.url!r})"

    def _finish_at_exit(self) -> None:
        assert self._exit is not None
        self.finish(self._exit.error())

    def _add_point(self, name: str, step: int, value: float | Tensor) -> None:
        self._outbox.add_point(name, step, number := float(value))
        if self._is_watching and self._readings.is_the_loss(name):
            self._readings.add_loss(step, number)

    def _stop_hooks(self) -> None:
        self._watcher.stop()
        self._readings.pause()

    def _is_wanted(self) -> bool:
        return self._is_reporting and not self._outbox.is_deleted

    def _settled_step(self) -> int:
        """A loop that logs before its optimizer steps seems to be one step further than it is."""
        return self._logged_step if self._logged_step and self._steps_since_log == 1 else self.step

    def _checked_name(self, name: str) -> str:
        if name not in self._last_steps:
            try:
                name = self._redactor.text(_SERIES_NAME.validate_python(name))
            except ValidationError as error:
                raise Invalid.at(f"The name {name!r:.60}", error.errors()[0]["msg"]) from None
            self._last_steps.setdefault(name, -1)
        return name

    def _open_outbox(self) -> Outbox:
        connection = self._connect() if self._connect else None
        self._service_url = connection.url if connection else None
        spool = Spool(self._folder, self._header, self._last_serial)
        outbox = Outbox(spool, connection, self._header.request.total_steps)
        if outage := outbox.open():
            warn(f"{outage} Training goes on, and its records wait in {self._folder}.")
        return outbox

    def _close_outbox(self) -> None:
        if not self._outbox.close() and surroundings.queued_run_id() is None:
            logger.warning(
                "normlab: this run's records wait on disk. Send them with: normlab sync %s", self._folder
            )
        spool = self._outbox.spool
        self._header, self._last_serial = spool.header or self._header, spool.last_serial

    @contextmanager
    def _reporting(self) -> Iterator[Outbox]:
        """After the run has ended, as for a test score, each call opens an outbox and waits for it."""
        if self._is_running:
            yield self._outbox
            self._copies.collect()
            return
        self._outbox = self._open_outbox()
        try:
            yield self._outbox
            self._copies.collect(wait=True)
        finally:
            self._close_outbox()

    def _watch(self, look: Callable[[int], None], step: int) -> None:
        """Looks at the model, which may be of any kind. If that fails, training must not."""
        if not self._is_watching or (
            torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        ):
            return
        try:
            look(step)
            self._copies.collect()
        except Exception as error:
            self._is_watching = False
            self._stop_hooks()
            warn(f"The model's layers are no longer watched, after {type(error).__name__}: {error}")
        while self._warned < len(self.findings):
            finding, self._warned = self.findings[self._warned], self._warned + 1
            warn(f"{finding.code}: {finding.message}")

    def _after_optimizer_step(self) -> None:
        self._steps_since_log, self._current_diagnosis = self._steps_since_log + 1, None
        self._watch(self._judge_step, self.step)

    def _judge_step(self, step: int) -> None:
        self._watcher.has_new_calls()
        self._history.check_finite(step)
        self._watcher.judge_calls(step)
        self._watcher.judge_step(step)
        self._readings.after_step(step)

    def _after_log(self, step: int) -> None:
        if self._watcher.has_new_calls():
            self._history.check_finite(step)
        self._watcher.judge_calls(step)
        self._history.record_if_due(step)

    def _record(self, step: int) -> None:
        self._history.check_finite(step)
        self._history.record(step)

    def _conclude(self, step: int) -> None:
        self._watcher.judge_calls(step)
        self._watcher.judge_passes(step)
        self._record(step)
        self._copies.collect(wait=True)
        self._readings.conclude()

    def _notice(self, finding: Finding) -> None:
        if all(finding.code != earlier.code for earlier in self.findings):
            self.findings.append(finding)
            self._outbox.add_event(partial(Noticed, finding=finding))
