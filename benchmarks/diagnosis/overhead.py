"""The time that the probes take in a run of about a minute, against the rest of the same run."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from benchmarks.diagnosis.runs import Lab
from normlab.diagnosis.measuring.recorder import Recorder
from normlab.spec import Document
from normlab_workers.jobs.train import train
from normlab_workers.protocol import Succeeded
from normlab_workers.runtime.channel import Channel
from normlab_workers.training import conclusion

NETWORKS: dict[str, Document] = {
    "mlp": {"preset": {"type": "mlp"}},
    "convnet": {"preset": {"type": "convnet"}},
    "resnet": {"preset": {"type": "resnet"}},
}
# Everything that training calls to measure.
_PROBES = [(Recorder, "initial"), (Recorder, "_observe"), (Recorder, "_row"), (conclusion, "examine")]
_TRIAL_STEPS = 30


def overhead(lab: Lab, seconds: float) -> Iterator[str]:
    yield "| Network | Steps | Run | Probes | Added |"
    yield "| --- | --- | --- | --- | --- |"
    for name, network in NETWORKS.items():
        _timed(lab, network, 2)  # Compiles the kernels.
        steps = max(round(seconds * _timed(lab, network, _TRIAL_STEPS)[2]), 1)
        # Recording every step slows the trial, so a longer one corrects the estimate.
        steps = max(round(seconds * _timed(lab, network, max(steps // 10, 1))[2]), 1)
        whole, probing, _ = _timed(lab, network, steps)
        yield f"| {name} | {steps:,} | {whole:.1f} s | {probing:.2f} s | {probing / (whole - probing):.1%} |"


def _timed(lab: Lab, network: Document, steps: int) -> tuple[float, float, float]:
    """The run's seconds, those of them spent in the probes, and its steps in a second."""
    spec = lab.spec({"dataset": "fashion-plain", "network": network, "training": {"steps": steps}})
    spans: list[float] = []
    with ExitStack() as patches:
        for owner, name in _PROBES:
            patches.enter_context(patch.object(owner, name, _clocked(getattr(owner, name), spans)))
        started = time.perf_counter()
        outcome = train(lab.command(spec), Channel(lambda _: None), publish=False)
        whole = time.perf_counter() - started
    assert isinstance(outcome, Succeeded), outcome
    return whole, sum(spans), outcome.results.samples_per_second / spec.training.batch_size


def _clocked(function: Callable[..., Any], spans: list[float]) -> Callable[..., Any]:
    def clocked(*arguments: Any, **keywords: Any) -> Any:
        earlier, started = len(spans), time.perf_counter()
        result = function(*arguments, **keywords)
        # It takes the place of the spans inside it.
        spans[earlier:] = [time.perf_counter() - started]
        return result

    return clocked
