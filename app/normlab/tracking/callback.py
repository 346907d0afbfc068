"""What the callbacks for Lightning and for Hugging Face's Trainer share. Tracking never ends a training."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from normlab.errors import NormlabError
from normlab.tracking.run import TrackedRun
from normlab.tracking.start import track
from normlab.tracking.warning import TrackingWarning

Loaders = tuple[Iterable[Any], Iterable[Any] | None]


class TrainerTracking:
    def __init__(
        self,
        name: str | None = None,
        *,
        diagnose: bool | dict[str, Any] = True,
        save: bool = True,
        **options: Any,
    ) -> None:
        inspect.signature(track).bind(
            nn.Module(), name, **options
        )  # A misspelt option fails before training.
        self.run: TrackedRun | None = None
        """That of the latest training, once it has begun."""
        self._options = {"name": name, **options}
        self._diagnose, self._save = diagnose, save
        self._unloggable: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """A run has threads, and stays in its process when a trainer spawns others."""
        return vars(self) | {"run": None}

    def _start(self, model: nn.Module, defaults: Callable[[], dict[str, Any]]) -> None:
        self.run = None
        with _warning_instead("This training is not tracked."):
            options = defaults() | self._options
            try:
                self.run = track(model, **options)
            except NormlabError as refusal:
                options["offline"] = True
                self.run = track(model, **options)
                _warn(f"{refusal} Training goes on, and its records wait for `normlab sync`.")

    def _log(self, values: Mapping[str, Any], step: int) -> None:
        if self.run is None:
            return
        values = {name: value for name, value in values.items() if name not in self._unloggable}
        try:
            self.run.log(values, step=step)
        except TrackingWarning:
            raise
        except Exception:
            for name, value in values.items():
                self._unloggable.add(name)
                with _warning_instead(f"{name!r:.60} is not logged."):
                    self.run.log({name: value}, step=step)
                    self._unloggable.remove(name)

    def _end(self, loaders: Callable[[], Loaders] | None) -> None:
        """Without `loaders`, as on any rank but the first, the model is not diagnosed."""
        if self.run is None:
            return
        if self._save:
            with _warning_instead("The weights were not saved."):
                self.run.save()
        if self._diagnose is not False and loaders is not None:
            advice = (
                "NormlabCallback takes the options of normlab.diagnose as diagnose={...}, or diagnose=False."
            )
            with _warning_instead("The model was not diagnosed.", advice):
                self.run.diagnose(*loaders(), **self._diagnose if isinstance(self._diagnose, dict) else {})
        self._finish()

    def _finish(self, error: BaseException | None = None) -> None:
        if self.run is not None:
            with _warning_instead("The run's end was not reported."):
                self.run.finish(error)


@contextmanager
def _warning_instead(consequence: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except TrackingWarning:  # The user has turned these into errors.
        raise
    except Exception as error:
        _warn(f"{consequence} {error}\n{advice}".strip())


def _warn(message: str) -> None:
    warnings.warn(message, TrackingWarning, stacklevel=1)
