"""Tracks a run of PyTorch Lightning's trainer."""

import math
import sys
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch import Tensor

from normlab.tracking.callback import Loaders, TrainerTracking

# The library has two names, and a trainer takes only callbacks from its own.
if not TYPE_CHECKING and ("pytorch_lightning" in sys.modules or find_spec("lightning") is None):
    from pytorch_lightning import Callback, LightningModule, Trainer
else:
    from lightning.pytorch import Callback, LightningModule, Trainer

__all__ = ["NormlabCallback"]


class NormlabCallback(TrainerTracking, Callback):
    """Reports whatever the module passes to `self.log`, its layers' statistics, a diagnosis and its weights.

    name, options: as for `normlab.track`. The parameters default to the module's `hparams`.
    diagnose: whether to diagnose the model when training ends, or the options of `normlab.diagnose` for that.
    save: whether to store the weights when training ends.
    """

    _logged: dict[str, Tensor]
    _step: int

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Last, since a callback that averages weights puts them into the module when training ends.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda each: each is self)  # type: ignore[attr-defined]
        self._logged, self._step = dict(trainer.callback_metrics), trainer.global_step
        self._start(module, partial(_defaults, trainer, module))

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
        self._log_news(trainer)
        self._end(partial(_loaders, trainer) if trainer.is_global_zero else None)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        # Lightning answers SIGTERM with a SystemExit whose code is that of success.
        is_terminated = trainer.received_sigterm and isinstance(exception, SystemExit)
        self._finish(SystemExit("It was stopped by SIGTERM.") if is_terminated else exception)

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
        self._log(news, trainer.global_step)


def _defaults(trainer: Trainer, module: LightningModule) -> dict[str, Any]:
    steps = trainer.estimated_stepping_batches
    return {"parameters": dict(module.hparams), "total_steps": steps if 0 < steps < math.inf else None}


def _loaders(trainer: Trainer) -> Loaders:
    assert trainer.train_dataloader is not None
    val = trainer.val_dataloaders
    if isinstance(val, dict | list | tuple):
        val = next(iter(val.values() if isinstance(val, dict) else val), None)
    return trainer.train_dataloader, val
