"""The training options that follow from the data, where a spec leaves them out."""

from collections.abc import Sequence

from normlab.spec.facts import DataFacts
from normlab.spec.model import Spec
from normlab.spec.training import AdamW, Training, total_steps

_EPOCHS, _FEWEST_STEPS = 10, 300
_FINE_TUNING_EPOCHS, _FEWEST_FINE_TUNING_STEPS = 5, 100
_FINE_TUNING_OPTIMIZER = AdamW(lr=1e-3, backbone_lr_factor=0.1)
_MOST_STEPS = 20_000
_MOST_WARM_UP = 0.05


def suited_to(spec: Spec, facts: DataFacts) -> Spec:
    """With a batch size, a length and an optimizer that suit the data and network, unless it gave them."""
    training, network, rows = spec.training, spec.network, facts.train_rows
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
    return spec.model_copy(update={"training": training})


def _has_length(training: Training) -> bool:
    return training.epochs is not None or training.steps is not None


def with_shared_choices(spec: Spec, runs: Sequence[Spec]) -> Spec:
    """An experiment's spec, with what `suited_to` chose wherever its runs agree."""
    shared: dict[str, object] = {}
    length = ["epochs", "steps"]
    for names in (length, *([name] for name in Training.model_fields if name not in length)):
        first, *others = ({name: getattr(run.training, name) for name in names} for run in runs)
        if all(each == first for each in others) and not _is_tuned(spec, names):
            shared |= first
    return spec.model_copy(update={"training": spec.training.model_copy(update=shared)})


def _is_tuned(spec: Spec, names: list[str]) -> bool:
    """Its runs then hold only a stand-in."""
    return any(f"{path}.".startswith(f"training.{name}.") for path in spec.tune for name in names)


def default_steps(epoch: int, *, is_pretrained: bool) -> int:
    """A small dataset needs many epochs, and a huge one still gets a whole one."""
    if is_pretrained:
        steps = max(_FINE_TUNING_EPOCHS * epoch, _FEWEST_FINE_TUNING_STEPS)
    else:
        steps = max(_EPOCHS * epoch, _FEWEST_STEPS)
    return min(steps, max(_MOST_STEPS, epoch))
