"""Finds norm + ReLU and norm + add + ReLU in a method's syntax tree, and routes them through `calls`.

Tracing would freeze every branch and drop every side effect. Here the method stays the Python that it was,
and only a few calls change:

    out = self.bn2(out)                     out = self._fusion_defer(self.bn2, out)
    if self.downsample is not None:         if self.downsample is not None:
        identity = self.downsample(x)           identity = self.downsample(x)
    out += identity                         out = self._fusion_add(out, identity, True)
    return self.relu(out)                   return self._fusion_call(self.relu, out)

What must be proved is that nothing else reads the pending value, and that nothing which runs while it is
pending can change it.
"""

import ast
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeGuard

NORM_RELU, NORM_ADD_RELU = "norm + ReLU", "norm + add + ReLU"


class Role(enum.Enum):
    """What an attribute of the module holds."""

    NORM = "norm"
    RELU = "relu"
    IDENTITY = "identity"
    CONVOLUTION = "convolution"
    LINEAR = "linear"
    MAX_POOL = "max pool"
    OTHER_MODULE = "other module"
    NONE = "none"  # an optional layer that is absent


@dataclass
class _Chain:
    """The steps from a norm towards its ReLU."""

    norm: ast.Call
    input_is_private: bool  # no other code can reach the norm's input, so other layers may run first
    addition: ast.BinOp | ast.AugAssign | None = None
    calls: list[ast.Call] = field(default_factory=list)  # those that are given the pending value


class Rewriter:
    def __init__(
        self, method: ast.FunctionDef, roles: Mapping[str, Role], is_relu_function: Callable[[str], bool]
    ) -> None:
        self.method, self.roles, self.is_relu_function = method, roles, is_relu_function
        self.self_name = [*method.args.posonlyargs, *method.args.args][0].arg

    def rewrite(self) -> dict[str, str]:
        """Change the method in place. Return the pattern that each fused norm is part of."""
        if _rebinds(self.method, self.self_name):
            return {}
        fused: dict[str, str] = {}
        helpers: dict[ast.AST, str] = {}
        for chain in (*self._chains_in_statements(), *self._chains_in_expressions()):
            if chain.addition in helpers:  # a sum of two norms, of which one is fused already
                continue
            fused[self._attribute(chain.norm.func) or ""] = NORM_ADD_RELU if chain.addition else NORM_RELU
            helpers |= {chain.norm: "_fusion_defer", **dict.fromkeys(chain.calls, "_fusion_call")}
            helpers |= {chain.addition: "_fusion_add"} if chain.addition else {}
        for node in ast.walk(self.method):
            if self._calls(node, Role.CONVOLUTION, Role.MAX_POOL):  # these can then forget their input
                helpers[node] = "_fusion_call"
        ast.fix_missing_locations(_Router(self.self_name, helpers).visit(self.method))
        return fused

    def _chains_in_expressions(self) -> Iterator[_Chain]:
        """relu(self.norm(x)) and relu(self.norm(x) + r)."""
        for node in ast.walk(self.method):
            if (operand := self._relu_operand(node)) and (chain := self._start(operand)):
                self._end(chain, node)
                yield chain

    def _chains_in_statements(self) -> Iterator[_Chain]:
        """v = self.norm(x), and the ReLU of v in a later statement of the same block."""
        # A handler or an inner function might read the variable while it is pending.
        inner = [node for statement in self.method.body for node in ast.walk(statement)]
        if any(isinstance(node, ast.Try | ast.TryStar | ast.Global | ast.Nonlocal) for node in inner):
            return
        scopes = [node for node in inner if isinstance(node, ast.FunctionDef | ast.Lambda | ast.GeneratorExp)]
        for node in ast.walk(self.method):
            for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
                for place, statement in enumerate(block if isinstance(block, list) else ()):
                    variable, value = _assignment(statement)
                    if not variable or not value or any(_mentions(scope, variable) for scope in scopes):
                        continue
                    assert isinstance(block, list)
                    earlier, made = _assignment(block[place - 1]) if place else (None, None)
                    private = variable if earlier == variable and self._makes_new_tensor(made) else None
                    chain = self._start(value, private)
                    if chain and self._follow(chain, variable, block[place + 1 :]):
                        yield chain

    def _start(self, value: ast.expr, private_variable: str | None = None) -> _Chain | None:
        """The chain that `self.norm(x)`, `self.norm(x) + r` or `r + self.norm(x)` begins."""
        left, right = _terms(value)
        addition = value if right and isinstance(value, ast.BinOp) else None
        if self._calls(right, Role.NORM):  # evaluated last, so nothing runs in between
            return _Chain(right, False, addition)
        if not self._calls(left, Role.NORM):
            return None
        x = left.args[0]
        chain = _Chain(left, self._makes_new_tensor(x) or _is_name(x, private_variable), addition)
        return chain if right is None or self._may_run_first(chain, right) else None

    def _follow(self, chain: _Chain, variable: str, statements: list[ast.stmt]) -> bool:
        """Whether these statements take the variable to a ReLU, and to nothing else."""
        for place, statement in enumerate(statements):
            target, value = _assignment(statement)
            if not _mentions(statement, variable):
                if chain.addition or not self._may_run_first(chain, statement):
                    return False
            elif passing := self._passed_through(statement, variable):
                chain.calls.append(passing)
            elif isinstance(statement, ast.AugAssign) and _is_name(statement.target, variable):
                if not self._add(chain, statement, variable):
                    return False
            elif not (target == variable and value and self._add(chain, value, variable)):
                reads = sum(_reads(each, variable) for each in statements[: place + 1])
                read_later = target != variable and reads < _reads(self.method, variable)
                if isinstance(statement, ast.Return):
                    value, read_later = statement.value, False
                return (
                    not read_later
                    and _reads(statement, variable) == 1
                    and self._rectify(chain, value, variable)
                )
        return False

    def _add(self, chain: _Chain, value: ast.AST, variable: str) -> bool:
        left, right = _terms(value)
        other = right if _is_name(left, variable) else left if _is_name(right, variable) else None
        if (
            chain.addition
            or other is None
            or _mentions(other, variable)
            or not self._may_run_first(chain, other)
        ):
            return False
        assert isinstance(value, ast.BinOp | ast.AugAssign)
        chain.addition = value
        return True

    def _rectify(self, chain: _Chain, value: ast.expr | None, variable: str) -> bool:
        """Whether the first thing that `value` computes is relu(variable) or relu(variable + r)."""
        while isinstance(value, ast.Call):
            operand = self._relu_operand(value)
            if operand and (_is_name(operand, variable) or self._add(chain, operand, variable)):
                self._end(chain, value)
                return True
            value = value.args[0] if value.args and not _calls_in(value.func) else None
        return False

    def _end(self, chain: _Chain, relu: ast.AST) -> None:
        if isinstance(relu, ast.Call) and relu.args:  # a pending value has a `relu` method of its own
            chain.calls.append(relu)

    def _passed_through(self, statement: ast.stmt, variable: str) -> ast.Call | None:
        """The call in `v = self.identity(v)`, or in `if self.absent is not None: v = self.absent(v)`."""
        role = Role.IDENTITY
        if isinstance(statement, ast.If) and len(statement.body) == 1 and not statement.orelse:
            test, statement, role = ast.unparse(statement.test), statement.body[0], Role.NONE
        target, value = _assignment(statement)
        if target != variable or not self._calls(value, role) or not _is_name(value.args[0], variable):
            return None
        layer = ast.unparse(value.func)
        return value if role is Role.IDENTITY or test in (layer, f"{layer} is not None") else None

    def _may_run_first(self, chain: _Chain, code: ast.AST) -> bool:
        """Whether this code, which was written after the norm, may run before it."""
        norm = self._attribute(chain.norm.func)
        for node in ast.walk(code):
            if isinstance(node, ast.Call):
                harmless = chain.input_is_private and self._attribute(node.func) in self.roles
            elif isinstance(node, ast.stmt):
                harmless = isinstance(node, ast.If) or _assignment(node)[0] is not None
            else:
                harmless = not isinstance(node, ast.Yield | ast.YieldFrom) and self._attribute(node) != norm
            if not harmless:
                return False
        return True

    def _relu_operand(self, node: ast.AST) -> ast.expr | None:
        if not isinstance(node, ast.Call):
            return None
        if not node.args and not node.keywords and isinstance(node.func, ast.Attribute):
            return node.func.value if node.func.attr in ("relu", "relu_") else None
        constant_options = all(each.arg and isinstance(each.value, ast.Constant) for each in node.keywords)
        is_function = (
            len(node.args) == 1 and constant_options and self.is_relu_function(ast.unparse(node.func))
        )
        return node.args[0] if is_function or self._calls(node, Role.RELU) else None

    def _makes_new_tensor(self, value: ast.AST | None) -> bool:
        return self._calls(value, Role.CONVOLUTION, Role.LINEAR)

    def _calls(self, node: ast.AST | None, *roles: Role) -> TypeGuard[ast.Call]:
        """Whether it is `self.layer(x)`, for a layer in one of these roles."""
        return (
            isinstance(node, ast.Call)
            and self.roles.get(self._attribute(node.func) or "") in roles
            and len(node.args) == 1
            and not isinstance(node.args[0], ast.Starred)
            and not node.keywords
        )

    def _attribute(self, node: ast.AST) -> str | None:
        """The name in `self.name`."""
        return node.attr if isinstance(node, ast.Attribute) and _is_name(node.value, self.self_name) else None


class _Router(ast.NodeTransformer):
    """Replaces each of the given calls and additions by a call to its helper."""

    def __init__(self, self_name: str, helpers: Mapping[ast.AST, str]) -> None:
        self.self_name, self.helpers = self_name, helpers

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        if node not in self.helpers:
            return node
        helper = ast.Attribute(ast.Name(self.self_name, ast.Load()), self.helpers[node], ast.Load())
        routed: ast.AST = node
        match node:
            case ast.Call():
                routed = ast.Call(helper, [node.func, *node.args], node.keywords)
            case ast.BinOp():
                routed = ast.Call(helper, [node.left, node.right], [])
            case ast.AugAssign(target=ast.Name(id=variable)):
                arguments = [ast.Name(variable, ast.Load()), node.value, ast.Constant(True)]
                routed = ast.Assign([node.target], ast.copy_location(ast.Call(helper, arguments, []), node))
        return ast.copy_location(routed, node)


def _assignment(statement: ast.AST) -> tuple[str | None, ast.expr | None]:
    """The two sides of `variable = value`."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=variable)], value=value):
            return variable, value
    return None, None


def _terms(value: ast.AST) -> tuple[ast.AST, ast.AST | None]:
    """The two sides of `a + b` or `a += b`. Anything else is its own only term."""
    match value:
        case ast.BinOp(left, ast.Add(), right) | ast.AugAssign(left, ast.Add(), right):
            return left, right
    return value, None


def _rebinds(method: ast.FunctionDef, name: str) -> bool:
    """Whether the name may mean anything other than the method's own argument."""
    nodes = [node for statement in method.body for node in ast.walk(statement)]
    stored = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return name in stored or any(isinstance(node, ast.arg) and node.arg == name for node in nodes)


def _is_name(node: ast.AST | None, name: str | None) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _mentions(code: ast.AST, variable: str) -> bool:
    return any(_is_name(node, variable) for node in ast.walk(code))


def _reads(code: ast.AST, variable: str) -> int:
    updated = [node.target for node in ast.walk(code) if isinstance(node, ast.AugAssign)]
    loaded = [node for node in ast.walk(code) if not isinstance(getattr(node, "ctx", None), ast.Store)]
    return sum(_is_name(node, variable) for node in (*updated, *loaded))


def _calls_in(code: ast.AST) -> bool:
    return any(isinstance(node, ast.Call) for node in ast.walk(code))
