"""The short form of a new experiment, and the spec that it writes."""

import re
from collections.abc import Iterator
from typing import Any, Self

from pydantic import BaseModel

from normlab.spec import DataFacts
from normlab.web.pages.styles import NORMS

PRETRAINED = "pretrained:"

_SMALLEST_SIDE_FOR_CONVNET = 8
_LONGEST_RANGE = 1000
_THOUSANDS = re.compile(r"\b([0-9]{1,2}),(0[0-9]{2})\b")
_RANGE = re.compile(r"([0-9]{1,18})(?:-|–|\.\.)([0-9]{1,18})")


class Recipe(BaseModel):
    """The form as it was typed. What is wrong in it goes into the spec, whose check then says so."""

    name: str = ""
    dataset: str = "digits"
    preset: str = "mlp"
    """A preset's type, or `PRETRAINED` and the name of a model."""
    norms: list[str] = []
    batch_sizes: str = "8, 64"
    seeds: str = "3"
    """How many, or a list of them."""
    steps: str = "500"

    @classmethod
    def suiting(cls, dataset: str, facts: DataFacts, model: str | None) -> Self:
        fitting = dict.fromkeys(min(size, facts.train_rows) for size in ([16] if model else [8, 64]))
        recipe = cls(dataset=dataset, norms=list(NORMS[:3]), batch_sizes=", ".join(map(str, fitting)))
        if model is not None:
            recipe.preset, recipe.norms = PRETRAINED + model, ["batch_norm"]
            recipe.seeds, recipe.steps = "1", "100"
        elif has_images(facts):
            recipe.preset = "convnet"
        return recipe

    def to_document(self) -> dict[str, Any]:
        model = self.preset.removeprefix(PRETRAINED) if self.preset.startswith(PRETRAINED) else None
        network: dict[str, Any] = {"pretrained": model} if model else {"preset": {"type": self.preset}}
        optimizer = {"type": "adamw", "lr": 0.0003} if model else {"type": "sgd", "lr": 0.02}
        training: dict[str, Any] = {"steps": _number(self.steps.replace(",", "").strip())}
        sweep: dict[str, Any] = {}

        norms: list[dict[str, Any]] = [{"type": norm} for norm in self.norms or ["none"]]
        if model and "batch_norm" in self.norms:
            norms.insert(1, {"type": "batch_norm", "frozen": True})
        if len(norms) > 1:
            sweep["network.norm"] = norms
        else:
            network["norm"] = norms[0]
        batch_sizes = list(_numbers(self.batch_sizes))
        if len(batch_sizes) > 1:
            sweep["training.batch_size"] = batch_sizes
        elif batch_sizes:
            training["batch_size"] = batch_sizes[0]

        document = {
            "name": self.name.strip(),
            "dataset": self.dataset,
            "network": network,
            "training": training | {"optimizer": optimizer},
            "seeds": _seeds(self.seeds),
            "sweep": sweep,
        }
        return {key: value for key, value in document.items() if value}


def has_images(facts: DataFacts) -> bool:
    return min(facts.features[1:], default=0) >= _SMALLEST_SIDE_FOR_CONVNET


def _seeds(text: str) -> list[int | str]:
    count = _number(text.strip())
    if isinstance(count, int) and 0 < count <= _LONGEST_RANGE:
        return list(range(count))
    return list(_numbers(text))


def _number(text: str) -> int | str:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else text


def _numbers(text: str) -> Iterator[int | str]:
    """A comma parts two numbers, except in "1,024": nobody writes 24 that way."""
    for word in re.findall(r"[^\s,;]+", _THOUSANDS.sub(r"\1\2", text)):
        if (ends := _RANGE.fullmatch(word)) and 0 <= int(ends[2]) - int(ends[1]) < _LONGEST_RANGE:
            yield from range(int(ends[1]), int(ends[2]) + 1)
        else:
            yield _number(word)
