"""What a step's owner calls its results: the variable that it returns, or the state made anew."""

from __future__ import annotations

import ast
import inspect
import linecache
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, MethodType
from typing import Any

import numpy as np

from graphloupe.frameworks.common.slots import ABSENT, Slot
from graphloupe.frameworks.jax import compat
from graphloupe.frameworks.jax.nests import NUMBERS, is_array, named_leaves
from graphloupe.frameworks.jax.trace.sites import library_of
from graphloupe.record.graph import Phase

_LONGEST = 32
_DEEPEST_PART = 2
Shapes = Mapping[str, tuple[int, ...]]


class Titles:
    """The names of one call's results, given the shape at each path of those, and its arguments."""

    def __init__(self, step: Any, results: Shapes, given: Mapping[str, Any]) -> None:
        self._returned = returned_names(step)
        arguments = {
            name: {path: np.shape(x) for path, x in named_leaves("", tree) if _has_shape(x)}
            for name, tree in given.items()
        }
        self.counterparts = _counterparts(results, arguments, self._returned)
        """The leaf of an argument that each result is the new value or the gradient of."""

    def of(self, path: str, phase: Phase | None = None) -> str:
        """`phase` is that in which the result was made, once a trace has shown it."""
        if name := as_returned(self._returned, path):
            return name
        if name := self.counterparts.get(path):
            if phase is None:
                return f"the result for {name}"
            return f"the gradient of {name}" if phase == "backward" else f"the new {name}"
        return self.code_of(path) or (f"output{path}" if path else "the output")

    def code_of(self, path: str) -> str | None:
        place = _place_of(self._returned, path)
        if place is None or len(code := self._returned[place]) > _LONGEST:
            return None
        return code + path.removeprefix(place)

    def is_named(self, path: str) -> bool:
        return bool(as_returned(self._returned, path)) or path in self.counterparts


def _has_shape(leaf: Any) -> bool:
    return is_array(leaf) or type(leaf) in NUMBERS


def returned_names(step: Any, depth: int = 3) -> dict[str, str]:
    """The code at each place of the step's result: {"[1]": "loss"} for `return …, loss`."""
    step = _unwrapped(step)
    if compat.is_value_and_grad(step):
        inner = returned_names(step.__wrapped__, depth)
        return {f"[0]{place}": name for place, name in inner.items()}
    code = getattr(step, "__code__", None)
    if not isinstance(code, CodeType) or library_of(code.co_filename) is not None:
        return {}
    values = list(_returned_by(code))
    match values:
        case [ast.Call(function)] if depth and (called := _looked_up(function, step)):
            if names := returned_names(called, depth - 1):
                return names
    first, *others = [dict(_names_in(value, "")) for value in values] or [{}]
    return {at: name for at, name in first.items() if all(o.get(at) == name for o in others)}


def _unwrapped(step: Any) -> Any:
    """Any other wrapper, such as `grad`, returns something else than what it wraps."""
    while True:
        if isinstance(step, partial):
            step = step.func
        elif compat.returns_what_it_wraps(step):
            step = step.__wrapped__
        else:
            return step


def _looked_up(expression: ast.expr, step: Any) -> Any:
    """What a variable of the step holds, or an attribute of its `self`; None if that is unknown."""
    code = step.__code__
    match expression:
        case ast.Name(name) if name in code.co_freevars:
            cell = step.__closure__[code.co_freevars.index(name)]
            return None if (held := Slot.of(name, cell, "cell_contents").value) is ABSENT else held
        case ast.Name(name) if name in code.co_names:
            return step.__globals__.get(name)
        case ast.Attribute(ast.Name("self"), name) if isinstance(step, MethodType):
            return inspect.getattr_static(step.__self__, name, None)
    return None


@lru_cache(256)
def _returned_by(code: CodeType) -> tuple[ast.expr | None, ...]:
    return tuple(_returns(code))


def _returns(code: CodeType) -> Iterator[ast.expr | None]:
    """The value of each of a function's own return statements."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return
    pending: list[ast.AST] = [
        statement
        for each in ast.walk(tree)
        if isinstance(each, ast.FunctionDef) and each.name == code.co_name
        if min([each.lineno, *(part.lineno for part in each.decorator_list)]) == code.co_firstlineno
        for statement in each.body
    ]
    for each in pending:  # It grows as it is read.
        if isinstance(each, ast.Return):
            yield each.value
        elif not isinstance(each, ast.FunctionDef | ast.ClassDef | ast.expr):
            pending += ast.iter_child_nodes(each)


def _names_in(value: ast.expr | None, path: str) -> Iterator[tuple[str, str]]:
    match value:
        case ast.Name(name):
            yield path, name
        case ast.Tuple(items) | ast.List(items) if not any(
            isinstance(each, ast.Starred) for each in items
        ):
            for position, item in enumerate(items):
                yield from _names_in(item, f"{path}[{position}]")
        case ast.Dict(keys, items) if all(isinstance(each, ast.Constant) for each in keys):
            for key, item in zip(keys, items, strict=True):
                if isinstance(key, ast.Constant):
                    name = item.id if isinstance(item, ast.Name) else repr(key.value)
                    yield f"{path}[{key.value!r}]", name
        case ast.expr() if path:
            yield path, ast.unparse(value)


def _place_of(names: Mapping[str, str], path: str) -> str | None:
    return next((place for place in names if path.startswith(place)), None)


def as_returned(names: Mapping[str, str], path: str) -> str | None:
    """A leaf of the result, reached from the variable that was returned; None if none was."""
    place = _place_of(names, path)
    if place is None or not all(map(str.isidentifier, names[place].split("."))):
        return None
    return names[place] + path.removeprefix(place)


def _counterparts(
    results: Shapes, arguments: Mapping[str, Shapes], returned: Mapping[str, str]
) -> dict[str, str]:
    """For each leaf of a result that is laid out as just one argument is, that argument's leaf.

    Both are given by their paths. Of several such arguments, the result's code may name one first.
    """
    parts: dict[str, dict[str, tuple[int, ...]]] = {"": dict(results)}
    for path, shape in results.items():
        for depth in range(1, _DEEPEST_PART + 1):
            if start := re.match(rf"(\[\d+]){{{depth}}}", path):
                parts.setdefault(start[0], {})[path[start.end() :]] = shape
    found: dict[str, str] = {}
    for place, leaves in parts.items():
        alike = [name for name, shapes in arguments.items() if leaves.items() <= shapes.items()]
        if len(alike) > 1:
            alike = [word for word in re.findall(r"\w+", returned.get(place, "")) if word in alike]
        if alike and "" not in leaves:  # One array may have another's shape by chance.
            found = {place + path: alike[0] + path for path in leaves} | found
    return found
