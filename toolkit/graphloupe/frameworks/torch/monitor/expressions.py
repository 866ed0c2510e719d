"""The expression behind a recorded op, and which of its parts each of the op's operands is."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import re
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from graphloupe.frameworks.torch import nests
from graphloupe.frameworks.torch.monitor.actions import Action, Given, Operand
from graphloupe.record.edits import extent_of

_VARIABLE = re.compile(r"\w+(\.\w+|\[[\w']+\])*")


class Expression(NamedTuple):
    node: ast.expr
    target: ast.expr | None
    """What its statement assigns it to, if it is all of the right side."""


def expression_at(code: CodeType, offset: int) -> Expression | None:
    """The expression that an instruction evaluates."""
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    by_end = _expressions("".join(linecache.getlines(code.co_filename)))
    found = by_end.get((last or 0, end or 0), [])
    exact = [each for each in found if extent_of(each.node)[:2] == (first, start)]
    # A method on a later line than its owner is reported from its own name on.
    methods = [each for each in found if isinstance(each.node, ast.Call)]
    return next(iter(exact or methods[-1:]), None)


@functools.lru_cache(16)
def _expressions(text: str) -> dict[tuple[int, int], list[Expression]]:
    """Those that end at each line and column of a file, the outermost first."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):  # It has been edited since it ran, or holds a magic.
        return {}
    targets = {each.value: each.targets[0] for each in nodes if isinstance(each, ast.Assign)}
    found: dict[tuple[int, int], list[Expression]] = {}
    for node in nodes:
        if isinstance(node, ast.expr):
            found.setdefault(extent_of(node)[2:], []).append(Expression(node, targets.get(node)))
    return found


def names_on_the_line(action: Action) -> dict[str, Given]:
    """The tensors from outside that the user's line reads, as that line writes them."""
    parts: Mapping[str, Any] = {}
    if action.variables is not None:
        parts = nests.leaves(dict(action.variables))
    elif len(action.sites) == 1 and (found := expression_at(*action.sites[0])):
        parts = operands_of(found.node, action, action.args, action.named, {})
        parts = parts if is_all_of(found.node, action) else {}
    return {k: v for k, v in parts.items() if isinstance(v, Given) and _VARIABLE.fullmatch(k)}


def is_all_of(node: ast.expr, action: Action) -> bool:
    """Whether an action is the expression, and not one of the many ops of a library's method."""
    match node:
        case ast.Call(ast.Attribute(attr=called) | ast.Name(called)) if not action.is_unit:
            return called in getattr(action.function, "__name__", "")
    return True


def operands_of(
    node: ast.expr,
    action: Action,
    args: Sequence[Any],
    named: Mapping[str, Any],
    known: Mapping[str, Any],
) -> dict[str, Any]:
    """The value of each operand of an expression, by its text."""
    pairs: list[tuple[ast.expr, Any]] = []
    match node:
        case ast.BinOp(left, _, right) if len(args) == 2:
            reflected = getattr(action.function, "__name__", "").startswith("__r")
            if not isinstance(args[1], torch.Tensor | Operand):
                number_first = isinstance(left, ast.Constant) or ast.unparse(right) in known
                reflected |= number_first and ast.unparse(left) not in known
            pairs = list(zip((right, left) if reflected else (left, right), args, strict=True))
        case ast.UnaryOp(_, operand) | ast.Subscript(operand) | ast.Attribute(operand):
            pairs = [(operand, args[0])]
        case ast.Compare(left):
            pairs = [(left, args[0])]
        case ast.Call(function, given, keywords):
            is_method = isinstance(function, ast.Attribute) and _is_method(action.function)
            parts = [function.value, *given] if is_method else given  # type: ignore[attr-defined]
            pairs = list(zip(parts, args, strict=False))
            pairs += [(k.value, named[k.arg]) for k in keywords if k.arg and k.arg in named]
            pairs += [(function, action.function)] if action.is_unit else []
    spelt_out = (ast.Constant, ast.Starred)
    return {ast.unparse(part): value for part, value in pairs if not isinstance(part, spelt_out)}


def _is_method(function: Callable[..., Any]) -> bool:
    return getattr(function, "__qualname__", "").startswith(("Tensor.", "TensorBase."))
