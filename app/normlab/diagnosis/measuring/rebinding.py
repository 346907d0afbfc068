"""Points the functions that a copied model holds at the copy.

`deepcopy` leaves a function as it is. After `model.forward = torch.compile(model.forward)`, or any other
wrapping, the copy would therefore still run the original.
"""

from collections.abc import Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn


class Rebinder:
    def __init__(self, copies: Mapping[int, Any]) -> None:
        """`copies` has the copy of each module and tensor of the model, by the original's id."""
        self._copies = copies
        self._seen: dict[int, tuple[Any, Any]] = {}

    def rebind_attributes(self, module: nn.Module) -> None:
        attributes = vars(module)
        for name, value in attributes.items():
            if isinstance(value, dict):  # In place, since the handles of hooks refer to these.
                value.update(self._changed(value))
            else:
                attributes[name] = self._rebound(value)

    def _rebound(self, value: Any) -> Any:
        """The value itself, unless it leads to the original."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, nn.Module | type) or not (callable(value) or type(value) in (list, tuple, dict)):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value  # For a function that calls itself.
            self._seen[id(value)] = value, self._rebuilt(value)
        return self._seen[id(value)][1]

    def _changed(self, values: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, old in values.items() if (new := self._rebound(old)) is not old}

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, dict):
            return value | changed if (changed := self._changed(value)) else value
        if isinstance(value, list | tuple):
            changed = self._changed(dict(enumerate(value)))
            return type(value)(changed.get(*each) for each in enumerate(value)) if changed else value
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            parts = value.__func__, value.__self__
            return value if (new := self._rebound(parts)) is parts else MethodType(*new)
        if isinstance(value, partial):
            call = value.func, value.args, value.keywords
            return value if (new := self._rebound(call)) is call else partial(new[0], *new[1], **new[2])
        if changed := self._changed(getattr(value, "__dict__", {})):
            wrapper = object.__new__(type(value))
            vars(wrapper).update(vars(value) | changed)
            return wrapper
        return value

    def _function(self, function: FunctionType) -> Any:
        if (eager := vars(function).get("_torchdynamo_orig_callable")) is not None:
            return self._rebound(eager)
        cells, space = function.__closure__ or (), function.__globals__
        # In a script or a notebook, what a wrapper refers to is a global.
        named = {name: space[name] for name in function.__code__.co_names if name in space}
        named = {name: each for name, each in named.items() if not _is_library_state(each, space)}
        in_cells = self._changed({place: _contents(cell) for place, cell in enumerate(cells)})
        in_globals, defaults = self._changed(named), (function.__defaults__, function.__kwdefaults__)
        if not in_cells and not in_globals and self._rebound(defaults) is defaults:
            return function
        closure = tuple(CellType(in_cells[at]) if at in in_cells else cell for at, cell in enumerate(cells))
        space = space | in_globals if in_globals else space
        rebound = FunctionType(function.__code__, space, function.__name__, None, closure)
        rebound.__defaults__, rebound.__kwdefaults__ = self._rebound(defaults)
        vars(rebound).update(vars(function) | self._changed(vars(function)))
        return rebound


def _is_library_state(value: object, space: dict[str, Any]) -> bool:
    """Following every imported function and every registry would walk through all of PyTorch."""
    if isinstance(value, FunctionType):
        return value.__globals__ is not space and not value.__closure__
    return isinstance(value, dict)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable was never assigned.
        return None
