"""A `cuda:0` for machines that have none, on any build of PyTorch.

    with fake_gpu() as gpu:
        model.to(gpu.device)(inputs.to(gpu.device))
    assert not gpu.reads

Its tensors are real CPU tensors whose storage carries a mark, so they compute real values. They answer
`cuda:0` for their device, and what a card would refuse raises: an operator on tensors of both devices,
`.numpy()`, or drawing from a CPU generator. The block fails at its end even if the code swallowed that error.
`reads` lists each place where the host would wait for the card.

It is one device in one thread of this process. No gradient can flow from one device to the other.
"""

import sys
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from normlab_kernels import dispatch, reference
from normlab_kernels.cuda.verify import check_in_this_process

aten = torch.ops.aten

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
NAME = "Fake GPU"

DEVICE_PROPERTIES = {
    Tensor.device.__get__: GPU,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: GPU.index,
}
COPIES = {aten.copy_, aten._foreach_copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Beside the pointwise ones, these take a CPU tensor of no dimensions as a number.
TAKE_SCALARS = {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.where, aten.floor_divide}
# Their result, or its shape, depends on values that the host must fetch.
WAITING = {
    *(aten._local_scalar_dense, aten.equal, aten.allclose),
    *(aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.unique_dim),
}


class Event(NamedTuple):
    what: str
    where: str
    """The nearest caller outside PyTorch, as `file.py:function`."""


@dataclass
class FakeGpu:
    device: torch.device = GPU
    faults: list[Event] = field(default_factory=list)
    reads: list[Event] = field(default_factory=list)
    creating_on_gpu: bool = False
    """Where the present call puts a tensor that it makes from nothing."""
    named_device: torch.device | None = None
    """The device that the present call names, which overrides that of its inputs."""

    def refuse(self, what, error=RuntimeError):
        self.faults.append(Event(what, _caller()))
        raise error(what)

    def read(self, what):
        self.reads.append(Event(what, _caller()))


@contextmanager
def fake_gpu(*, backend=reference, free_bytes=2**33):
    """normlab's layers run on `backend` there: the reference, or the CUDA kernels on their emulator."""
    gpu = FakeGpu()
    functions = _Functions(gpu)
    with ExitStack() as stack:
        for target, stand_in in _stand_ins(functions, backend, free_bytes).items():
            stack.enter_context(patch(target, stand_in))
        stack.callback(dispatch._kernels.cache_clear)
        dispatch._kernels.cache_clear()
        with _Operators(gpu), functions:
            yield gpu
    assert not gpu.faults, f"A GPU would have refused: {gpu.faults}"


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_fake_gpu", False)


def _mark(tensors):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(tensors):
            tensor.untyped_storage().on_fake_gpu = True


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _caller():
    frame, library = sys._getframe(), str(Path(torch.__file__).parent)
    while frame.f_code.co_filename.startswith((library, __file__)):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}"


class _Functions(TorchFunctionMode):
    """The Python side: it answers for the device, and takes `cuda` out of the arguments."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if args and isinstance(args[0], Tensor) and on_gpu(args[0]):
            if function in DEVICE_PROPERTIES:
                return DEVICE_PROPERTIES[function]
            if function in (Tensor.numpy, Tensor.__array__):
                self._gpu.refuse("can't convert a cuda:0 tensor to numpy", TypeError)
            if function is Tensor.tolist:
                self._gpu.read("tolist")
            if function is Tensor.__deepcopy__:
                with _disable_current_modes():
                    copy = function(*args)
                _mark(copy)
                return copy
            if function is torch.nn.functional.group_norm:
                args = (args[0].contiguous(), *args[1:])  # As CUDA's does.
        if function in (Tensor.to, Tensor.cuda, Tensor.cpu):
            return self._move(function, args[0], args[1:], kwargs)
        if function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        if kwargs.get("device") is not None:
            return self._create(function, args, kwargs)
        with self._placing(None, any(map(on_gpu, _tensors(args, kwargs)))):
            self._check_generator(kwargs)
            result = function(*args, **kwargs)
            if function is Tensor.new_tensor and on_gpu(args[0]):
                _mark(result)
            return result

    def _move(self, function, tensor, args, kwargs):
        here, copy = GPU if on_gpu(tensor) else CPU, kwargs.pop("copy", False)
        if function is Tensor.to:
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], Tensor) and on_gpu(args[0]):
                device = GPU
        else:
            device, dtype, layout = GPU if function is Tensor.cuda else CPU, None, kwargs.get("memory_format")
        device = device or here
        if device.type not in ("cpu", "cuda"):
            return tensor.to(*args, **kwargs)
        crosses = device.type != here.type
        if crosses and device == CPU:
            self._gpu.read("copy to the host")
        with self._placing(device, device.type == "cuda"):
            options = {"copy": copy or crosses, "memory_format": layout or torch.preserve_format}
            return tensor.to(dtype or tensor.dtype, **options)

    def _create(self, function, args, kwargs):
        device = torch.device(kwargs["device"])
        if device.type not in ("cpu", "cuda"):
            return function(*args, **kwargs)
        if function in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor):
            return self._move(Tensor.to, function(*args, **kwargs | {"device": CPU}), [device], {})
        with self._placing(device, device.type == "cuda"):
            self._check_generator(kwargs)
            return function(*args, **kwargs | {"device": CPU})

    def _check_generator(self, kwargs):
        if self._gpu.creating_on_gpu and kwargs.get("generator") not in (None, torch.default_generator):
            self._gpu.refuse("Expected a 'cuda' device type for generator but found 'cpu'")

    @contextmanager
    def _placing(self, named_device, creating_on_gpu):
        gpu = self._gpu
        outer = gpu.named_device, gpu.creating_on_gpu
        gpu.named_device, gpu.creating_on_gpu = named_device, creating_on_gpu
        try:
            yield
        finally:
            gpu.named_device, gpu.creating_on_gpu = outer


class _Operators(TorchDispatchMode):
    """Beneath autograd: it checks each operator's inputs, and passes the mark on to its outputs."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(operator, args, kwargs or {})

    def _run(self, operator, args, kwargs):
        gpu, kind, inputs = self._gpu, operator.overloadpacket, _tensors(args, kwargs)
        on_host = [tensor for tensor in inputs if not on_gpu(tensor)]
        uses_gpu = len(on_host) < len(inputs)
        if kind in COPIES:
            if uses_gpu and not all(map(on_gpu, _tensors(args[0]))):
                gpu.read("copy to the host")
            return operator(*args, **kwargs)
        if uses_gpu and not all(_may_stay_on_host(operator, args, tensor) for tensor in on_host):
            gpu.refuse(f"Expected all tensors to be on the same device, but {operator} got cuda:0 and cpu")
        if uses_gpu and (kind in WAITING or (kind is aten.index and _has_mask(args[1]))):
            gpu.read(str(kind))

        result = operator(*args, **kwargs)
        if gpu.named_device is not None:
            goes_to_gpu = gpu.named_device.type == "cuda"
        else:
            goes_to_gpu = uses_gpu if inputs else gpu.creating_on_gpu
        if goes_to_gpu and not operator.is_view:
            _mark(result)
        return result


def _may_stay_on_host(operator, args, tensor):
    kind, is_first = operator.overloadpacket, tensor is args[0]
    if kind in INDEXING:
        return not is_first and (tensor.dim() == 0 or any(tensor is index for index in args[1]))
    takes_scalars = torch.Tag.pointwise in operator.tags or kind in TAKE_SCALARS or "_foreach_" in str(kind)
    return takes_scalars and tensor.dim() == 0 and not (is_first and operator._schema.is_mutable)


def _has_mask(indices):
    return any(index.dtype == torch.bool and on_gpu(index) for index in _tensors(indices))


def _stand_ins(functions, backend, free_bytes):
    run_backward, export = torch.autograd._engine_run_backward, torch.export.export
    start_autocast, group = torch.autocast.__init__, torch._C._group_tensors_by_device_and_dtype

    def run_backward_on_gpu(*args, **kwargs):
        with functions:  # PyTorch lifts a mode while it handles a call, but `backward` calls Python again.
            return run_backward(*args, **kwargs)

    def export_on_host(model, *args, **kwargs):
        assert not any(map(on_gpu, model.state_dict().values())), "Such a file would need a GPU to load."
        with _disable_current_modes(), _pop_mode_temporarily():
            return export(model, *args, **kwargs)

    def start_autocast_on_cpu(self, device_type, *args, **kwargs):
        start_autocast(self, "cpu", *args, **kwargs)

    def group_by_marked_device(lists, with_indices):
        device = GPU if on_gpu(lists[0][0]) else CPU
        return {(device, dtype): each for (_, dtype), each in group(lists, with_indices).items()}

    return {
        "torch._C._group_tensors_by_device_and_dtype": group_by_marked_device,
        "torch.autograd._engine_run_backward": run_backward_on_gpu,
        "torch.export.export": export_on_host,
        "torch.autocast.__init__": start_autocast_on_cpu,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.current_device": lambda: GPU.index,
        "torch.cuda.device": nullcontext,
        "torch.cuda.get_device_name": lambda device=None: NAME,
        "torch.cuda.mem_get_info": lambda device=None: (free_bytes, free_bytes),
        "torch.cuda.synchronize": lambda device=None: functions._gpu.read("synchronize"),
        # The CPU's generator is the one that really draws the values.
        "torch.cuda.default_generators": (torch.default_generator,),
        "torch.cuda.get_rng_state": lambda device=None: torch.get_rng_state(),
        "torch.cuda.set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "normlab_kernels.cuda.backend._backend_of": lambda index: backend,
        "normlab_kernels.cuda.self_check": check_in_this_process,  # No other process has this card.
        # The layers would take our dispatch mode for a tracer, and hide their work inside custom operators.
        "normlab_kernels.functional._backend": dispatch.backend_for,
    }
