"""How to call a model on a batch, and where its labels and predictions are, in the usual conventions."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normlab.diagnosis.measuring.casting import cast_floats

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
FORWARD_EXAMPLE = "forward=lambda model, batch: model(batch[0])"


def labels_of(batch: Any) -> Any:
    """Null if it has none."""
    if isinstance(batch, Mapping):
        return next((batch[key] for key in _LABEL_KEYS if key in batch), None)
    return batch[-1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def essentials(model: nn.Module, batch: Any) -> tuple[Any, ...]:
    """The batch as (inputs,) or (inputs, labels), without the file names and the like that it may carry."""
    labels = labels_of(batch)
    return (inputs_of(model, batch),) if labels is None else (inputs_of(model, batch), labels)


def inputs_of(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, tuple | list):
        if len(batch) not in (1, 2):
            raise ValueError(
                f"A batch has {len(batch)} parts, so it is not clear which the model takes. Pass "
                f"{FORWARD_EXAMPLE}; the last part is then taken for the labels, unless you pass score= too."
            )
        return batch[0]
    if not isinstance(batch, Mapping):
        return batch
    inputs = {key: value for key, value in batch.items() if key not in _LABEL_KEYS and _holds_tensors(value)}
    parameters = inspect.signature(model.forward).parameters
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    if shift and "labels" in batch and "decoder_input_ids" not in inputs:  # Hugging Face's encoder-decoders
        inputs["decoder_input_ids"] = shift(batch["labels"])
    if named := {key: value for key, value in inputs.items() if key in parameters}:
        return named
    takes_any_name = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    if len(inputs) == 1 or takes_any_name:
        return next(iter(inputs.values())) if len(inputs) == 1 else inputs
    raise ValueError(
        f"A batch has the keys {', '.join(map(str, batch))}, and the model's forward takes "
        f"{', '.join(parameters)}. "
        f"Pass forward=lambda model, batch: model(batch[{next(iter(batch), 'x')!r}])."
    )


def usual_forward(model: nn.Module, batch: Any) -> Any:
    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)

    inputs = cast_floats(inputs_of(model, batch), dtype)
    by_name = (
        isinstance(inputs, Mapping) and inputs.keys() & inspect.signature(model.forward).parameters.keys()
    )
    return model(**inputs) if by_name else model(inputs)


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, list) and all(isinstance(v, Tensor) for v in value)
    )
