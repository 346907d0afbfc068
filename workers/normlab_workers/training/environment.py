"""The process-wide settings that one run needs, and that must not outlive it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from normlab_kernels import use_backend
from normlab_workers.protocol import Train


@contextmanager
def run_environment(command: Train, device: torch.device, reference: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(command.threads)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if reference:
            stack.enter_context(use_backend("reference"))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))
        yield
