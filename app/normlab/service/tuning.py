"""Advances the experiments that tune: queues each point's next trials, and at last releases its runs.

A point's runs exist from the start, and wait for its trials. The step reads all that it needs from the
database, and writes only if that still holds. So any number of workers may take it, at any time.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from sqlalchemy import exists, select
from sqlalchemy.orm import Session, aliased

from normlab.comparison.tuning.range_edges import search_warnings
from normlab.comparison.tuning.trials import Values
from normlab.errors import Fault, Invalid
from normlab.records import FINISHED, RunError
from normlab.scores.metrics import LOSS
from normlab.service import experiments, sources
from normlab.service.context import Service
from normlab.service.queue import transitions
from normlab.service.scripts import runs as scripts
from normlab.service.scripts.trials import NothingToTune, metric_of
from normlab.service.store import logs
from normlab.service.store.database import OUTAGES
from normlab.service.store.tables import Experiment, Run
from normlab.service.summaries import describe_trial
from normlab.spec import Document, RunPlan, Spec, label_point
from normlab.spec.experiment import document_of_run, settled_in, whole_number_paths
from normlab.spec.script import ScriptSpec

logger = logging.getLogger(__name__)

_SHARED_WITH_TRIALS = (
    *("experiment_id", "point", "parameters", "seed", "dataset", "dataset_hash", "metric"),
    *("owner", "priority", "admin_priority", "wanted_device", "ranks", "spec", "total_steps"),
    *("nodes", "threads", "cpu_memory_bytes", "gpu_host_memory_bytes"),
)

Plan = RunPlan | ScriptSpec | RunError

_Trial = aliased(Run)
_HAS_UNFINISHED_TRIAL = exists().where(
    _Trial.experiment_id == Run.experiment_id,
    _Trial.point == Run.point,
    _Trial.trial.is_not(None),
    _Trial.status.not_in(FINISHED),
)
_DUE_POINTS = (
    select(Run.experiment_id, Run.point)
    .where(Run.status == "queued", Run.trials_awaited > 0, ~_HAS_UNFINISHED_TRIAL)
    .distinct()
    .order_by(Run.experiment_id, Run.point)
)


@dataclass(frozen=True)
class _Point:
    waiting: list[Run]
    trials: list[Run]

    @property
    def is_due(self) -> bool:
        """While all of its runs are paused, so is its search."""
        is_wanted = any(run.status == "queued" for run in self.waiting)
        return is_wanted and all(trial.status in FINISHED for trial in self.trials)

    def is_as(self, other: "_Point") -> bool:
        return self.is_due and [trial.id for trial in self.trials] == [trial.id for trial in other.trials]


def advance(service: Service) -> None:
    """Take the next step at each point whose trials have all ended."""
    with service.database.reading() as session:
        points = session.execute(_DUE_POINTS).all()
    for experiment_id, index in points:
        try:
            _advance_point(service, experiment_id, index)
        except OUTAGES:
            raise
        except NothingToTune as error:
            _give_up(service, experiment_id, index, RunError(code="crashed", message=str(error)))
        except Exception as error:  # The same would happen at every try, and the experiment would never end.
            logger.exception("experiment=%d could not be tuned", experiment_id)
            _give_up(service, experiment_id, index, _error(f"Tuning met {type(error).__name__}: {error}"))


def _give_up(service: Service, experiment_id: int, index: int | None, error: RunError) -> None:
    with service.database.writing() as session:
        for run in _read_point(session, experiment_id, index, lock=True).waiting:
            transitions.fail(session, run, error)


def _advance_point(service: Service, experiment_id: int, index: int | None) -> None:
    from normlab.comparison.tuning.search import Search  # Late: Optuna is slow to import.

    with service.database.reading() as session:
        if not (point := _read_point(session, experiment_id, index)).is_due:
            return
        first = point.waiting[0]
        document, stored = first.experiment.document, first.experiment.spec
    assert document is not None

    planner: Callable[[Values], Plan]
    spec: Spec | ScriptSpec
    if first.kind == "script":
        spec, run_script = ScriptSpec.model_validate(stored), ScriptSpec.model_validate(first.spec)
        whole, planner = spec.whole_numbers, lambda _: run_script
        metric = metric_of(point.trials) if point.trials else LOSS  # The first round needs none.
    else:
        assert first.metric is not None
        spec, run_spec, metric = Spec.model_validate(stored), Spec.model_validate(first.spec), first.metric
        whole = whole_number_paths(spec.tune, first.parameters, run_spec)
        fixed = settled_in(run_spec, spec.tune) | first.parameters
        planner = partial(_plan, service, document, fixed, spec.seeds[0])
    trials = [describe_trial(trial) for trial in point.trials]
    search = Search(spec.tune, whole, first.trials_awaited, metric)
    proposals = search.next_round(trials)
    ranked = [] if proposals else search.ranked(trials)
    plans = [(values, planner(values)) for values in proposals or [ranked[0].values]]

    with service.database.writing() as session:
        if not (now := _read_point(session, experiment_id, index, lock=True)).is_as(point):
            return
        if proposals:
            _add_trials(session, now, plans)
        else:
            _release(session, now.waiting, *plans[0])
            _warn(
                session,
                experiment_id,
                list(search_warnings(spec.tune, ranked, label_point(first.parameters))),
            )


def _read_point(session: Session, experiment_id: int, index: int | None, *, lock: bool = False) -> _Point:
    """The trials are read once the lock is held, so that those of whoever held it before are among them."""
    of_point = select(Run).filter_by(experiment_id=experiment_id, point=index).order_by(Run.id)
    waiting = of_point.where(Run.trials_awaited > 0, Run.status.not_in(FINISHED))
    runs = list(session.scalars(waiting.with_for_update() if lock else waiting))
    return _Point(runs, list(session.scalars(of_point.where(Run.trial.is_not(None)))))


def _plan(service: Service, document: Document, fixed: Values, seed: int, values: Values) -> Plan:
    """The ends of each range were checked at submission, but not all that lies between them."""
    try:
        return experiments.plan(service, document_of_run(document, fixed | values, seed)).runs[0]
    except Invalid as error:
        return _error(f"These values cannot be trained: {error}")


def _add_trials(session: Session, point: _Point, plans: Sequence[tuple[Values, Plan]]) -> None:
    first = point.waiting[0]
    start = max((trial.trial or 0 for trial in point.trials), default=0) + 1
    for number, (values, plan) in enumerate(plans, start):
        trial = Run(
            **{column: getattr(first, column) for column in _SHARED_WITH_TRIALS},
            trial=number,
            round_start=start,
            tuned=values,
        )
        if isinstance(plan, ScriptSpec):
            session.add(scripts.make_script(trial, plan, values))
            continue
        trial.source = sources.source_of(session, Spec.model_validate(first.spec).network)
        session.add(trial)
        if isinstance(plan, RunPlan):
            trial.seed = plan.seed
            experiments.follow_plan(trial, plan)
        else:
            session.flush()
            transitions.fail(session, trial, plan)


def _release(session: Session, runs: Sequence[Run], values: Values, plan: Plan) -> None:
    for run in runs:
        run.trials_awaited, run.tuned = 0, values
        if isinstance(plan, RunError):
            transitions.fail(session, run, plan)
            continue
        if isinstance(plan, ScriptSpec):
            scripts.give_values(run, plan, values)
        else:
            experiments.follow_plan(run, plan)
        logs.write(session, run.id, f"Tuning chose {label_point(values)}.")


def _warn(session: Session, experiment_id: int, warnings: list[Fault]) -> None:
    experiment = session.get_one(Experiment, experiment_id, with_for_update={"key_share": True})
    experiment.warnings = [*experiment.warnings, *(warning.model_dump() for warning in warnings)]


def _error(message: str) -> RunError:
    return RunError(code="internal", message=message)
