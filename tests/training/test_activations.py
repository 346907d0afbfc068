"""The activations of the service's own runs, from the training loop to the diagnosis."""

from normlab.diagnosis import Measurements
from normlab.records import RunError, Series
from normlab.service.describe import diagnosis_of
from normlab.service.store import activations, statistics
from normlab.service.store.tables import Run
from normlab_workers import protocol
from tests.support.stores import journal_of_next_claim, queue_runs, store  # noqa: F401
from tests.training.runs import CONVNET, run_here, run_stacked


def test_a_run_records_them_and_the_same_in_a_stack(command):
    training = {"steps": 110, "batch_size": 8}
    patches = [{"network": {"layers": CONVNET}, "training": training, "seeds": [seed]} for seed in (0, 1)]
    stacked = run_stacked([command(patch) for patch in patches])[1].of(protocol.ActivationsRecorded)
    alone = run_here(command(patches[1]), publish=False)

    assert stacked == alone.of(protocol.ActivationsRecorded)
    assert [each.step for each in stacked] == [3, 55, 110]
    norms = [each.layer for each in alone.of(protocol.StatisticsRecorded)[0].layers]
    assert {layer: sorted(values) for layer, values in stacked[-1].layers.items()} == {
        layer: ["gradient_norm", "input_max", "input_rms"] for layer in norms
    }


def test_a_spike_joins_the_diagnosis_and_a_resume_drops_later_readings(store):  # noqa: F811
    (run_id,) = queue_runs(store)
    journal = journal_of_next_claim(store)
    losses = Series(
        steps=list(range(1, 121)), values=[1 / step if step < 100 else 5 for step in range(1, 121)]
    )
    sizes = {20: (1, 1), 40: (1, 1), 60: (1, 1), 80: (1, 4), 110: (9, float("inf"))}
    journal.record(
        protocol.Progress(step=120, series={"train/loss": losses}),
        *(
            protocol.ActivationsRecorded(step=step, layers={"a": {"input_rms": a}, "b": {"input_rms": b}})
            for step, (a, b) in sizes.items()
        ),
    )
    journal.fail(RunError(code="diverged", message="NaN"), Measurements())

    with store.database.writing() as session:
        run = session.get_one(Run, run_id)
        (finding,) = diagnosis_of(run).findings
        assert (run.health, finding.code, finding.layer) == ("warning", "loss_spike", "b")
        assert activations.read_history(session, run_id).series["input_rms"]["b"] == [
            1,
            1,
            1,
            4,
            float("inf"),
        ]
        statistics.drop_after(session, run_id, 60)
        assert activations.read_history(session, run_id).steps == [20, 40, 60]
