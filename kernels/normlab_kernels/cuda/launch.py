"""What passes between the plans, which choose kernels, and a launcher, which runs them."""

from importlib import resources
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import Tensor

SOURCE_FOLDER = Path(str(resources.files("normlab_kernels.cuda") / "source"))

# Every kernel parameter is eight bytes wide: a tensor or None is a pointer, an int is an `Index` and a float
# is a `double`. That is how cuda-core passes Python's own types, so no argument needs a wrapper.
Argument = Tensor | int | float | None


class Kernel(NamedTuple):
    """One instantiation of a kernel template."""

    file: str
    expression: str

    @property
    def name(self) -> str:
        return self.expression.partition("<")[0]


class Grid(NamedTuple):
    blocks: tuple[int, int]
    threads: tuple[int, int]
    shared_bytes: int = 0


class Card(NamedTuple):
    """What a plan needs to know about a GPU."""

    name: str
    multiprocessors: int
    shared_bytes: int  # the most that one block may have


class Launcher(Protocol):
    @property
    def card(self) -> Card: ...

    def __call__(self, kernel: Kernel, grid: Grid, *arguments: Argument) -> None:
        """Queue the kernel behind all earlier work on its tensors, without waiting for it."""
