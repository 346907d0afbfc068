"""The tables of norms, layers, presets and tasks. Another package adds to them through an entry point."""

import functools
import operator
from importlib.metadata import entry_points
from typing import Any, TypeVar

PLUGIN_GROUP = "normlab.plugins"

T = TypeVar("T")
Class = TypeVar("Class", bound=type)


class Registry(dict[str, type[T]]):
    """Classes by the name that a spec calls them, in the order in which they were registered."""

    _is_closed = False

    def register(self, cls: Class) -> Class:
        """A decorator. The name is the class's `type`."""
        described: Any = cls
        name = described.model_fields["type"].default if hasattr(cls, "model_fields") else described.type
        if self._is_closed:
            raise RuntimeError(
                f"{name} is registered after the spec was defined. Name its module in the entry point group "
                f"{PLUGIN_GROUP}, and import normlab.spec before that module."
            )
        if name in self:
            raise ValueError(f"{name} is already registered, by {self[name].__module__}.")
        self[name] = described
        return cls

    def close(self) -> "Registry[T]":
        """Loads the plugins. Call it before a pydantic field is defined from the table."""
        _load_plugins()
        self._is_closed = True
        return self

    def union(self) -> Any:
        return functools.reduce(operator.or_, self.close().values())


@functools.cache
def _load_plugins() -> None:
    for plugin in entry_points(group=PLUGIN_GROUP):
        plugin.load()
