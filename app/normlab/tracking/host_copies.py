"""Reads tensors without making the host wait for a CUDA device."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

Receiver = Callable[[Tensor], None]


class HostCopies:
    """Each copy is queued behind the device's work, and handed over by a later call, once it has arrived.

    Only the training thread calls it: a CUDA call from another would break a graph that is being captured.
    """

    def __init__(self) -> None:
        self._under_way: deque[tuple[torch.cuda.Event | None, Tensor, Receiver]] = deque()

    def request(self, tensor: Tensor, receive: Receiver) -> None:
        """`receive` gets the values that `tensor` has now, on the CPU, in the order of the requests."""
        if tensor.is_cuda:
            copy, arrival = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
            arrival.record(torch.cuda.current_stream(tensor.device))
            self._under_way.append((arrival, copy, receive))
        elif self._under_way:
            self._under_way.append((None, tensor.to("cpu", copy=True), receive))
        else:
            receive(tensor.cpu())

    def collect(self, *, wait: bool = False) -> None:
        while self._under_way:
            arrival, copy, receive = self._under_way[0]
            if arrival is not None and wait:
                arrival.synchronize()
            elif arrival is not None and not arrival.query():
                return
            self._under_way.popleft()
            receive(copy.clone())  # So that the pinned memory is freed here, and not by another thread.
