"""The limits on an experiment as a whole: a short spec can ask for a large network a thousand times."""

import json

from normlab.errors import Fault, Invalid
from normlab.limits import Limits, setting_name
from normlab.spec.model import Expanding, Spec
from normlab.spec.tuning import Range


def check_stored_size(spec: Expanding, points: int, limits: Limits) -> None:
    """Each run stores a complete spec, and each that is checked is parsed whole."""
    swept = sum(max(len(json.dumps(value)) for value in values) for values in spec.sweep.values())
    size = len(spec.model_dump_json(exclude={"seeds", "sweep", "one_at_a_time", "tune"})) + swept
    count = points * max(_checks_per_point(spec), len(spec.seeds) + (spec.trials if spec.tune else 0))
    if count > 1 and size * count > limits.max_experiment_bytes:
        raise Invalid.at(
            "sweep" if spec.sweep else "tune" if spec.tune else "seeds",
            f"{count:,} runs with a spec of {size:,} bytes each are more than an experiment's "
            f"{limits.max_experiment_bytes:,} bytes ({setting_name('max_experiment_bytes')}); "
            "split it, or use a preset",
        )


def limits_per_network(spec: Spec, points: int, limits: Limits) -> Limits:
    share = max(limits.max_experiment_layers // (points * _checks_per_point(spec)), 1)
    return limits if share >= limits.max_layers else limits.model_copy(update={"max_layers": share})


def too_many_layers(limits: Limits, per_network: Limits) -> Fault:
    return Fault(
        place="network",
        message=f"may have {per_network.max_layers:,} layers with this many sweep points and tuned values, "
        f"or {limits.max_experiment_layers:,} in all ({setting_name('max_experiment_layers')}); "
        "split the experiment",
    )


def _checks_per_point(spec: Expanding) -> int:
    """The first of each tuned path's values together, and then each other one. A range has two ends."""
    return 1 + sum(1 if isinstance(values, Range) else len(values) - 1 for values in spec.tune.values())
