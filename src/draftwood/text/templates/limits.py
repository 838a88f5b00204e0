"""Rendering a chat template within limits of time and memory.

An ordinary chat is rendered in this process, where each operation is charged to a small budget before it runs. If the
budget runs out, or the template does something whose cost is not known here, a worker process renders it instead.
The text is the same either way, and only the worker's limits can refuse a conversation.
"""

import pickle
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from contextvars import ContextVar
from copy import copy
from datetime import datetime
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, Macro
from jinja2.visitor import NodeTransformer

from draftwood.text.templates.sandbox import Sandbox, render, render_source
from draftwood.text.worker import run_limited

# The worker's limits. They grow with the conversation: real templates, such as Gemma 4's, nest loops over its messages.
_SECONDS, _SECONDS_PER_MIB, _SECONDS_PER_PAIR = 2, 1, 1e-5
_MEMORY, _MEMORY_PER_BYTE = 2**27, 32
# The budget in this process.
_BUDGET, _BUDGET_SECONDS = 2**20, 0.1
_VALUE_SIZE = 16  # what any value counts for, beside its characters
_LONGEST_SOURCE = 2**16
# Filters, tests, methods and globals, by name. These cost at most the product of their two largest operands' sizes.
_METERED = frozenset(
    "_Namespace _dict _raise_exception abs capitalize count d default dictsort endswith find first float indent "  # noqa: SIM905
    "int join last list lower lstrip map max min reject rejectattr replace reverse rstrip safe safe_range select "
    "selectattr sort split splitlines startswith strftime_now string strip title tojson trim unique upper".split()
)
_FREE = frozenset({"get", "items", "keys", "length", "values"})
_FORMATTING_TESTS = ("divisibleby", "even", "odd")  # they apply `%` to their operand, which may be a string
_COLLECTIONS = (list, tuple, ItemsView, KeysView, ValuesView)


class _OverBudget(BaseException):
    """Not an Exception, since Jinja catches some of those."""


class _Budget:
    def __init__(self) -> None:
        self._left = _BUDGET
        self._deadline = time.monotonic() + _BUDGET_SECONDS

    def spend(self, amount: int) -> int:
        self._left -= amount
        if self._left < 0 or time.monotonic() > self._deadline:
            raise _OverBudget
        return amount

    def charge(self, value: Any, depth: int = 0) -> int:
        """Spends and returns the value's size, in which a part that occurs twice counts twice."""
        own = _VALUE_SIZE + depth
        if isinstance(value, str):
            return self.spend(own + len(value))
        if isinstance(value, int):  # an operand may be a count or a width
            return self.spend(own + (value.bit_length() if depth else abs(value)))
        if value is None or isinstance(value, float | jinja2.Undefined):
            return self.spend(own)
        parts: Iterable[Any]
        if isinstance(value, dict):
            parts = (*value, *value.values())
        elif isinstance(value, _COLLECTIONS) or type(value) in (range, type(iter([]))):
            parts = copy(value) if isinstance(value, Iterator) else value
        else:
            raise _OverBudget
        return self.spend(own) + sum(self.charge(part, depth + 1) for part in parts)

    def charge_product(self, *operands: Any) -> None:
        *_, second, largest = sorted([0, 0, *map(self.charge, operands)])
        self.spend(largest * max(0, second - _VALUE_SIZE) // _VALUE_SIZE)


_budget = ContextVar[_Budget]("budget")


# Jinja would run a filter on constants as it compiles, unless the filter takes the context.
@jinja2.pass_context
def _charged(_: Context, value: Any) -> Any:
    _budget.get().charge(value)
    return value


@jinja2.pass_context
def _timed(_: Context, value: Any) -> Any:
    _budget.get().spend(0)
    return value


def _metered(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the filter or test `name`, which `call` runs."""

    @jinja2.pass_context
    def run(context: Context, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name not in _METERED:
            raise _OverBudget
        _budget.get().charge_product(value, *args, *kwargs.values())
        result = call(name, value, args, kwargs, context)
        try:
            return iter(list(result)) if isinstance(result, Iterator) else result  # so that it has a size
        except Exception:  # the template may never read as far as the error
            raise _OverBudget from None

    return run


class _MeteredSandbox(Sandbox):
    intercepted_binops = frozenset(Sandbox.default_binop_table)

    def __init__(self) -> None:
        super().__init__()
        plain = Sandbox()
        self.filters.update({name: _metered(name, plain.call_filter) for name in self.filters.keys() - _FREE})
        self.filters.update(_charged=_charged, _timed=_timed)
        self.tests.update({name: _metered(name, plain.call_test) for name in _FORMATTING_TESTS})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "+":
            budget.charge(left)
            budget.charge(right)
        elif operator == "**" or (operator == "%" and isinstance(left, str)):
            raise _OverBudget
        else:
            budget.charge_product(left, right)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        name = getattr(function, "__name__", None)
        operands = [*args, *(value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars"))]
        if isinstance(function, Macro) or name in _FREE:
            budget.charge(operands)
        elif name in _METERED:
            budget.charge_product(getattr(function, "__self__", None), *operands)
        else:
            raise _OverBudget
        return super().call(context, function, *args, **kwargs)


class _AddCharges(NodeTransformer):
    """Meters what the sandbox has no hook for: output, `~`, literals, slices, comparisons and loops."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("_charged", each) for each in node.nodes]
        elif isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_through("_timed", nodes.Const(None))))
            node.test = node.test and _through("_timed", node.test)
        elif isinstance(node, nodes.Call | nodes.Filter | nodes.Test) and node.dyn_args:
            node.dyn_args = _through("_charged", node.dyn_args)
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "load") == "load":
            return _through("_charged", node)
        elif isinstance(node, nodes.Getitem) and not isinstance(node.arg, nodes.Const):
            return _through("_charged" if isinstance(node.arg, nodes.Slice) else "_timed", node)
        elif isinstance(node, nodes.Compare) or (isinstance(node, nodes.Test) and node.args):
            return _through("_timed", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None)


@lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    if len(source) > _LONGEST_SOURCE:
        raise _OverBudget
    sandbox = _MeteredSandbox()
    sandbox.optimized = False
    return sandbox.from_string(_AddCharges().visit(sandbox.parse(source)).set_lineno(1).set_environment(sandbox))


def render_limited(source: str, variables: Mapping[str, Any], now: datetime) -> str:
    """`variables` are plain data."""
    try:
        template = _compiled(source)
        _budget.set(budget := _Budget())
        budget.charge(variables)
        return render(template, variables, now)
    except (_OverBudget, RecursionError):
        size = len(pickle.dumps(variables))
    seconds = _SECONDS + _SECONDS_PER_MIB * size / 2**20 + _SECONDS_PER_PAIR * len(variables["messages"]) ** 2
    memory = _MEMORY + _MEMORY_PER_BYTE * size
    what = "The model's chat template"
    return str(run_limited(what, render_source, source, variables, now, seconds=seconds, memory=memory))
