"""Cross-validation: a run's seed chooses the rows that it validates on."""

from functools import partial

import numpy as np
import pytest
import torch

from normlab.datasets.format import open_dataset
from normlab_workers import protocol
from normlab_workers.training.setup import Setup
from tests.training.runs import assert_same_run, make_command, run_here, run_stacked, statistics_at, stop_when

FOLDS = 3


@pytest.fixture
def on_fold(table, tmp_path):
    def command(seed, resume=None):
        training = {"folds": FOLDS, "epochs": 8, "batch_size": 16, "class_weights": "balanced"}
        patch = {"network": {"preset": {"type": "mlp", "hidden_channels": [8]}}, "training": training}
        return make_command(table, tmp_path, patch | {"seeds": [seed]}, resume)

    return command


def rows(*splits):
    return sorted(row.tobytes() for split in splits for row in np.asarray(split.x))


def test_the_seeds_validate_on_each_row_once_and_never_on_one_that_they_train_on(table, on_fold):
    stored = open_dataset(table)
    *setups, again = map(partial(Setup, device=torch.device("cpu")), map(on_fold, range(FOLDS + 1)))
    pooled = rows(stored.train, stored.val)
    assert rows(*(each.dataset.val for each in setups)) == pooled
    assert rows(again.dataset.val) == rows(setups[0].dataset.val)
    for setup in setups:
        assert rows(setup.dataset.train, setup.dataset.val) == pooled
        assert rows(setup.dataset.test) == rows(stored.test)
        assert setup.total_steps == 8 * (len(pooled) * (FOLDS - 1) // FOLDS // 16)


def test_a_fold_gives_the_same_bits_alone_in_a_stack_and_after_a_pause(on_fold):
    alone = run_here(on_fold(1))
    assert "Validating on fold 1 of" in alone.log
    assert alone.outcome.measurements.val_rows == alone.outcome.jackknife.samples > 100

    assert_same_run(run_stacked([on_fold(0), on_fold(1)])[1], alone)
    paused = run_here(on_fold(1), stop_when(statistics_at(30)))
    state = paused.of(protocol.StateSaved)[-1]
    assert_same_run(paused.resumed(state, run_here(on_fold(1, resume=state.folder))), alone)
