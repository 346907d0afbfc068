"""Tracks a run of PyTorch Lightning's trainer."""

import math
import sys
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch import Tensor

from normlab.tracking import TrackedRun, TrackingWarning, track

# The library has two names, and a trainer takes only callbacks from its own.
if not TYPE_CHECKING and ("pytorch_lightning" in sys.modules or find_spec("lightning") is None):
    from pytorch_lightning import Callback, LightningModule, Trainer
else:
    from lightning.pytorch import Callback, LightningModule, Trainer

__all__ = ["NormlabCallback"]


class NormlabCallback(Callback):
    """Reports whatever the module passes to `self.log`, its layers' statistics, a diagnosis and its weights.

    name, options: as for `normlab.track`. The parameters default to the module's `hparams`.
    diagnose: whether to diagnose the model when training ends, or the options of `normlab.diagnose` for that.
    save: whether to store the weights when training ends.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        diagnose: bool | dict[str, Any] = True,
        save: bool = True,
        **options: Any,
    ) -> None:
        self.run: TrackedRun | None = None
        """That of the latest `fit`, once it has begun to train."""
        self._options = {"name": name, **options}
        self._diagnose, self._save = diagnose, save
        self._logged: dict[str, Tensor] = {}
        self._step = 0

    def __getstate__(self) -> dict[str, Any]:
        """A run has threads, and stays in its process when Lightning spawns others."""
        return vars(self) | {"run": None}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        steps = trainer.estimated_stepping_batches
        defaults: dict[str, Any] = {
            "parameters": dict(module.hparams),
            "total_steps": steps if 0 < steps < math.inf else None,
        }
        self._logged, self._step = dict(trainer.callback_metrics), trainer.global_step
        self.run = track(module, **defaults | self._options)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step > self._step:  # Not while gradients accumulate.
            self._step = trainer.global_step
            self._log_news(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._log_news(trainer)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        # The epoch before is complete only now: the module's own hook ran after ours.
        self._log_news(trainer)

    def on_test_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._log_news(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert self.run is not None
        self._log_news(trainer)
        if self._save:
            self.run.save()
        if self._diagnose is not False and trainer.is_global_zero:
            self._try_to_diagnose(self.run, trainer)
        self.run.finish()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if self.run is not None:
            self.run.finish(exception)

    def _try_to_diagnose(self, run: TrackedRun, trainer: Trainer) -> None:
        """A module need not have a `forward` that takes its batches, and that must not fail its training."""
        options = self._diagnose if isinstance(self._diagnose, dict) else {}
        assert trainer.train_dataloader is not None
        val_loaders = trainer.val_dataloaders
        if isinstance(val_loaders, dict | list | tuple):
            val_loaders = next(iter(val_loaders.values() if isinstance(val_loaders, dict) else val_loaders))
        try:
            run.diagnose(trainer.train_dataloader, val_loaders, **options)
        except Exception as error:
            advice = "NormlabCallback takes such options as diagnose={...}, or diagnose=False."
            warnings.warn(f"The model was not diagnosed. {error}\n{advice}", TrackingWarning, stacklevel=1)

    def _log_news(self, trainer: Trainer) -> None:
        """Lightning keeps every metric's latest value. Comparing tensors would wait for the GPU."""
        if self.run is None:
            return
        latest = trainer.callback_metrics
        news = {
            name: value
            for name, value in latest.items()
            if value is not self._logged.get(name) and not {f"{name}_step", f"{name}_epoch"} & latest.keys()
        }
        self._logged = dict(latest)
        self.run.log(news, step=trainer.global_step)
