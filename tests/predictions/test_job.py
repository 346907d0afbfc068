"""The job and its stream, in this process."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import normlab
from normlab.datasets.new_data import Chunk
from normlab.datasets.options import ReadingOptions
from normlab.limits import Limits
from normlab.predictions.scorer import Scorer
from normlab.predictions.stream import in_batches
from normlab.scores.metrics import MOST_RANKED_CLASSES
from normlab.spec import Training
from normlab.spec.tasks import Classification
from normlab_workers.jobs import predict as job
from normlab_workers.models.weights import restore_network
from normlab_workers.protocol import Predict, Predicted, Stop, Stopped
from normlab_workers.runtime.channel import Channel
from tests.support.fake_gpu import fake_gpu
from tests.support.specs import MLP, tiny_spec
from tests.support.tables import loan_table


def run_job(trained, work, data=None, *, channel=None, gpu=None, **limits):
    command = Predict(
        weights=trained.folder / "model.safetensors",
        data=data or trained.test_file,
        name="new",
        options=ReadingOptions(),
        format="csv",
        limits=Limits(**limits),
        work_folder=work,
        gpu=gpu,
        threads=1,
    )
    return job.predict(command, channel or Channel(lambda event: None))


def repeated_rows(path, thousands):
    header, _, rows = loan_table(1000, 3).partition("\n")
    path.write_text(f"{header}\n{rows * thousands}", encoding="utf-8")
    return path


def test_a_gpu_gives_the_same_rows_and_is_waited_for_once_a_batch(trained, tmp_path):
    on_cpu = run_job(trained, tmp_path)
    with fake_gpu() as gpu:
        on_gpu = run_job(trained, tmp_path, gpu=0)

    assert isinstance(on_gpu, Predicted), on_gpu
    assert (on_gpu.folder / "predictions.csv").read_text() == (on_cpu.folder / "predictions.csv").read_text()
    assert [read.where for read in gpu.reads] == ["predictor.py:_forward"]


def test_progress_rises_and_a_stop_leaves_nothing(defaults, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "PROGRESS_SECONDS", 0)
    (work := tmp_path / "work").mkdir()
    events = []

    def stop_after_two(event):
        events.append((event.done, event.total))
        channel.stop = Stop(resumable=False) if len(events) == 2 else None

    channel = Channel(stop_after_two)
    assert run_job(defaults, work, repeated_rows(tmp_path / "new.csv", 4), channel=channel) == Stopped()
    assert (events, list(work.iterdir())) == ([(1024, 4000), (2048, 4000)], [])


def test_a_result_past_the_limit_is_refused(defaults, tmp_path):
    assert isinstance(run_job(defaults, tmp_path, max_prediction_cells=1000), Predicted)
    error = run_job(defaults, tmp_path, max_prediction_cells=999).error
    assert (error.code, "NORMLAB_MAX_PREDICTION_CELLS" in error.message) == ("too_large", True)


def test_memory_does_not_grow_with_the_rows(defaults, tmp_path, monkeypatch):
    monkeypatch.setattr("normlab.datasets.tables.table.CELLS_IN_A_BATCH", 2**12)

    def peak(thousands):
        data = repeated_rows(tmp_path / "new.csv", thousands)
        tracemalloc.start()
        try:
            assert run_job(defaults, tmp_path, data).summary.rows == 1000 * thousands
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Scoring sorts a few numbers for each row. A row itself takes over 400 bytes as Python's objects.
    assert peak(12) - peak(4) < 8000 * 100


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 12))
def test_batches_have_one_size_however_the_data_is_cut(sizes, size):
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    batches = list(in_batches((Chunk(x, {"id": list(map(str, x))}, -x) for x in parts), size))

    assert [len(batch.x) for batch in batches[:-1]] == [size] * ((sum(sizes) - 1) // size)
    rows = [row for batch in batches for row in zip(batch.x, batch.carried["id"], batch.y, strict=True)]
    assert rows == [(row, str(row), -row) for row in range(sum(sizes))]


def test_a_model_without_running_statistics_predicts_as_it_was_scored_and_warns(client, defaults, tmp_path):
    layers = [
        each | {"type": "batch_norm", "track_running_stats": False} if "name" in each else each
        for each in MLP
    ]
    spec = tiny_spec(40, layers=layers, training={"batch_size": 48}, dataset=defaults.run.dataset)
    (run,) = client.wait(client.submit(spec).id).runs
    client.download(run.id, tmp_path)
    model = normlab.load(tmp_path)

    with pytest.warns(UserWarning, match="other rows in its batch of 48"):
        assert model.predict(defaults.test_file).scores == pytest.approx(run.results.scores.test, rel=1e-5)
    with pytest.warns(UserWarning, match="other rows"):
        assert len(model.predict(pd.read_csv(defaults.test_file)[:49])) == 49


def test_very_many_classes_are_scored_as_a_run_scores_them(defaults, tmp_path):
    names = [str(each) for each in range(MOST_RANKED_CLASSES + 1)]
    manifest = restore_network(defaults.folder / "model.safetensors").manifest
    manifest = manifest.model_copy(
        update={"classes": names, "class_counts": dict.fromkeys(names, 1) | {"2": 9}}
    )
    with (tmp_path / "spool").open("w+b") as spool:
        scorer = Scorer(Classification(manifest.facts(), Training()), spool)
        scorer.add(np.eye(4, len(names)), np.array([0, 1, 2, 7]))
        scores, baseline = scorer.scores()
    assert (scores["accuracy"], baseline["accuracy"], "auc" in scores) == (0.75, 0.25, False)
