"""The training options that follow from the data, where a spec leaves them out."""

from collections.abc import Sequence

from normlab.spec.facts import DataFacts
from normlab.spec.model import Spec
from normlab.spec.training import AdamW

_EPOCHS, _FEWEST_STEPS = 10, 300
_FINE_TUNING_EPOCHS, _FEWEST_FINE_TUNING_STEPS = 5, 100
_FINE_TUNING_OPTIMIZER = AdamW(lr=1e-3, backbone_lr_factor=0.1)
_MOST_STEPS = 20_000


def suited_to(spec: Spec, facts: DataFacts) -> Spec:
    """With a batch size, a length and an optimizer that suit the data and network, unless it gave them."""
    training, network, rows = spec.training, spec.network, facts.train_rows
    batch_size = training.batch_size
    if "batch_size" not in training.model_fields_set:
        # Well below the rows, since one fold may have fewer than another.
        while batch_size > max(0.75 * rows, 2):
            batch_size //= 2
    chosen: dict[str, object] = {"batch_size": batch_size}
    if training.epochs is None and training.steps is None:
        chosen["steps"] = default_steps(rows // batch_size, is_pretrained=network.pretrained is not None)
    if network.pretrained and "optimizer" not in training.model_fields_set:
        chosen["optimizer"] = _FINE_TUNING_OPTIMIZER
    return _with_training(spec, chosen)


def with_shared_choices(spec: Spec, runs: Sequence[Spec]) -> Spec:
    """An experiment's spec, with what `suited_to` chose wherever its runs agree."""
    shared: dict[str, object] = {}
    for names in (["batch_size"], ["epochs", "steps"], ["optimizer"]):
        first, *others = ({name: getattr(run.training, name) for name in names} for run in runs)
        if all(each == first for each in others) and not _is_tuned(spec, names):
            shared |= first
    return _with_training(spec, shared)


def _is_tuned(spec: Spec, names: list[str]) -> bool:
    """Its runs then hold only a stand-in."""
    return any(f"{path}.".startswith(f"training.{name}.") for path in spec.tune for name in names)


def _with_training(spec: Spec, options: dict[str, object]) -> Spec:
    return spec.model_copy(update={"training": spec.training.model_copy(update=options)})


def default_steps(epoch: int, *, is_pretrained: bool) -> int:
    """A small dataset needs many epochs, and a huge one still gets a whole one."""
    if is_pretrained:
        steps = max(_FINE_TUNING_EPOCHS * epoch, _FEWEST_FINE_TUNING_STEPS)
    else:
        steps = max(_EPOCHS * epoch, _FEWEST_STEPS)
    return min(steps, max(_MOST_STEPS, epoch))
