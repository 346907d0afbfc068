"""A model on a card, with its batches on the host."""

import pytest

import normlab
from tests.diagnosis.library.digits import VAL_X, VAL_Y, X, Y, alarms, healthy, loader, spoil, val_loader
from tests.support.fake_gpu import GPU, fake_gpu, on_gpu


def test_it_gives_the_report_that_the_cpu_gives():
    train, val = loader(X[:256], Y[:256], shuffle=False), val_loader(VAL_X[:256], VAL_Y[:256])
    expected = normlab.diagnose(spoil(healthy()), train, val)

    with fake_gpu():
        model = spoil(healthy()).to(GPU)
        report = normlab.diagnose(model, train, val)
        assert all(map(on_gpu, report.repaired().state_dict().values()))
        normlab.recalibrate(model, train)
        recalibrated = model[1].running_mean.tolist()

    assert alarms(report) == alarms(expected) == ["stale_statistics"]
    assert report.scores == expected.scores
    assert recalibrated == pytest.approx(expected.measurements.layers[0].true_mean, abs=1e-5)
