"""The batches in which a network is scored, and in which it predicts."""

from normlab.spec import NetworkPlan, Training

# A batch's largest activation then stays in the cache, and a stop never waits long for it.
VALUES_IN_A_BATCH = 2**21
LARGEST_BATCH = 1024


def uses_batch_statistics(plan: NetworkPlan) -> bool:
    """Whether a sample's output depends on the rest of its batch, even in eval mode."""
    return not all(getattr(planned.layer, "track_running_stats", True) for planned in plan.walk())


def evaluation_batch_size(training: Training, plan: NetworkPlan) -> int:
    """A layer without running statistics scores differently at another batch size, so it gets its own."""
    if uses_batch_statistics(plan):
        return training.batch_size
    return max(training.batch_size, min(VALUES_IN_A_BATCH // plan.largest_activation, LARGEST_BATCH))
