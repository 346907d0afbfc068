"""Gives a module a subclass of the same name, whose methods fuse, and takes it away again.

A rewritten method keeps its file and line numbers. Tracebacks therefore show the user's own code, and
TorchScript, which reads the source, compiles the method as it was written.
"""

import __future__

import ast
import functools
import inspect
import itertools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import fx, nn
from torch.nn.utils import parametrize

from normlab_kernels.fusion import calls
from normlab_kernels.fusion.patterns import NORM_RELU, Rewriter, Role

Roles = tuple[tuple[str, Role], ...]

_ROLES: dict[type, Role] = {
    nn.ReLU: Role.RELU,
    nn.Identity: Role.IDENTITY,
    nn.Linear: Role.LINEAR,
    **dict.fromkeys(calls.CONVOLUTIONS, Role.CONVOLUTION),
    **dict.fromkeys(calls.MAX_POOLS, Role.MAX_POOL),
}


def fuse(model: nn.Module) -> None:
    unfuse(model)
    for module in model.modules():
        if not any(map(calls.is_fusible, module.children())) or why_not_rewritable(module):
            continue
        original: Any = type(module)
        if _is_sequential(original):
            if any(_norms_before_relu(module)):
                module.__class__ = _fused_class(original, ())
        elif (fused := _fused_class(original, _roles(module)))._fusion_patterns:
            module.__class__ = fused


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if "_fusion_patterns" in vars(type(module)):
            module.__class__ = type(module).__bases__[0]


def fused_children(module: nn.Module) -> dict[str, str]:
    """The pattern that each fused norm among the module's children is part of."""
    if not hasattr(module, "_fusion_patterns"):
        return {}
    if _is_sequential(type(module)):
        return dict.fromkeys(_norms_before_relu(module), NORM_RELU)
    patterns: dict[str, str] = getattr(module, "_fusion_patterns")  # noqa: B009
    return {name: each for name, each in patterns.items() if calls.is_fusible(getattr(module, name, None))}


def why_not_rewritable(module: nn.Module) -> str | None:
    cls = type(module)
    if isinstance(module, fx.GraphModule) or parametrize.is_parametrized(module):
        return "PyTorch generates the class of the module around it"
    if "forward" in vars(module):
        return "the module around it has had its `forward` replaced"
    if hasattr(cls, "_fusion_patterns"):
        return None
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return f"{cls.__name__} has its own way of being pickled"
    forward = inspect.unwrap(cls.forward)
    if not _is_sequential(cls) and isinstance(forward, FunctionType) and not _has_source(forward):
        return f"the source of {cls.__name__} is missing, or has changed since it was imported"
    return None


@functools.cache
def _fused_class(original: Any, roles: Roles) -> Any:
    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_fused_module, (original, roles), self.__getstate__()

    methods: dict[str, Any] = {}
    patterns: dict[str, str] = {}
    if _is_sequential(original):
        methods["forward"] = _sequential_forward
    else:
        norms = {name for name, role in roles if role is Role.NORM}
        for name in dir(original):
            method = inspect.getattr_static(original, name, None)
            if isinstance(method, FunctionType) and norms & set(method.__code__.co_names):
                rewritten, found = _rewritten(method, roles)
                methods |= {name: rewritten} if found else {}
                patterns |= found
    members = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce_ex__": __reduce_ex__,
        "_fusion_patterns": patterns,
        "_fusion_defer": staticmethod(calls.defer),
        "_fusion_add": staticmethod(calls.add),
        "_fusion_call": staticmethod(calls.call),
    }
    return type(original.__name__, (original,), members | methods)


def _new_fused_module(original: Any, roles: Roles) -> Any:
    """Pickles refer to this function, and to `Role`, by name."""
    return object.__new__(_fused_class(original, roles))


@functools.wraps(nn.Sequential.forward)
def _sequential_forward(self: nn.Sequential, input: Any) -> Any:
    layers = list(self)
    for layer, following in itertools.zip_longest(layers, layers[1:]):
        input = calls.defer(layer, input) if _is_fusible_pair(layer, following) else calls.call(layer, input)
    return input


def _is_fusible_pair(layer: nn.Module | None, following: nn.Module | None) -> bool:
    return type(following) is nn.ReLU and calls.is_fusible(layer)


def _norms_before_relu(sequence: nn.Module) -> Iterator[str]:
    for (name, layer), (_, following) in itertools.pairwise(sequence._modules.items()):
        if _is_fusible_pair(layer, following):
            yield name


def _is_sequential(cls: type[nn.Module]) -> bool:
    return inspect.unwrap(cls.forward) is nn.Sequential.forward


def _roles(module: nn.Module) -> Roles:
    roles = {name: Role.NONE for name, value in vars(module).items() if value is None}
    for name, child in module._modules.items():
        roles[name] = Role.NONE if child is None else _ROLES.get(type(child), Role.OTHER_MODULE)
    # A norm that can also be reached under another name must keep its place in the order of calls.
    uses = [layer for _, layer in module.named_modules(remove_duplicate=False)]
    for name, child in module.named_children():
        if calls.is_fusible(child) and uses.count(child) == 1:
            roles[name] = Role.NORM
    return tuple(sorted(roles.items()))


def _rewritten(method: FunctionType, roles: Roles) -> tuple[FunctionType, dict[str, str]]:
    code = method.__code__
    found = _definition(method) if code.co_argcount else None
    if found is None:
        return method, {}
    file, definition = found

    def is_relu_function(dotted_name: str) -> bool:
        first, *attributes = dotted_name.split(".")
        value = None if first in code.co_varnames else method.__globals__.get(first)
        for attribute in attributes:
            value = getattr(value, attribute, None) if inspect.ismodule(value) else None
        return any(value is relu for relu in calls.RELU_FUNCTIONS)

    patterns = Rewriter(definition, dict(roles), is_relu_function).rewrite()
    new_code = _compiled(file, code)
    assert new_code is not None
    rewritten = FunctionType(new_code, method.__globals__, None, method.__defaults__, method.__closure__)
    rewritten.__kwdefaults__, rewritten.__annotations__ = method.__kwdefaults__, method.__annotations__
    vars(rewritten).update(vars(method))
    return rewritten, patterns


@functools.cache
def _has_source(method: FunctionType) -> bool:
    return _definition(method) is not None


def _definition(method: FunctionType) -> tuple[ast.Module, ast.FunctionDef] | None:
    """The syntax trees of the method's file and of the method, if they give the code that is running."""
    code = method.__code__
    try:
        whole = ast.parse("".join(linecache.getlines(code.co_filename, method.__globals__)))
    except SyntaxError:
        return None
    # A notebook compiles each statement of a cell alone, which can give slightly different bytecode.
    alone = [each for each in whole.body if each.lineno <= code.co_firstlineno][-1:]
    file = next((each for each in (whole, ast.Module(alone, [])) if _compiled(each, code) == code), None)
    if file is None:
        return None
    for node in ast.walk(file):
        if isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                return file, node
    return None


def _compiled(file: ast.Module, like: CodeType) -> CodeType | None:
    """The code at the place of `like`. Compiling the whole file gets closures and private names right."""
    with warnings.catch_warnings(action="ignore"):  # importing the file has given them once
        flags = like.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        unvisited: list[CodeType] = [compile(file, like.co_filename, "exec", flags, dont_inherit=True)]
    while unvisited:
        code = unvisited.pop()
        if (code.co_qualname, code.co_firstlineno) == (like.co_qualname, like.co_firstlineno):
            return code
        unvisited += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return None
