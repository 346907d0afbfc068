"""A job is a named tuple that Python packs into bytes, and whose fields a pass reads from there.

That makes one cheap argument, however many fields it has. Those that follow from the shape and the options
are packed once, and each call adds its addresses.
"""

import functools
import struct
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, get_type_hints

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, models, register_model

from normlab_kernels.cpu.memory import Address, AddressType

# The kinds of a job's fields, beside int, bool and float. Each takes eight bytes.
Activations: TypeAlias = Annotated[Address, "the input's dtype"]
Floats: TypeAlias = Annotated[Address, "float32"]
Doubles: TypeAlias = Annotated[Address, "float64"]


Packer: TypeAlias = Callable[..., bytes]


def packer(settled: Any, varying: str) -> Packer:
    """A function from the `varying` fields to a job. Those before them are as in `settled`, and others 0."""
    hints = _hints(settled.__class__)
    given = varying.split()
    assert given == [name for name in hints if name in given], "out of order"
    head = list(hints)[: list(hints).index(given[0])]
    start = struct.pack("".join(hints[name] for name in head), *settled[: len(head)])
    tail = "".join(code if name in given else "8x" for name, code in hints.items() if name not in head)
    return functools.partial(struct.Struct(f"{len(start)}s{tail}").pack, start)


def packed(job: Any) -> bytes:
    return _layout(job.__class__).pack(*job)


@functools.cache
def _layout(job_class: type) -> struct.Struct:
    return struct.Struct("".join(_hints(job_class).values()))


@functools.cache
def _hints(job_class: type) -> dict[str, str]:
    return {name: "d" if hint is float else "q" for name, hint in get_type_hints(job_class).items()}


class JobType(types.Type):
    def __init__(self, job_class: type, dtype: str) -> None:
        kinds = {
            Activations: AddressType(dtype),
            Floats: AddressType("float32"),
            Doubles: AddressType("float64"),
            float: types.float64,
            int: types.int64,
            bool: types.int64,
        }
        hints = get_type_hints(job_class, include_extras=True)
        self.fields = {name: kinds[hint] for name, hint in hints.items()}
        self.dtype = dtype
        super().__init__(f"{job_class.__module__}.{dtype}")


@register_model(JobType)
class _JobModel(models.PrimitiveModel):
    def __init__(self, manager: Any, job: JobType) -> None:
        super().__init__(manager, job, ir.IntType(64).as_pointer())  # type: ignore[no-untyped-call]

    def from_argument(self, builder: Any, value: Any) -> Any:
        # Whatever takes a job is vectorized already. Without this, LLVM unrolls its loops and copies them
        # for each flag, which doubles the time to compile and spills the registers of short strips.
        builder.function.attributes.add("optsize")
        return value


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = JobType

    def generic_resolve(self, job: JobType, name: str) -> Any:  # type: ignore[override]
        return job.fields.get(name)


def _read_field(context: Any, builder: Any, job: JobType, pointer: Any, name: str) -> Any:
    field = builder.gep(pointer, [ir.IntType(64)(list(job.fields).index(name))])
    return builder.load(builder.bitcast(field, context.get_value_type(job.fields[name]).as_pointer()))


lower_getattr_generic(JobType)(_read_field)
