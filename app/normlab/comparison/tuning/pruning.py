"""Whether a trial is so far behind the earlier ones that finishing it would be a waste."""

import math
from collections.abc import Sequence

from normlab.scores.metrics import Metric

# Shares of a trial's steps. Before a quarter, a large learning rate that ends well still looks bad.
CHECKS = (0.25, 0.5, 0.75)


def check_steps(total_steps: int) -> list[int]:
    """None for a trial so short that two would fall on one step."""
    steps = [math.ceil(share * total_steps) for share in CHECKS]
    return steps if len({*steps, total_steps}) > len(steps) else []


def is_hopeless(curve: Sequence[float], completed: Sequence[Sequence[float]], metric: Metric) -> bool:
    """Each curve has a trial's best score so far, at each check that it has come to."""
    import optuna  # Late: most runs are no trials.

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        direction="maximize" if metric.higher_is_better else "minimize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    for other in completed:
        study.add_trial(optuna.trial.create_trial(value=0, intermediate_values=dict(enumerate(other))))
    trial = study.ask()
    for check, score in enumerate(curve):
        trial.report(score, check)
    return trial.should_prune()
