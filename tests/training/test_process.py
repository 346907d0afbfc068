"""The real process, over its pipes."""

import resource
import sys

import psutil
import pytest

from normlab_workers import protocol
from normlab_workers.process import doctor
from normlab_workers.runtime.devices import find_devices
from tests.training.process import DEADLINE_SECONDS, TrainingProcess
from tests.training.runs import Run, assert_same_run, run_here

ENDLESS = {"training.steps": 10**8}


def is_progress(event):
    return isinstance(event, protocol.Progress)


def test_it_reports_its_devices_and_trains_as_this_process_does(process, command):
    (report,) = process.ready.devices
    assert (report.device, report.backend, report.problem) == ("cpu", "cpu", None)
    process.send(protocol.Stop(resumable=True))  # idle, so it must not reach the next run
    assert_same_run(process.train(command()), run_here(command()))


def test_it_stops_when_asked_and_goes_on_to_the_next_run(process, command):
    process.send(command(ENDLESS))
    events = process.events_until(is_progress)
    process.send(protocol.Stop(resumable=True))
    run = Run(events + process.until_outcome())
    assert run.outcome == protocol.Stopped()
    assert run.of(protocol.StateSaved)[-1].step == run.steps("train/loss")[-1]
    assert isinstance(process.train(command()).outcome, protocol.Succeeded)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_run_that_cannot_allocate_is_out_of_memory(process, command):
    child = psutil.Process(process.child.pid)
    soft, hard = child.rlimit(resource.RLIMIT_AS)
    child.rlimit(resource.RLIMIT_AS, (child.memory_info().vms + 2**30, hard))
    layers = [{"type": "conv", "channels": 2**17, "kernel": 1}, "global_avg_pool", "linear"]
    run = process.train(command({"network.layers": layers, "training.batch_size": 1024}))
    child.rlimit(resource.RLIMIT_AS, (soft, hard))
    assert run.outcome.code == "out_of_memory"
    assert "batch_size" in run.outcome.message


def test_it_exits_at_the_end_of_its_input_even_while_it_trains(process, command):
    process.send(command(ENDLESS))
    process.events_until(is_progress)
    process.child.stdin.close()
    assert process.child.wait(DEADLINE_SECONDS) == 0


@pytest.mark.slow
def test_its_memory_does_not_grow_from_run_to_run(command, tmp_path):
    with TrainingProcess(tmp_path) as process:
        resident = []
        for index in range(100):
            patch = {"training.steps": 3, "seeds": [index], "network.layers.0.channels": 4 + index % 5}
            assert isinstance(process.train(command(patch)).outcome, protocol.Succeeded)
            resident.append(psutil.Process(process.child.pid).memory_info().rss)
    assert min(resident[-10:]) - min(resident[30:40]) < 4 * 2**20


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(ValueError, match="there is no GPU 99"):
        find_devices("99")


def test_the_doctor_names_the_back_end_and_the_threading_layer(capsys):
    assert doctor.main() == 0
    printed = capsys.readouterr().out
    assert "back end cpu, kernel check passed" in printed
    assert "threading layer " in printed
