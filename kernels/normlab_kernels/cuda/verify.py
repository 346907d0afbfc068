"""Checks the kernels against the reference, on the card that is about to run them."""

import itertools
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from normlab_kernels import reference
from normlab_kernels.backend import (
    Backend,
    BatchNormOptions,
    Control,
    OnlineOptions,
    RowNormOptions,
    Running,
    VectorNormOptions,
)
from normlab_kernels.cuda.backend import backend_for

# The most that an error's norm may be, as a share of the result's. Half precision only rounds the outputs.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 1e-3}
# Enough to compile every case's kernels. A kernel that takes longer is taken to hang.
PATIENCE_SECONDS = 180
_REPORT = "self-check: "


@dataclass(frozen=True)
class SelfCheck:
    passed: bool
    device: str
    detail: str


class Case(NamedTuple):
    layer: Callable[[Backend, Tensor, Tensor, Tensor], dict[str, Tensor | None]]
    shape: tuple[int, int, int, int]
    dtype: torch.dtype = torch.float32
    layout: torch.memory_format = torch.contiguous_format

    def __str__(self) -> str:
        layout = " channels-last" * (self.layout == torch.channels_last)
        return f"{self.layer.__name__[1:].replace('_', ' ')} on {self.dtype}{layout} {self.shape}"


def self_check(device: torch.device | str) -> SelfCheck:
    """Whether the CUDA kernels compile, launch and give the reference's answers on this GPU. Never raises.

    They run in a process of their own, since a kernel that faults leaves CUDA unusable in its process.
    """
    name = str(device)
    if name == "cuda" and torch.cuda.is_initialized():
        name = f"cuda:{torch.cuda.current_device()}"
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", f"from {__name__} import report; report({name!r})"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return SelfCheck(False, name, f"the check did not end within {PATIENCE_SECONDS} s")
    except OSError as error:
        return SelfCheck(False, name, f"the check cannot be started: {_one_line(error)}")
    if result := child.stdout.partition(_REPORT)[2]:
        return SelfCheck(**json.loads(result.splitlines()[0]))
    last_words = " ".join(child.stderr.split())[-500:]
    return SelfCheck(
        False, name, f"the check's process ended with status {child.returncode}. {last_words}".strip()
    )


def report(device: str) -> None:
    """The work of the check's own process."""
    print(_REPORT + json.dumps(asdict(check_in_this_process(device))), flush=True)


def check_in_this_process(device: torch.device | str) -> SelfCheck:
    name = str(device)
    try:
        device = torch.device(device)
        name = torch.cuda.get_device_name(device)
        backend = backend_for(device)
    except Exception as error:
        return SelfCheck(False, name, f"the kernels cannot be loaded: {_one_line(error)}")
    return check_backend(backend, device, name)


def check_backend(backend: Backend, device: torch.device, name: str) -> SelfCheck:
    cases = list(_cases())
    for case in cases:
        try:
            fault = _first_mismatch(case, backend, device)
        except Exception as error:
            fault = _one_line(error)
        if fault:
            return SelfCheck(False, name, f"{case}: {fault}")
    return SelfCheck(True, name, f"{len(cases)} cases match the reference, forward and backward")


def _cases() -> Iterator[Case]:
    # The long shape does not fit on chip, so blocks split it.
    short, long = (4, 8, 4, 4), (1, 4, 256, 256)
    for layer, layout in itertools.product(
        (_batch_norm, _online_batch_norm, _normalize_scale), (torch.contiguous_format, torch.channels_last)
    ):
        yield Case(layer, short, layout=layout)
    yield Case(_batch_norm, short, torch.bfloat16, torch.channels_last)
    yield Case(_batch_norm, (3, 5, 3, 3), torch.float16)
    yield Case(_batch_norm, long)
    yield Case(_l2_norm, long)
    yield Case(_layer_norm, (2, 3, 5, 768))
    yield Case(_rms_norm, (2, 3, 5, 64), torch.bfloat16)
    for layout in (torch.contiguous_format, torch.channels_last):
        yield Case(_masked_group_norm, short, layout=layout)


def _first_mismatch(case: Case, backend: Backend, device: torch.device) -> str | None:
    generator = torch.Generator().manual_seed(0)
    x, grad = (
        (torch.randn(case.shape, generator=generator) + 1).to(case.dtype, memory_format=case.layout)
        for _ in range(2)
    )
    weight = torch.rand(case.shape[1], generator=generator) + 0.5
    # The reference runs on the CPU, where a faulty card cannot touch it.
    expected = case.layer(reference, x, grad, weight)
    actual = case.layer(backend, x.to(device), grad.to(device), weight.to(device))
    for name, right in expected.items():
        result = actual[name]
        assert right is not None
        error = math.inf if result is None else _relative_error(result.cpu(), right)
        if not error <= TOLERANCES[right.dtype]:
            return f"{name} is off by {error:.2g} of its size"
    return None


def _relative_error(result: Tensor, right: Tensor) -> float:
    return float((result.double() - right.double()).norm() / right.double().norm())


def _batch_norm(backend: Backend, x: Tensor, grad: Tensor, weight: Tensor) -> dict[str, Tensor | None]:
    running = _running(weight)
    options = BatchNormOptions(eps=1e-5, momentum=0.1, relu=True, batch_statistics=True)
    y, statistics = backend.batch_norm_forward(x, grad, weight, weight, running, options)
    # x stands in for y as the mask: both back ends get the same one, whatever they round to near zero.
    gradients = backend.batch_norm_backward(grad, x, x, weight, weight, statistics, options)
    stored = options._replace(batch_statistics=False)
    y_in_eval, _ = backend.batch_norm_forward(x, None, weight, weight, running, stored)
    _, mean, m2 = backend.channel_moments(x)
    results = {"y": y, "running_var": running.var, "y in eval mode": y_in_eval}
    return results | {"the mean": mean.float(), "M2": m2.float()} | _named(gradients._asdict())


def _online_batch_norm(backend: Backend, x: Tensor, grad: Tensor, weight: Tensor) -> dict[str, Tensor | None]:
    running, control = _running(weight), Control(torch.zeros_like(weight), torch.zeros_like(weight))
    options = OnlineOptions(eps=1e-5, momentum=0.1, relu=True, track_variance=True)
    y, statistics = backend.online_forward(x, grad, weight, weight, running, options)
    gradients = backend.online_backward(grad, x, x, weight, weight, statistics, control, options)
    return {"y": y, "running_var": running.var, "control_scale": control.scale} | _named(gradients._asdict())


def _normalize_scale(backend: Backend, x: Tensor, grad: Tensor, weight: Tensor) -> dict[str, Tensor | None]:
    options = VectorNormOptions(p=3.0, eps=1e-10, whole_sample=False)
    dx, weight_grad = backend.vector_norm_backward(grad, x, weight, options)
    return {"y": backend.vector_norm_forward(x, weight, options)} | _named({"x": dx, "weight": weight_grad})


def _l2_norm(backend: Backend, x: Tensor, grad: Tensor, _: Tensor) -> dict[str, Tensor | None]:
    options = VectorNormOptions(p=2.0, eps=0.0, whole_sample=True)
    dx = backend.vector_norm_backward(grad, x, None, options)[0]
    return {"y": backend.vector_norm_forward(x, None, options)} | _named({"x": dx})


def _masked_group_norm(backend: Backend, x: Tensor, grad: Tensor, weight: Tensor) -> dict[str, Tensor | None]:
    options = BatchNormOptions(1e-5, 0.0, False, True, len(x), silu=True, group_channels=2)
    mask = (grad[:, 0] > 0).float().contiguous()
    y, statistics = backend.batch_norm_forward(x, None, weight, weight, None, options, None, mask)
    dx, _, *others = backend.batch_norm_backward(
        grad, x, None, weight, weight, statistics, options, None, mask
    )
    return {"y": y} | _named({"x": dx, "weight": others[0], "bias": others[1]})


def _layer_norm(
    backend: Backend, x: Tensor, grad: Tensor, weight: Tensor, centred: bool = True
) -> dict[str, Tensor | None]:
    options = RowNormOptions(x.shape[-1], 1e-5, centred, rounds_before_weight=False)
    weight = x[0, 0, 0].float()
    y, stream, statistics = backend.row_norm_forward(x, grad, weight, weight, options)
    dx, weight_grad, bias_grad = backend.row_norm_backward(
        grad, x, stream, weight, weight, statistics, options
    )
    return {"y": y, "the sum": stream} | _named({"x": dx, "weight": weight_grad, "bias": bias_grad})


def _rms_norm(backend: Backend, x: Tensor, grad: Tensor, weight: Tensor) -> dict[str, Tensor | None]:
    return _layer_norm(backend, x, grad, weight, centred=False)


def _running(weight: Tensor) -> Running:
    return Running(torch.zeros_like(weight), torch.ones_like(weight), weight.new_zeros((), dtype=torch.int64))


def _named(gradients: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
    return {f"the gradient of {name}": gradient for name, gradient in gradients.items()}


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]
