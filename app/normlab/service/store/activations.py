"""What flowed through a run's layers, at the steps at which that was measured."""

from collections.abc import Sequence

from sqlalchemy import bindparam, delete, func, insert, select
from sqlalchemy.orm import Session

from normlab.diagnosis import Finding
from normlab.diagnosis.rules import stability
from normlab.schema.answers import ActivationHistory
from normlab.schema.events import ActivationsRecorded
from normlab.service.store import metrics
from normlab.service.store.tables import ActivationReading

# Built once, since that takes longer than running them.
_DROP_STEP = delete(ActivationReading).filter_by(run_id=bindparam("of_run"), step=bindparam("at_step"))
_ADD = insert(ActivationReading)


def record(session: Session, run_id: int, events: Sequence[ActivationsRecorded]) -> None:
    """Each in place of any earlier one of its step."""
    if rows := {each.step: {"run_id": run_id, "step": each.step, "record": each} for each in events}:
        session.connection().execute(_DROP_STEP, [{"of_run": run_id, "at_step": step} for step in rows])
        session.connection().execute(_ADD, list(rows.values()))


def count_steps(session: Session, run_id: int) -> int:
    return session.execute(select(func.count(ActivationReading.step)).filter_by(run_id=run_id)).scalar_one()


def newest(session: Session, run_id: int) -> ActivationsRecorded | None:
    query = select(ActivationReading.record).filter_by(run_id=run_id)
    return session.scalar(query.order_by(ActivationReading.step.desc()).limit(1))


def read_history(session: Session, run_id: int) -> ActivationHistory:
    readings = _read(session, run_id)
    history = ActivationHistory(steps=list(readings), series={})
    for index, layers in enumerate(readings.values()):
        for layer, values in layers.items():
            for name, value in values.items():
                by_layer = history.series.setdefault(name, {})
                if layer not in by_layer:
                    by_layer[layer] = [None] * len(readings)
                by_layer[layer][index] = value
    return history


def review(session: Session, run_id: int) -> list[Finding]:
    """Of a trained run that has ended. It rests on what is stored, and so on all of the run's attempts."""
    losses = metrics.read_points(session, run_id, "train/loss")
    return stability.review(losses["step"].tolist(), losses["value"].tolist(), _read(session, run_id))


def _read(session: Session, run_id: int) -> dict[int, stability.Activations]:
    query = select(ActivationReading.record).filter_by(run_id=run_id).order_by(ActivationReading.step)
    return {each.step: each.layers for each in session.scalars(query)}
