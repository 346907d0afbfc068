"""The spec behind `normlab compare`: a network, a length and a search that suit the data."""

import math
from collections.abc import Sequence

from pydantic import JsonValue

from normlab.spec.architecture import PERIOD
from normlab.spec.checks import obstacle_to_folds
from normlab.spec.defaults import default_steps
from normlab.spec.document import Document
from normlab.spec.facts import DataFacts
from normlab.spec.input_norms import INPUT_NORM_PLACE, INPUT_NORMS
from normlab.spec.network_plan import NORM_PLACE
from normlab.spec.norms import NORMS
from normlab.spec.presets.transformer import TRANSFORMER_OPTIMIZER
from normlab.spec.sources import ModelFacts

_BATCH_SIZE = 32
# A comparison trains over a hundred times, so it cuts a spec's default length short.
_MOST_STEPS, _MOST_FINE_TUNING_STEPS = 3000, 500
_SMALLEST_FINE_TUNING_SIDE = 64
_WARM_UP_SHARE = 0.05
# Stages are added until an image's side is no longer than this.
_LAST_SIDE = 7
_SMALL_TABLE_ROWS = 2000
# With fewer validation rows than this, one row more or less would decide the comparison.
_FEWEST_VALIDATION_ROWS = 500
_SEEDS, _SEEDS_OF_SLOW_RUNS = 5, 3
# The layers are compared with the first.
_INPUT_NORMS = {"table": ("robust", "standard", "quantile", "none"), "series": INPUT_NORMS["series"]}
_TEXT_STEPS, _TEXT_BATCH_SIZE = 350, 16


def comparison_spec(
    dataset: str,
    facts: DataFacts,
    batch_sizes: Sequence[int],
    pretrained: str | None,
    model: ModelFacts | None,
) -> Document:
    """Without its norms, which `candidate_norms` proposes."""
    if facts.kind == "text" and not pretrained:
        return _text_spec(dataset, batch_sizes or [_TEXT_BATCH_SIZE])
    seeds = _SEEDS_OF_SLOW_RUNS if pretrained else _SEEDS
    folds = {"folds": seeds} if _needs_folds(facts, seeds) else {}
    # Well below the rows, since one fold may have fewer than another.
    batch_sizes = batch_sizes or [min(_BATCH_SIZE, max(3 * facts.train_rows // 4, 2))]
    usual = default_steps(facts.train_rows // max(min(batch_sizes), 1), is_pretrained=bool(pretrained))
    steps = round(min(usual, _MOST_FINE_TUNING_STEPS if pretrained else _MOST_STEPS), -2)
    training = {"steps": steps, "warmup_steps": round(_WARM_UP_SHARE * steps), "optimizer": {"type": "adamw"}}
    lr = {"low": 1e-5, "high": 0.01} if pretrained else {"low": 1e-4, "high": 1.0}
    inputs = _INPUT_NORMS.get(facts.kind, ())
    document = {
        "name": f"Norms for {dataset}" + (f", from {pretrained}" if pretrained else ""),
        "dataset": dataset,
        "network": _fine_tuned(pretrained, model, facts) if model else {"preset": _preset(facts)},
        "training": training | folds,
        "seeds": list(range(seeds)),
        "sweep": {INPUT_NORM_PLACE: list(inputs)} if inputs else {},
        **({"one_at_a_time": [NORM_PLACE, INPUT_NORM_PLACE]} if inputs else {}),
        "tune": {"training.optimizer.lr": lr | {"log": True, "widen": True}},
    }
    return _at_batch_sizes(document, batch_sizes)


def _text_spec(dataset: str, batch_sizes: Sequence[int]) -> Document:
    """Every variant trains to the end at the same rates, since the range that works is half of the answer."""
    placement = "network.preset.placement"
    optimizer = TRANSFORMER_OPTIMIZER.model_dump(mode="json", exclude_unset=True, exclude={"lr"})
    document = {
        "name": f"Norms for {dataset}",
        "dataset": dataset,
        # The output of a norm would drown GPT-2's small embeddings, to the cost of `peri` and `output`.
        "network": {"preset": {"type": "transformer", "width": 64, "init": "xavier"}},
        "training": {
            "steps": _TEXT_STEPS,
            "warmup_steps": round(_WARM_UP_SHARE * _TEXT_STEPS),
            "optimizer": {"type": "adamw", **optimizer},
        },
        "seeds": list(range(_SEEDS_OF_SLOW_RUNS)),
        "sweep": {placement: ["pre", "post", "peri", "output"], "network.preset.qk_norm": [False, True]},
        "one_at_a_time": [NORM_PLACE, placement],
        "tune": {
            "training.optimizer.lr": {"low": 1e-3, "high": 0.1, "log": True, "grid": True, "widen": True}
        },
        "trials": 5,
        "prune": False,
        "resources": {"threads": 1},  # So many runs end sooner side by side.
    }
    return _at_batch_sizes(document, batch_sizes)


def _at_batch_sizes(document: Document, sizes: Sequence[int]) -> Document:
    if len(sizes) > 1:
        return document | {"sweep": document["sweep"] | {"training.batch_size": list(sizes)}}
    return document | {"training": document["training"] | {"batch_size": sizes[0]}}


def candidate_norms(facts: DataFacts, model: ModelFacts | None) -> list[JsonValue]:
    """Some may not fit the network or the batch size, which only planning can tell."""
    if model is not None:
        # The other norms would drop the shifts that the model has learned.
        frozen: list[JsonValue] = [{"type": "batch_norm", "frozen": True}]
        return ["batch_norm", *frozen * model.has_trained_statistics, "online_batch_norm", "group_norm"]
    if facts.kind == "text":  # The first is the one with which the placements are compared.
        return ["rms_norm", "layer_norm", "dynamic_tanh"]
    if facts.kind == "series":
        return ["none", "layer_norm", "rms_norm", "batch_norm"]
    return [name for name, norm in NORMS.items() if norm.is_compared(facts.features)]


def _needs_folds(facts: DataFacts, folds: int) -> bool:
    """Every fold must hold every class, or its scores would not mean the same as the others'."""
    is_possible = obstacle_to_folds(facts.in_folds(folds)) is None
    has_every_class = min(facts.class_counts, default=math.inf) >= 2 * folds
    return facts.val_rows < _FEWEST_VALIDATION_ROWS and is_possible and has_every_class


def _fine_tuned(name: str | None, model: ModelFacts, facts: DataFacts) -> Document:
    """Small images are not enlarged all the way to the model's own size, which would take far longer."""
    size = max(PERIOD * math.ceil(max(facts.features[1:], default=0) / PERIOD), _SMALLEST_FINE_TUNING_SIDE)
    is_smaller = size < model.architecture.image_size and model.architecture.shapes_at(size) is not None
    return {"pretrained": name} | ({"image_size": size} if is_smaller else {})


def _preset(facts: DataFacts) -> Document:
    if facts.kind == "series":
        return {"type": "mlp", "hidden_channels": [128]}
    if facts.kind == "signal":
        return {"type": "fcn", "channels": [32, 64, 32]}
    if facts.kind == "table":
        width = 64 if facts.train_rows < _SMALL_TABLE_ROWS else 128
        return {"type": "mlp", "hidden_channels": [width, width]}
    stages = max(math.ceil(math.log2(max(facts.features[1:]) / _LAST_SIDE)), 2)
    channels = [min(16 * 2**stage, 128) for stage in range(stages)]
    return {"type": "convnet", "channels": channels, "hidden_channels": [2 * channels[-1]]}
