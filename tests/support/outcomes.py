"""Rows of runs that no database holds, for what only reads them."""

from normlab.records import Results, SplitScores
from normlab.scores.metrics import ACCURACY
from normlab.service.store.tables import Run


def results_with(metric, val, test):
    return Results(
        best_step=1,
        samples_per_second=1,
        scores=SplitScores(val={"loss": 1, metric.name: val}, test={metric.name: test}),
    )


def scored_run(run_id, parameters, val, test, *, status="succeeded", metric=ACCURACY, seed=0):
    run = Run(id=run_id, status=status, seed=seed, parameters=parameters, metric=metric, spec={})
    if val is not None:
        run.keep_results(results_with(metric, val, test))
    return run
