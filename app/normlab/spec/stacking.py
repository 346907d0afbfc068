"""Which runs may train side by side in one wide network, and for which that pays."""

import hashlib
from typing import Any

from normlab.spec.experiment import RunPlan
from normlab.spec.model import Spec

# Past these, arithmetic outweighs Python, and several runs' weights no longer fit the cache together.
MOST_MULTIPLY_ADDS, MOST_PARAMETERS = 4_000_000, 60_000
# A shorter run takes most of its steps alone, to record its statistics.
FEWEST_STEPS = 100


def step_shape(spec: Spec) -> str:
    """Equal for runs whose passes can be stacked. Their seeds, optimizers and lengths may differ."""
    training = {"batch_size", "label_smoothing", "class_weights"}
    shaping: dict[str, Any] = {"dataset": True, "network": True, "resources": True, "training": training}
    return hashlib.sha256(spec.model_dump_json(include=shaping).encode()).hexdigest()[:16]


def stack_key(run: RunPlan) -> str | None:
    """None for a run that trains alone."""
    resources, training, network = run.spec.resources, run.spec.training, run.network
    can = resources.world_size == 1 and training.precision == "float32" and network.architecture is None
    can = can and network.kind in ("table", "image")
    # A stack counts batches apart from its layers, and renorm's limits follow that count.
    can = can and not any(getattr(planned.layer, "renorm", False) for planned in network.walk())
    pays = (
        resources.threads in (None, 1)
        and network.multiply_adds * training.batch_size <= MOST_MULTIPLY_ADDS
        and network.parameter_count <= MOST_PARAMETERS
        and run.total_steps >= FEWEST_STEPS
    )
    return step_shape(run.spec) if resources.stack and can and pays else None
