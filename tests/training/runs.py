"""Runs of the trainer in this process, with their events sorted for a test to look at."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file

from normlab.datasets.format import read_manifest
from normlab.limits import Limits
from normlab.spec import apply_patch, plan_experiment
from normlab_workers import protocol
from normlab_workers.jobs.train import train, train_stack
from normlab_workers.runtime.channel import Channel

CONVNET = [
    {"type": "conv", "channels": 8},
    "norm",
    "relu",
    "max_pool",
    "flatten",
    {"type": "linear", "features": 16},
    "norm",
    "relu",
    "linear",
]


def make_command(dataset, scratch, patch=None, resume=None):
    document = {"dataset": "data", "network": {"layers": CONVNET}, "training": {"epochs": 2}}
    facts = read_manifest(dataset).facts()
    (run,) = plan_experiment(
        apply_patch(document, patch or {}), lambda name: facts, Limits(max_run_memory_bytes=2**60)
    ).runs
    return protocol.Train(
        spec=run.spec,
        dataset_folder=dataset,
        work_folder=Path(tempfile.mkdtemp(dir=scratch)),
        resume_folder=resume,
        gpus=[],
        threads=1,
    )


@dataclass
class Run:
    events: list = field(default_factory=list)

    @property
    def outcome(self):
        return self.events[-1]

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def points(self, name):
        series = [event.series[name] for event in self.of(protocol.Progress) if name in event.series]
        return [point for part in series for point in zip(part.steps, part.values, strict=True)]

    def values(self, name):
        return [value for _, value in self.points(name)]

    def steps(self, name):
        return [step for step, _ in self.points(name)]

    def checkpoint(self, ref):
        return [event for event in self.of(protocol.CheckpointWritten) if ref in event.refs][-1]

    def weights(self, ref):
        return load_file(self.checkpoint(ref).folder / "model.safetensors")

    @property
    def log(self):
        return "\n".join(event.message for event in self.of(protocol.Logged))

    def resumed(self, state, rest):
        """The whole run as its supervisor keeps it: these events up to a saved state, and then the rest."""
        return Run(self.events[: self.events.index(state)] + rest.events)


def run_here(command, on_event=None, publish=True):
    """`on_event(event, channel)` sees each event as it is sent."""
    run = Run()

    def send(event):
        # Through JSON, as the supervisor gets it.
        run.events.append(protocol.EVENTS.validate_json(event.model_dump_json()))
        if on_event:
            on_event(event, channel)

    channel = Channel(send)
    send(train(command, channel, publish=publish))
    return run


def run_stacked(commands, on_event=None):
    """`on_event(member, event, channel)` sees each event as it is sent, with that member's channel."""
    runs = [Run() for _ in commands]

    def send(sent):
        own = protocol.EVENTS.validate_json(sent.model_dump_json())
        runs[own.member].events.append(own.event)
        if on_event:
            on_event(own.member, own.event, channel.members[own.member])

    channel = Channel(send, len(commands))
    train_stack(protocol.TrainStack(runs=commands), channel)
    return runs


def stop_when(condition, resumable=True):
    def on_event(event, channel):
        if condition(event):
            channel.stop = protocol.Stop(resumable=resumable)

    return on_event


def statistics_at(step):
    return lambda event: isinstance(event, protocol.StatisticsRecorded) and event.step >= step


def assert_same_run(actual, expected):
    """Bit for bit, apart from the speed."""
    assert isinstance(actual.outcome, protocol.Succeeded), actual.log
    speed = {"results": {"samples_per_second"}}
    assert actual.outcome.model_dump_json(exclude=speed) == expected.outcome.model_dump_json(exclude=speed)
    for name in {name for event in expected.of(protocol.Progress) for name in event.series}:
        assert actual.points(name) == expected.points(name), name
    statistics = [
        [e.model_dump_json() for e in run.of(protocol.StatisticsRecorded)] for run in (actual, expected)
    ]
    assert statistics[0] == statistics[1]
    for ref in {ref for event in expected.of(protocol.CheckpointWritten) for ref in event.refs}:
        torch.testing.assert_close(actual.weights(ref), expected.weights(ref), rtol=0, atol=0, equal_nan=True)
        assert actual.checkpoint(ref).scores == expected.checkpoint(ref).scores
