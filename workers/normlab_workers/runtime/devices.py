"""The devices of this machine, and whether the project's kernels are right on each."""

import copy
import functools
import platform
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch

from normlab.records import DeviceReport
from normlab.settings import Settings
from normlab_kernels import BatchNorm1d, backend_name, use_backend
from normlab_workers.protocol import Train
from normlab_workers.runtime.precision import true_float32

CPU = torch.device("cpu")

# By CUDA's major version, from NVIDIA's table of minor version compatibility.
OLDEST_DRIVERS = {"12": 525, "13": 580}
# 2.14 is the last PyTorch with a build for CUDA 12.
INSTALL_CUDA_12 = "pip install torch==2.14.1+cu126 --extra-index-url https://download.pytorch.org/whl/cu126"


def find_devices(gpus: str) -> list[torch.device]:
    """The CPU, and the GPUs named: "0,1", "" or "all", which means all that PyTorch can compute on."""
    if gpus == "all":
        if _uses_kernels():
            # Before this process takes a card: one in exclusive mode would then refuse the check's process.
            with ThreadPoolExecutor() as pool:
                list(pool.map(check_device, listed_gpus()))
        return [CPU, *filter(_is_usable, listed_gpus())]
    present, named = [str(gpu.index) for gpu in listed_gpus()], gpus.replace(",", " ").split()
    if missing := [index for index in named if index not in present]:
        raise ValueError(f"there is no GPU {missing[0]}: PyTorch {torch.__version__} finds {len(present)}")
    return [CPU, *(torch.device("cuda", int(index)) for index in named)]


def listed_gpus() -> list[torch.device]:
    """PyTorch takes this count from the driver's management library, and never tries the cards."""
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _is_usable(gpu: torch.device) -> bool:
    """Tries stock operators alone: PyTorch's own kernels, cuDNN's and cuBLAS's."""
    try:
        image = torch.ones(1, 1, 2, 2, device=gpu)
        (torch.conv2d(image, image) @ image[..., :1, :]).sum().item()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        warning = f"WARNING: {gpu} IS LEFT OUT, because PyTorch cannot compute on it: {cause}"
        print(f"{warning}\n{_what_to_install()}", file=sys.stderr, flush=True)
        return False
    return True


def _what_to_install() -> str:
    cuda = str(torch.version.cuda).partition(".")[0]
    advice = [f"PyTorch {torch.__version__} is built for CUDA {torch.version.cuda}."]
    if cuda in OLDEST_DRIVERS:
        advice.append(f"It needs NVIDIA's driver {OLDEST_DRIVERS[cuda]} or newer: `nvidia-smi` shows yours.")
    if cuda == "13":
        advice.append(
            f"For a driver from {OLDEST_DRIVERS['12']} on, or a card older than Turing, install a build for "
            f"CUDA 12: `{INSTALL_CUDA_12}`."
        )
    return " ".join(advice)


def rank_devices(command: Train) -> list[torch.device]:
    """By rank. Only those of this node mean anything."""
    resources = command.spec.resources
    return (
        [torch.device("cuda", index) for index in command.gpus] or [CPU] * resources.ranks
    ) * resources.nodes


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextmanager
def job_environment(threads: int, device: torch.device, reference: bool) -> Iterator[None]:
    """The process-wide settings that one job needs, and that must not outlive it."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if reference:
            stack.enter_context(use_backend("reference"))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(true_float32())
        yield


@functools.cache
def check_device(device: torch.device) -> DeviceReport:
    """The reference runs the layers there if the kernels fail their check, or are turned off."""
    if not _uses_kernels():
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name()
        return DeviceReport(device=str(device), name=name, backend="reference")
    name, problem = _check_gpu(device) if device.type == "cuda" else (_cpu_name(), _check_cpu())
    backend = "reference" if problem else backend_name(device)
    return DeviceReport.model_validate(
        {"device": str(device), "name": name, "backend": backend, "problem": problem}
    )


def _uses_kernels() -> bool:
    return Settings().worker_backend == "auto"


def _cpu_name() -> str:
    return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"


def _check_gpu(device: torch.device) -> tuple[str, str | None]:
    from normlab_kernels.cuda import self_check

    check = self_check(device)
    return check.device, None if check.passed else check.detail


def _check_cpu() -> str | None:
    """One small layer only: each further kernel would be compiled before a run that may not use it."""
    layer = BatchNorm1d(8, activation="relu")
    with use_backend("reference"):
        expected = _output_and_gradient(copy.deepcopy(layer))
    try:
        torch.testing.assert_close(_output_and_gradient(layer), expected, rtol=1e-4, atol=1e-4)
    except Exception as error:  # a compiler that fails to load counts as much as a wrong number
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return None


def _output_and_gradient(layer: BatchNorm1d) -> list[torch.Tensor]:
    x, gradient = torch.randn(2, 16, 8, generator=torch.Generator().manual_seed(0))
    y = layer(x.requires_grad_())
    return [y, *torch.autograd.grad(y, x, gradient)]
