"""What the loop asks of its ranks: nothing when it is alone, and a few collectives when it is not."""

import os
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from normlab_kernels.ranks import waiting
from normlab_workers.protocol import NodeOrders

# Leaving a group can hang on a rank that has died. The process then exits, and the run resumes in another.
LEAVING_SECONDS = 30
# Another node may still be downloading the dataset.
MEETING_TIME = timedelta(minutes=30)
FEWEST_TIMED_STEPS, REPORT_SECONDS = 5, 2


class Ranks:
    """A single rank, for which each operation is trivial."""

    rank = 0
    size = 1

    def shard(self, samples: int) -> slice:
        """This rank's part of a batch. The first ranks get one sample more; the last may get none."""
        each, rest = divmod(samples, self.size)
        start = self.rank * each + min(self.rank, rest)
        return slice(start, start + each + (self.rank < rest))

    def backward(self, loss: Tensor, share: float, parameters: Sequence[Tensor]) -> Tensor:
        """From the mean loss over a `share` of the batch, sets the whole's gradients and returns its loss."""
        loss.backward()
        return loss.detach()

    def agree(self, decision: int) -> int:
        """The first rank's decision."""
        return decision

    def total(self, values: Tensor) -> Tensor:
        return values

    def gather(self, values: Tensor) -> Tensor:
        """Each rank's values, stacked on the CPU."""
        return values.cpu()[None]

    def averaged(self, model: nn.Module) -> AbstractContextManager[None]:
        """Within the block, the model's running values are their mean over the ranks."""
        return nullcontext()


class SeveralRanks(Ranks):
    """Every rank must make the same calls in the same order."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.report_waiting: Callable[[float], None] | None = None
        self._aborting = threading.Lock()
        self._shared_store: Store | None = None
        self._shares: list[float] = []
        self._last_step: tuple[float, float] | None = None
        self._report_at = 0.0

    def connect(self, rendezvous: Path | NodeOrders, device: torch.device) -> None:
        """The ranks of one worker meet in a file, and those of several in the first rank's store."""
        store: Store
        if isinstance(rendezvous, Path):
            interface, store = socket.if_indextoname(1), FileStore(str(rendezvous), self.size)
        else:
            interface = rendezvous.interface
            store = self._shared_store = _open_store(rendezvous, is_host=self.rank == 0)
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=f"={interface}")
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)

    def disconnect(self) -> None:
        """Destroys every group, the layers' subgroups too. NCCL needs all ranks to do so together."""
        with _exit_if_stuck():
            if (
                store := self._shared_store
            ) is not None:  # Another node may still have a use for this rank's sockets.
                if store.add("finished", 1) == self.size:
                    store.set("all finished", "")
                with suppress(dist.DistError):  # Its host has seen that, and has closed it.
                    store.wait(["all finished"])
            dist.destroy_process_group()
            self._shared_store = None

    def abort(self) -> None:
        """Leaves every group without waiting for the other ranks. Any thread may call it."""
        with _exit_if_stuck(), self._aborting:
            if dist.group.WORLD is None:
                return
            # Only this private function aborts the subgroups too, in the one NCCL call that cannot deadlock.
            if abort_all := getattr(dist.distributed_c10d, "_abort_process_group", None):
                abort_all()
            else:
                dist.group.WORLD.abort()
                dist.destroy_process_group()

    def backward(self, loss: Tensor, share: float, parameters: Sequence[Tensor]) -> Tensor:
        # One buffer in a fixed order. DistributedDataParallel regroups its buckets after a process's first
        # step. With 3 ranks that changed the bits of 24% of the gradients (`benchmarks.stock_parts`), so a
        # resumed run would not end as an undisturbed one does.
        weighted = loss * (share * self.size)
        weighted.backward()
        loss = weighted.detach() if share else torch.zeros_like(loss)  # the mean of no samples is NaN
        # The same on every rank: a pretrained network may have a part that it never runs.
        reached = (parameter for parameter in parameters if parameter.grad is not None)
        parts = [*map(_flat_gradient, reached), loss.view(1)]
        sums = torch.cat(parts)
        with waiting:
            dist.all_reduce(sums)
        self._time_step()
        torch.split_with_sizes_copy(sums.div_(self.size), [len(part) for part in parts], out=parts)
        return loss

    def _time_step(self) -> None:
        """It reports a median, which leaves out the steps that also validate or save."""
        if self.report_waiting is None:
            return
        now = time.monotonic()
        if self._last_step:
            self._shares.append((waiting.seconds - self._last_step[1]) / (now - self._last_step[0]))
        self._last_step = now, waiting.seconds
        if len(self._shares) >= FEWEST_TIMED_STEPS and now >= self._report_at:
            self.report_waiting(statistics.median(self._shares))
            self._shares, self._report_at = [], now + REPORT_SECONDS

    def agree(self, decision: int) -> int:
        shared = torch.tensor(decision)  # on the CPU, so that it never waits for a GPU
        with waiting:
            dist.broadcast(shared, src=0)
        return int(shared)

    def total(self, values: Tensor) -> Tensor:
        values = values.clone()
        dist.all_reduce(values)
        return values

    def gather(self, values: Tensor) -> Tensor:
        gathered = torch.empty((self.size, *values.shape), dtype=values.dtype)
        dist.all_gather(list(gathered), values.cpu())
        return gathered

    @contextmanager
    def averaged(self, model: nn.Module) -> Iterator[None]:
        buffers = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
        own = torch.cat([buffer.view(-1) for buffer in buffers])
        # In float64, the mean of equal values is exactly that value.
        _scatter(self.total(own.double()) / self.size, buffers)
        try:
            yield
        finally:
            _scatter(own, buffers)


def _open_store(node: NodeOrders, *, is_host: bool) -> Store:
    # With a socket of its own making, it would listen on every interface.
    address = node.store_host, node.store_port
    listener = socket.create_server(address, backlog=socket.SOMAXCONN).detach() if is_host else None
    return TCPStore(*address, None, is_host, MEETING_TIME, wait_for_workers=False, master_listen_fd=listener)


@contextmanager
def _exit_if_stuck() -> Iterator[None]:
    timer = threading.Timer(LEAVING_SECONDS, os._exit, [1])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _flat_gradient(parameter: Tensor) -> Tensor:
    """A view in memory order, whichever the layout."""
    assert parameter.grad is not None
    return parameter.grad.as_strided((parameter.numel(),), (1,))


def _scatter(values: Tensor, buffers: list[Tensor]) -> None:
    for buffer, part in zip(buffers, values.split([buffer.numel() for buffer in buffers]), strict=True):
        buffer.copy_(part.view_as(buffer))
