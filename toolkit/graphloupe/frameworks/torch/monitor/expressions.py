"""The expression behind a recorded op, and which of its parts each of the op's operands is."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from graphloupe.frameworks.torch import nests
from graphloupe.frameworks.torch.monitor.actions import Action, Given, Glimpse, Operand
from graphloupe.ir.provenance import position_of
from graphloupe.record.edits import Retyped, extent_of

_VARIABLE = re.compile(r"\w+(\.\w+|\[[\w']+\])*")


class Expression(NamedTuple):
    node: ast.expr
    target: ast.expr | None
    """What its statement assigns it to, if it is all of the right side."""


def expression_at(code: CodeType, offset: int) -> Expression | None:
    """The expression that an instruction evaluates."""
    first, last, start, end = position_of(code, offset)
    by_end = _expressions("".join(linecache.getlines(code.co_filename)))
    found = by_end.get((last or 0, end or 0), [])
    exact = [each for each in found if extent_of(each.node)[:2] == (first, start)]
    # A method on a later line than its owner is reported from its own name on.
    methods = [each for each in found if isinstance(each.node, ast.Call)]
    return next(iter(exact or methods[-1:]), None)


def narrowed(change: Retyped) -> Retyped:
    """A change to one computed argument of a constructor, as a change to that argument alone.

    No op gives what a constructor makes, but one gives the argument.
    """
    ends_there = _expressions("".join(linecache.getlines(change.source.file)))
    nodes = [each.node for each in ends_there.get(change.extent[2:], [])]
    old = next((each for each in nodes if extent_of(each) == change.extent), None)
    if not (isinstance(old, ast.Call) and ast.unparse(old.func).split(".")[-1][:1].isupper()):
        return change
    new = ast.parse(f"({change.text})", mode="eval").body
    if not isinstance(new, ast.Call) or _outline(new) != _outline(old):
        return change
    pairs = zip(_arguments(old), _arguments(new), strict=True)
    match [(a, b) for a, b in pairs if ast.dump(a) != ast.dump(b)]:
        case [(ast.BinOp() | ast.Call() as part, text)]:
            return Retyped(change.source, extent_of(part), ast.unparse(text))
    return change


def _outline(call: ast.Call) -> tuple[Any, ...]:
    return ast.dump(call.func), len(call.args), [each.arg for each in call.keywords]


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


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


def names_on_the_line(action: Action) -> dict[str, Any]:
    """The tensors from outside that the user's line reads, as that line writes them."""
    parts: Mapping[str, Any] = {}
    if action.variables is not None:
        parts = nests.leaves(dict(action.variables))
    elif len(action.sites) == 1 and (found := expression_at(*action.sites[0])):
        parts = operands_of(found.node, action, action.args, action.named, {})
        parts = parts if is_all_of(found.node, action) else {}
    tensors = {k: v.tensor for k, v in parts.items() if isinstance(v, Given)}
    tensors |= {
        k: v.source() for k, v in parts.items() if isinstance(v, Glimpse) and v.path is None
    }
    return {text: tensor for text, tensor in tensors.items() if _VARIABLE.fullmatch(text)}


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
        case ast.BinOp(left, operator, right) if len(args) == 2:
            sides = [left, right]
            if getattr(action.function, "__name__", "").startswith("__r"):
                sides.reverse()
            elif isinstance(operator, ast.Add | ast.Mult) and not _is_tensor(args[1]):
                sides = _tensor_first(left, right, known)
            pairs = list(zip(sides, args, strict=False))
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


def _tensor_first(left: ast.expr, right: ast.expr, known: Mapping[str, Any]) -> list[ast.expr]:
    """The sides of a tensor's sum or product with a number, which is one op in either order.

    It is empty if nothing shows which side the tensor is.
    """
    for tensor, number in ((left, right), (right, left)):
        names = {each.id for each in ast.walk(number) if isinstance(each, ast.Name)}
        if _is_tensor(known.get(ast.unparse(tensor))) or names <= {"math", "np"}:
            return [tensor, number]
    return []


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | Operand)


def _is_method(function: Callable[..., Any]) -> bool:
    return getattr(function, "__qualname__", "").startswith(("Tensor.", "TensorBase."))
