"""Try new text for a line that a monitor repeats from its record of ops, without the line's Python.

The values of the line's variables and parts are learnt from the ops that read or made them. The
new text is then evaluated on those, and its value takes the place of the old op's result. A call
of a library's Python is many ops, so it is evaluated whole, from the variables kept for its line.
"""

from __future__ import annotations

import ast
import copy
import inspect
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from graphloupe.frameworks.common.retyping import Retyping
from graphloupe.frameworks.torch.monitor.actions import Action
from graphloupe.frameworks.torch.monitor.copies import same_bits
from graphloupe.frameworks.torch.monitor.expressions import (
    expression_at,
    is_all_of,
    narrowed,
    operands_of,
)
from graphloupe.frameworks.torch.monitor.kept_values import is_constant
from graphloupe.frameworks.torch.trace.observer import plainly
from graphloupe.record.edits import Retyped, extent_of
from graphloupe.record.errors import UnavailableError


class TapedLines:
    """The changed lines of one repeat."""

    def __init__(self, retyping: Retyping) -> None:
        self._retyping = retyping
        self._changes = {narrowed(each): each for each in retyping.changes}
        self._values: dict[CodeType, dict[str, Any]] = {}
        self._modules: dict[CodeType, dict[str, Any]] = {}
        """The results of module calls, by their text. No module is to run a second time."""
        self._made_by_ops: set[Retyped] = set()

    def result(
        self, action: Action, args: Sequence[Any], named: Mapping[str, Any], value: Any
    ) -> Any:
        """What an action gives with the changes made. `value` is what it gave as it stands."""
        for code, offset in action.sites:
            if (found := expression_at(code, offset)) is None:
                continue
            node, target = found
            known = self._values.setdefault(code, {})
            known[ast.unparse(node)] = value
            if (code, offset) == action.sites[0] and is_all_of(node, action):
                known |= operands_of(node, action, args, named, known)
                if changes := self._changes_to(code, [node, *_plain_parts(node)]):
                    value = known[ast.unparse(node)] = self._evaluated(node, changes, code, known)
                    self._made_by_ops.update(changes)
                    self._retyping.unused -= {self._changes[each] for each in changes}
                elif action.is_unit:
                    self._modules.setdefault(code, {})[ast.unparse(node)] = value
            known |= _assigned(target, value)
        return value

    def result_of_call(self, action: Action, variables: Mapping[str, Any], value: Any) -> Any:
        """As `result`, for the last op of a library's call. `variables` are the user's line's."""
        code, offset = action.sites[-1]
        if (found := expression_at(code, offset)) is None:
            return value
        node, target = found
        known = self._values.setdefault(code, {})
        known |= variables
        changes = self._changes_to(code, ast.walk(node))
        if self._made_by_ops.issuperset(changes):
            return value
        given = {**variables, **self._modules.get(code, {})}
        unchanged = self._evaluated(node, self._made_by_ops.intersection(changes), code, given)
        if not _is_same(unchanged, value):
            raise UnavailableError(f"{changes[0].source.place} could not be repeated by itself.")
        value = known[ast.unparse(node)] = self._evaluated(node, changes, code, given)
        known |= _assigned(target, value)
        self._retyping.unused -= {self._changes[each] for each in changes}
        return value

    def _changes_to(self, code: CodeType, parts: Iterable[ast.AST]) -> list[Retyped]:
        extents = {extent_of(each) for each in parts if isinstance(each, ast.expr)}
        in_file = (each for each in self._changes if each.source.file == code.co_filename)
        return [each for each in in_file if each.extent in extents]

    def _evaluated(
        self,
        node: ast.expr,
        changes: Collection[Retyped],
        code: CodeType,
        known: Mapping[str, Any],
    ) -> Any:
        """The value of an expression, with these changes to it or to its parts."""
        place = next(c.source.place for c in self._changes if _is_near(c, code, node))
        filling = _Filling(known)
        tree = ast.Expression(filling.visit(_Splicing(changes).visit(copy.deepcopy(node))))
        names = {**self._retyping.names, **filling.values}
        around = _variables(code)
        for name in filling.free & around.keys():
            if not _is_reusable(around[name]):
                raise UnavailableError(f"{place} needs {name}, which was not kept.")
            names[name] = around[name]
        first, start, last, end = extent_of(node)
        for part in ast.walk(tree):
            vars(part).update(lineno=first, col_offset=start, end_lineno=last, end_col_offset=end)
        try:
            return eval(compile(tree, code.co_filename, "eval"), names)
        except NameError as error:
            raise UnavailableError(f"{place} needs {error.name}, which was not kept.") from None


class _Splicing(ast.NodeTransformer):
    """Puts each change's text in place of the expression that it stands for."""

    def __init__(self, changes: Collection[Retyped]) -> None:
        self._texts = {change.extent: change.text for change in changes}

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and (text := self._texts.get(extent_of(node))):
            return ast.parse(f"({text})", mode="eval").body
        return self.generic_visit(node)


class _Filling(ast.NodeTransformer):
    """Puts a variable in place of each part of an expression whose value is known."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self._known = known
        self.values: dict[str, Any] = {}
        self.free: set[str] = set()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and (text := ast.unparse(node)) in self._known:
            name = f"_known_{len(self.values)}"
            self.values[name] = self._known[text]
            return ast.Name(name, ast.Load())
        if isinstance(node, ast.Name):
            self.free.add(node.id)
        return self.generic_visit(node)


def _plain_parts(node: ast.expr) -> list[ast.AST]:
    """An expression's own names and numbers, which no op makes."""
    parts = [c.value if isinstance(c, ast.keyword) else c for c in ast.iter_child_nodes(node)]
    return [each for each in parts if isinstance(each, ast.Name | ast.Constant)]


def _is_near(change: Retyped, code: CodeType, node: ast.expr) -> bool:
    first, _, last, _ = extent_of(node)
    return change.source.file == code.co_filename and first <= change.extent[0] <= last


def _is_same(again: Any, value: Any) -> bool:
    """Whether a call, evaluated as it stands, gave what its ops did."""
    if not isinstance(again, torch.Tensor) or not isinstance(value, torch.Tensor):
        return False
    with plainly():
        return same_bits(again, value)


def _assigned(target: ast.expr | None, value: Any) -> dict[str, Any]:
    if isinstance(target, ast.Tuple) and isinstance(value, tuple | list):
        return dict(zip(map(ast.unparse, target.elts), value, strict=False))
    return {} if target is None else {ast.unparse(target): value}


def _variables(code: CodeType) -> Mapping[str, Any]:
    """The variables that some code sees now: its frame's if that still runs, or its module's."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is code:
            return {**frame.f_globals, **frame.f_locals}
        frame = frame.f_back
    return vars(inspect.getmodule(code) or sys.modules["__main__"])


def _is_reusable(value: Any) -> bool:
    """Whether a variable, as it is now, may stand for what the call that failed had."""
    if isinstance(value, torch.Tensor):
        return value.grad_fn is None
    return is_constant(value)
