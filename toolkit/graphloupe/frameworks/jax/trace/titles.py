"""What a step's owner calls its results: the variable that it returns, or the state made anew."""

from __future__ import annotations

import ast
import linecache
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from graphloupe.frameworks.jax.trace.sites import library_of

_LONGEST = 32
Shapes = Mapping[str, tuple[int, ...]]


def returned_names(step: Any, depth: int = 2) -> dict[str, str]:
    """The code at each place of the step's result: {"[1]": "loss"} for `return …, loss`."""
    # Any other wrapper, such as `value_and_grad`, returns something else than what it wraps.
    while "jit" in type(step).__name__.lower() and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    code = getattr(step, "__code__", None)
    if not isinstance(code, CodeType) or library_of(code.co_filename) is not None:
        return {}
    values = list(_returns(code))
    match values:
        case [ast.Call(ast.Name(name))] if depth and name in code.co_names:
            return returned_names(step.__globals__.get(name), depth - 1)
    first, *others = [dict(_names_in(value, "")) for value in values] or [{}]
    return {at: name for at, name in first.items() if all(o.get(at) == name for o in others)}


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
        case ast.Tuple(items) if not any(isinstance(each, ast.Starred) for each in items):
            for position, item in enumerate(items):
                yield from _names_in(item, f"{path}[{position}]")
        case ast.expr() if path and len(text := ast.unparse(value)) <= _LONGEST:
            yield path, text


def as_returned(names: Mapping[str, str], path: str) -> str | None:
    """A leaf of the result, reached from the variable that was returned; None if none was."""
    place = next((at for at in names if path.startswith(at) and names[at].isidentifier()), None)
    return None if place is None else names[place] + path.removeprefix(place)


def counterparts(results: Shapes, arguments: Mapping[str, Shapes]) -> dict[str, str]:
    """For each leaf of a result that is laid out as just one argument is, that argument's leaf.

    Both are given by their paths. Such a result is the argument's new value, or its gradient.
    """
    parts: dict[str, dict[str, tuple[int, ...]]] = {"": dict(results)}
    for path, shape in results.items():
        place, bracket, rest = path.partition("]")
        if place[1:].isdigit():
            parts.setdefault(place + bracket, {})[rest] = shape
    found: dict[str, str] = {}
    for place, leaves in parts.items():
        alike = [name for name, shapes in arguments.items() if leaves.items() <= shapes.items()]
        if len(alike) == 1 and "" not in leaves:  # One array may have another's shape by chance.
            found |= {place + path: alike[0] + path for path in leaves}
    return found
