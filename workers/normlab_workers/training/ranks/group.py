"""What the loop asks of its ranks: nothing when it is alone, and a few collectives when it is not."""

import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

# Leaving a group can hang on a rank that has died. The process then exits, and the run resumes in another.
LEAVING_SECONDS = 30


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
        self._aborting = threading.Lock()

    def connect(self, rendezvous: Path, device: torch.device) -> None:
        # The ranks meet in a file, because a TCPStore would listen on every interface.
        loopback = socket.if_indextoname(1)
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        store = dist.FileStore(str(rendezvous), self.size)  # type: ignore[attr-defined]
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)

    def disconnect(self) -> None:
        """Destroys every group, the layers' subgroups too. NCCL needs all ranks to do so together."""
        with _exit_if_stuck():
            dist.destroy_process_group()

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
        dist.all_reduce(sums := torch.cat(parts))
        torch.split_with_sizes_copy(sums.div_(self.size), [len(part) for part in parts], out=parts)
        return loss

    def agree(self, decision: int) -> int:
        shared = torch.tensor(decision)  # on the CPU, so that it never waits for a GPU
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
