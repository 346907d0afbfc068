"""Tracks a run of Hugging Face's `Trainer`."""

import dataclasses
import re
from functools import partial
from typing import Any

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from normlab.tracking.callback import TrainerTracking

__all__ = ["NormlabCallback"]

_ALWAYS_STATED = {"learning_rate", "per_device_train_batch_size", "seed"}
# They say where results go and how often, and would make each seed a variant of its own.
_BOOKKEEPING = re.compile(
    r"(hub|logging|log|save|eval|push_to|report|trackio|dataloader|do)_.*|.*_dir"
    r"|run_name|project|data_seed|disable_tqdm|local_rank|resume_from_checkpoint"
)
# The mean over the whole training, and speeds.
_TOTALS = re.compile(r"train_loss|total_flos|.*_(runtime|per_second|preparation_time)")


class NormlabCallback(TrainerTracking, TrainerCallback):
    """Reports what the Trainer logs, its model's layers, a diagnosis and the weights.

    name, options: as for `normlab.track`. The parameters default to the model's configuration and the
        training arguments, as far as they differ from their defaults.
    diagnose: whether to diagnose the model when training ends, or the options of `normlab.diagnose` for that.
    save: whether to store the weights when training ends.
    """

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        # The Trainer tells no callback of an exception.
        self._finish(RuntimeError("The Trainer began again before this training had ended."))
        self._start(parts["model"], partial(_defaults, args, state, parts["model"]))
        self._log({}, state.global_step)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        logs = parts["logs"].items()
        numbers = {
            name: value
            for name, value in logs
            if isinstance(value, int | float) and not _TOTALS.fullmatch(name)
        }
        self._log({_series_name(name): value for name, value in numbers.items()}, state.global_step)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        loaders = parts["train_dataloader"], parts["eval_dataloader"]
        self._end((lambda: loaders) if state.is_world_process_zero else None)


def _defaults(args: TrainingArguments, state: TrainerState, model: nn.Module) -> dict[str, Any]:
    stated = args.to_dict()  # type: ignore[no-untyped-call]
    parameters = {
        field.name: stated[field.name]
        for field in dataclasses.fields(args)
        if field.name in stated and _shapes_training(field, getattr(args, field.name))
    }
    if (config := getattr(model, "config", None)) is not None and hasattr(config, "to_diff_dict"):
        parameters["model"] = config.to_diff_dict()
        parameters["model"].pop("transformers_version", None)
    defaults: dict[str, Any] = {"parameters": parameters, "total_steps": state.max_steps or None}
    if best := args.metric_for_best_model:
        defaults |= {
            "rank_by": f"eval/{best.removeprefix('eval_')}",
            "higher_is_better": args.greater_is_better,
        }
    return defaults


def _shapes_training(field: dataclasses.Field[Any], value: object) -> bool:
    default = None if field.default is dataclasses.MISSING else field.default
    is_changed = value != default and (value or default) and not dataclasses.is_dataclass(value)
    return field.name in _ALWAYS_STATED or (bool(is_changed) and not _BOOKKEEPING.fullmatch(field.name))


def _series_name(name: str) -> str:
    split, _, rest = name.partition("_")
    return f"{split}/{rest}" if split in ("eval", "test") else f"train/{name}"
