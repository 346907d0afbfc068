"""Specs that were stored under the earlier defaults keep their network, their length and their metric."""

from alembic import command
from sqlalchemy import select

from normlab.limits import Limits
from normlab.service import experiments
from normlab.service.store import schema
from normlab.service.store.tables import Dataset, Experiment, StartingPoint
from normlab.spec import Spec, apply_patch, plan_experiment
from normlab.spec.experiment import document_of_run, settled_in
from normlab.spec.tasks.classification import tunes_thresholds

LR = "training.optimizer.lr"
DOCUMENT = {
    "dataset": "digits",
    "network": {"preset": "mlp"},
    "sweep": {"network.norm": ["l2_norm", "batch_norm"]},
    "tune": {LR: [0.1, 0.2]},
}


def as_it_was_stored(spec):
    spec = apply_patch(spec, {"training.epochs": 5, "training.tune_thresholds": None})
    return spec | {"network": spec["network"] | {"preset": spec["network"]["preset"] | {"bias": None}}}


def test_its_runs_their_trials_and_its_starting_points_mean_what_they_did(store):
    experiment_id = experiments.submit(store, DOCUMENT)
    with store.database.writing() as session:
        experiment, digits = session.get_one(Experiment, experiment_id), session.get_one(Dataset, "digits")
        digits.manifest = digits.manifest | {"class_counts": digits.manifest["class_counts"] | {"0": 20}}
        for row in (experiment, *experiment.runs):
            row.spec = as_it_was_stored(row.spec)
        network = experiment.runs[0].spec["network"]
        session.add(
            StartingPoint(
                run_id=9, ref="best", step=1, content_hash="", folder="", network=network, manifest={}
            )
        )

    with store.database.writing_engine.begin() as connection:
        config = schema.alembic_config(connection)
        command.stamp(config, "0010")
        command.upgrade(config, "0011")
        command.stamp(config, "head")

    with store.database.reading() as session:
        experiment, facts = (
            session.get_one(Experiment, experiment_id),
            experiments.data_facts(session, "digits"),
        )
        assert session.scalar(select(StartingPoint.network))["preset"]["bias"] is True
        for run, has_bias in zip(experiment.runs, (True, False), strict=True):
            patch = settled_in(Spec.model_validate(run.spec), [LR]) | run.parameters | {LR: 0.2}
            for document in (run.spec, document_of_run(experiment.document, patch, 0)):
                (planned,) = plan_experiment(document, lambda _: facts, Limits()).runs
                assert planned.network.layers[1].layer.bias == has_bias
                assert (planned.total_steps, planned.metric.name) == (95, "accuracy")
                assert not tunes_thresholds(planned.spec.training, facts)
