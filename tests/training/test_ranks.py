"""Two and four real processes, against one."""

import ipaddress
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from normlab.datasets.format import open_dataset
from normlab_workers import protocol
from normlab_workers.training.ranks import leader as leader_module
from tests.training import leaving
from tests.training.process import DEADLINE_SECONDS, TrainingProcess
from tests.training.runs import CONVNET, assert_same_run, run_here, statistics_at, stop_when


def assert_close_runs(actual, expected):
    assert isinstance(actual.outcome, protocol.Succeeded), actual.log
    for name in ("train/loss", "val/loss"):
        assert actual.values(name) == pytest.approx(expected.values(name), rel=1e-4)
    for name in ("train/accuracy", "val/accuracy"):
        assert actual.points(name) == expected.points(name)
    torch.testing.assert_close(actual.weights("last"), expected.weights("last"), rtol=1e-3, atol=1e-4)
    final = actual.of(protocol.StatisticsRecorded)[-1].layers[0]
    assert final.series["running_var"] == actual.weights("last")[f"{final.layer}.running_var"].tolist()


def test_four_ranks_with_global_statistics_train_as_one_process_does(command, digits):
    # Uneven shards, and a last batch of three that leaves one rank empty and the others a sample each.
    size, rest = divmod(len(open_dataset(digits).train) - 3, 3)
    assert not rest
    assert size % 4
    regularized = {"type": "normalize_scale", "l2": 0.05}
    patch = {
        "network.layers": [*CONVNET[:-1], regularized, "linear"],
        "network.norm.statistics_group_size": 0,
        "training": {"steps": 6, "batch_size": size, "drop_last": False, "clip_grad_norm": 1.0},
        "training.random_crop": {"padding": 1},
    }
    assert_close_runs(run_here(command({**patch, "resources.ranks": 4})), run_here(command(patch)))
    assert not torch.distributed.is_initialized()


def test_two_ranks_with_local_statistics_train_as_ghost_batches_do(command):
    ranks = run_here(command({"training.steps": 8, "resources.ranks": 2}))
    assert_close_runs(ranks, run_here(command({"training.steps": 8, "network.norm.ghost_batch_size": 32})))


@pytest.mark.slow
def test_groups_of_two_among_four_ranks_train_as_ghost_batches_do(command):
    ranks = run_here(
        command({"training.steps": 8, "resources.ranks": 4, "network.norm.statistics_group_size": 2})
    )
    assert_close_runs(ranks, run_here(command({"training.steps": 8, "network.norm.ghost_batch_size": 32})))


def test_each_rank_resumes_with_its_own_state(command):
    layers = [*CONVNET[:5], "dropout", CONVNET[5], "online_batch_norm", "relu", "linear"]
    patch = {"network.layers": layers, "training": {"steps": 25, "batch_size": 63}, "resources.ranks": 2}
    # Saving must not change a run, so the one that saved at every step also stands for an undisturbed one.
    whole = run_here(command({**patch, "checkpoints.every_seconds": 1e-9}))
    state = whole.of(protocol.StateSaved)[4]
    assert_same_run(whole.resumed(state, run_here(command(patch, resume=state.folder))), whole)


@pytest.mark.slow
def test_ranks_diverge_together(command):
    patch = {"network": {"preset": "mlp", "norm": "none"}, "training.optimizer.lr": 1e6, "resources.ranks": 2}
    assert run_here(command(patch)).outcome.code == "diverged"


@pytest.mark.parametrize(
    ("how", "ranks", "groups"),
    [
        ("shutdown", 2, [2]),
        pytest.param("shutdown", 4, [2, 4], marks=pytest.mark.slow),
        pytest.param("abort", 4, [2, 4], marks=pytest.mark.slow),
    ],
)
def test_after_a_stop_or_a_failure_every_rank_leaves_every_group(
    command, tmp_path, monkeypatch, how, ranks, groups
):
    def stop_or_fail_on_the_leader(event, channel):
        if how == "abort" and statistics_at(2)(event):
            raise RuntimeError("planted")
        stop_when(statistics_at(3))(event, channel)

    def start_recording(arguments, **options):
        return start([sys.executable, leaving.__file__, tmp_path, arguments[-1]], **options)

    start = leader_module.subprocess.Popen
    monkeypatch.setattr(leader_module, "EXIT_SECONDS", DEADLINE_SECONDS)
    monkeypatch.setattr(
        leader_module, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": start_recording})
    )
    patch = {"training.steps": 4, "resources.ranks": ranks, "network.norm.statistics_group_size": 2}
    with leaving.recording(tmp_path):
        run = run_here(command(patch), stop_or_fail_on_the_leader)

    assert isinstance(run.outcome, protocol.Failed if how == "abort" else protocol.Stopped), run.log
    assert [state.step for state in run.of(protocol.StateSaved)] == ([] if how == "abort" else [3])
    left = [sorted(file.read_text().splitlines()) for file in tmp_path.iterdir()]
    assert left == [[f"{how} {size}" for size in groups]] * ranks
    assert not torch.distributed.is_initialized()


def test_ranks_use_only_loopback_and_a_dead_one_crashes_the_attempt(command, tmp_path):
    with TrainingProcess(tmp_path) as process:
        process.send(command({"training.steps": 10**8, "resources.ranks": 2}))
        process.events_until(lambda event: isinstance(event, protocol.Progress))
        leader = psutil.Process(process.child.pid)
        (follower,) = leader.children()
        addresses = {socket.laddr.ip for rank in (leader, follower) for socket in rank.net_connections()}
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)

        follower.kill()
        *_, last = process.until_outcome()
        assert last == protocol.Logged(message="Rank 1 was killed by signal 9.")
        assert process.child.wait(DEADLINE_SECONDS) == 1
