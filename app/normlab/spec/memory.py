"""How much memory a run takes at its peak. `python -m benchmarks.memory` compares this with real runs."""

import math
from dataclasses import dataclass

from normlab.errors import Fault
from normlab.limits import Limits, setting_name
from normlab.scores.metrics import MOST_RANKED_CLASSES
from normlab.spec.facts import DataFacts
from normlab.spec.model import Spec
from normlab.spec.network_plan import NetworkPlan
from normlab.spec.tasks import task_of
from normlab.spec.training import AdamW
from normlab.text import show_bytes

VALUE_BYTES = 4
# Mapped pages count as resident memory once touched, so past this size a split's batches are read instead.
MAX_RESIDENT_BYTES = 64 * 2**20
# Of a series' validation or test split. Past this many target values, a sample of its windows is scored.
MOST_SCORED_TARGETS = 2**24
# Python, PyTorch and the kernels, apart from the libraries' code, which processes share.
PROCESS_BYTES = 500_000_000
# What the CUDA runtime and its libraries are allowed on the host.
CUDA_BYTES = 1_500_000_000
# The network, its gradient, the best and the last weights, the diagnosis's copies and the exported model.
WEIGHT_COPIES = 12
# Beside what the backward pass keeps: the gradients on both sides of a layer, and the layer's own workspace.
LARGEST_ACTIVATION_COPIES = 3
# The diagnosis takes this many samples at once, however small the batch is, and their moments in float64.
SMALLEST_PROBE, PROBED_ACTIVATION_COPIES = 32, 10


@dataclass(frozen=True)
class Memory:
    """In bytes, over all ranks."""

    processes: int
    weights: int
    activations: int
    data: int
    ranks: int

    @property
    def on_cpu(self) -> int:
        return self.processes + self.weights + self.activations + self.data

    @property
    def beside_gpus(self) -> int:
        """What the host needs while GPUs train. It has no activations, but most copies of the weights."""
        return self.processes + CUDA_BYTES * self.ranks + self.weights + self.data

    def on(self, device: str) -> int:
        """For a spec's `resources.device`. A run that may land on the CPU has to fit there."""
        return self.beside_gpus if device == "cuda" else self.on_cpu


def estimate_memory(spec: Spec, network: NetworkPlan, facts: DataFacts) -> Memory:
    ranks, optimizer = spec.resources.ranks, spec.training.optimizer
    kept = math.prod(network.layers[0].input_shape) + sum(
        each.rows * each.layer.kept_values(each.input_shape, each.output_shape) for each in network.walk()
    )
    largest = network.largest_activation
    # The ranks share a batch in training, but each validates a whole one.
    own_batch = math.ceil(spec.training.batch_size * ranks / spec.resources.world_size)
    training = (kept + LARGEST_ACTIVATION_COPIES * largest * ranks) * own_batch
    activations = max(training, PROBED_ACTIVATION_COPIES * largest * SMALLEST_PROBE)
    copies = WEIGHT_COPIES + (2 if isinstance(optimizer, AdamW) else 1)
    return Memory(
        processes=PROCESS_BYTES * ranks,
        weights=VALUE_BYTES * network.parameter_count * copies * ranks,
        activations=VALUE_BYTES * activations,
        data=_data_bytes(facts) * ranks,
        ranks=ranks,
    )


def _data_bytes(facts: DataFacts) -> int:
    """The splits that are small enough to stay mapped, each row's label and place, and a split's outputs."""
    if facts.kind in ("text", "series"):
        return 2 * MAX_RESIDENT_BYTES + 4 * VALUE_BYTES * min(
            facts.horizon * facts.held_out_rows, MOST_SCORED_TARGETS
        )
    rows, row_bytes = facts.train_rows + facts.held_out_rows, VALUE_BYTES * math.prod(facts.shape)
    outputs = task_of(facts).outputs(facts) if facts.classes <= MOST_RANKED_CLASSES else 3
    return (
        min(rows * row_bytes, 3 * MAX_RESIDENT_BYTES)
        + 64 * rows
        + 4 * VALUE_BYTES * outputs * facts.held_out_rows
    )


def memory_fault(spec: Spec, memory: Memory, limits: Limits) -> Fault | None:
    """It names the place that takes the most."""
    needed = memory.on(spec.resources.device)
    if needed <= limits.max_run_memory_bytes:
        return None
    on_gpu = spec.resources.device == "cuda"
    smaller = "use a smaller batch, or layers with smaller outputs"
    if memory.beside_gpus <= limits.max_run_memory_bytes:
        smaller += "; with resources.device: cuda, the layers' outputs do not count"
    _, place, remedy = max(
        (
            memory.processes + on_gpu * CUDA_BYTES * memory.ranks,
            "resources.ranks",
            "each rank is a process, so use fewer",
        ),
        (memory.weights, "network", "most is for copies of its weights, so use narrower layers"),
        (0 if on_gpu else memory.activations, "training.batch_size", smaller),
        (memory.data, "dataset", "use fewer rows"),
    )
    return Fault(
        place=place,
        message=f"the run needs about {show_bytes(needed)} of memory, and may have "
        f"{show_bytes(limits.max_run_memory_bytes)} ({setting_name('max_run_memory_bytes')}); {remedy}",
    )
