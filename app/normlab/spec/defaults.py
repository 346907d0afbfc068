"""The options that follow from the data, where a spec leaves them out."""

from collections.abc import Sequence
from typing import TypeVar

from normlab.errors import Invalid
from normlab.spec.base import SpecModel
from normlab.spec.facts import DataFacts
from normlab.spec.model import Spec
from normlab.spec.network import Network
from normlab.spec.presets import MLP
from normlab.spec.training import AdamW, Training, total_steps

Part = TypeVar("Part", bound=SpecModel)

_EPOCHS, _FEWEST_STEPS = 10, 300
_FINE_TUNING_EPOCHS, _FEWEST_FINE_TUNING_STEPS = 5, 100
_FINE_TUNING_OPTIMIZER = AdamW(lr=1e-3, backbone_lr_factor=0.1)
_MOST_STEPS = 20_000
_MOST_WARM_UP = 0.05


def suited_to(spec: Spec, facts: DataFacts) -> Spec:
    """With what suits the data, wherever the spec leaves the choice open."""
    network = _suited_network(spec, facts)
    training = _suited_training(spec.training, network, facts)
    if isinstance(given := spec.network.preset, MLP) and isinstance(preset := network.preset, MLP):
        rows = max(training.batch_size // spec.resources.world_size, 1)
        if preset.members > rows and "members" in given.model_fields_set:
            message = f"each needs a row of every batch, which has {rows}; use fewer, or a larger batch"
            raise Invalid.at("network.preset.members", message)
        network = network.model_copy(
            update={"preset": preset.model_copy(update={"members": min(preset.members, rows)})}
        )
    return spec.model_copy(update={"network": network, "training": training})


def _suited_network(spec: Spec, facts: DataFacts) -> Network:
    """A spec that names its layers or its optimizer keeps the plain MLP, and every stored spec names both."""
    network, preset = spec.network, spec.network.preset
    if facts.kind != "table" or network.start_from or not isinstance(preset, MLP):
        return network
    if "hidden_channels" in preset.model_fields_set or "optimizer" in spec.training.model_fields_set:
        return network
    return network.model_copy(
        update={"preset": preset.for_table(facts), "input_norm": network.input_norm or "quantile"}
    )


def _suited_training(training: Training, network: Network, facts: DataFacts) -> Training:
    rows = facts.train_rows
    given = training.model_fields_set - {"epochs", "steps"} | ({"steps"} if _has_length(training) else set())
    of_family = network.preset.default_training(facts) if network.preset else {}
    training = training.model_copy(update={name: of_family[name] for name in of_family.keys() - given})
    batch_size = training.batch_size
    if "batch_size" not in given:
        # Well below the rows, since one fold may have fewer than another.
        while batch_size > max(0.75 * rows, 2):
            batch_size //= 2
    chosen: dict[str, object] = {"batch_size": batch_size}
    if not _has_length(training):
        chosen["steps"] = default_steps(rows // batch_size, is_pretrained=network.pretrained is not None)
    if network.pretrained and "optimizer" not in given:
        chosen["optimizer"] = _FINE_TUNING_OPTIMIZER
    training = training.model_copy(update=chosen)
    if "warmup_steps" not in given:
        most = round(_MOST_WARM_UP * total_steps(training, rows))
        training = training.model_copy(update={"warmup_steps": min(training.warmup_steps, most)})
    return training


def _has_length(training: Training) -> bool:
    return training.epochs is not None or training.steps is not None


def with_shared_choices(spec: Spec, runs: Sequence[Spec]) -> Spec:
    """An experiment's spec, with what `suited_to` chose wherever its runs agree."""

    def agreed(part: Part, place: str, of_runs: Sequence[object], *groups: list[str]) -> Part:
        shared: dict[str, object] = {}
        for names in groups:
            first, *others = ({name: getattr(each, name) for name in names} for each in of_runs)
            # Where a path is tuned, its runs hold only a stand-in.
            is_tuned = any(f"{path}.".startswith(f"{place}.{name}.") for path in spec.tune for name in names)
            if all(each == first for each in others) and not is_tuned:
                shared |= first
        return part.model_copy(update=shared)

    length = ["epochs", "steps"]
    others = ([name] for name in Training.model_fields if name not in length)
    training = agreed(spec.training, "training", [run.training for run in runs], length, *others)
    network = agreed(spec.network, "network", [run.network for run in runs], ["input_norm"])
    presets = [run.network.preset for run in runs]
    if isinstance(preset := network.preset, MLP) and all(isinstance(each, MLP) for each in presets):
        preset = agreed(preset, "network.preset", presets, *([name] for name in MLP.model_fields))
        network = network.model_copy(update={"preset": preset})
    return spec.model_copy(update={"network": network, "training": training})


def default_steps(epoch: int, *, is_pretrained: bool) -> int:
    """A small dataset needs many epochs, and a huge one still gets a whole one."""
    if is_pretrained:
        steps = max(_FINE_TUNING_EPOCHS * epoch, _FEWEST_FINE_TUNING_STEPS)
    else:
        steps = max(_EPOCHS * epoch, _FEWEST_STEPS)
    return min(steps, max(_MOST_STEPS, epoch))
