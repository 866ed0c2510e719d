"""One step of a walk in our own ops, by the rules that `gl.from_jax` uses."""

from __future__ import annotations

from collections.abc import Sequence

from graphloupe.frameworks.common.rules import NoRule, translating
from graphloupe.frameworks.jax.arrays import carried_type
from graphloupe.frameworks.jax.trace.steps import ROW, STACK, Ran
from graphloupe.frameworks.jax.translate import rules
from graphloupe.ir import leaves
from graphloupe.ir.program import flatten
from graphloupe.ir.provenance import Origin
from graphloupe.ir.tensor import Tensor
from graphloupe.ops import api as gl
from graphloupe.record.graph import Graph, Node
from graphloupe.record.notation import is_float

_NEED_LITERALS = ("dynamic_slice", "dynamic_update_slice")
"""Their rules give a plain slice if they can see that the start is fixed."""


def open_step(step: Ran, node: Node, operands: Sequence[Node], *, flushing: bool) -> Graph | None:
    """The graph of the result that `node` is, with an input for each operand; None if no rule."""
    with translating(Origin(node.source, node.scope, node.phase)):
        inputs = [leaves.tensor(each.label, each.shape, each.dtype) for each in operands]
        args = list(inputs)
        for position, operand in enumerate(operands if step.primitive in _NEED_LITERALS else ()):
            if "written" in operand.attrs and not is_float(operand.dtype):
                args[position] = leaves.literal(operand.attrs["written"], operand.dtype)
        try:
            results = _translated(step, args, len(node.shape), flushing)
        except NoRule:
            return None
    return flatten(inputs, [results[node.attrs.get("result", 0)]], []).graph


def _translated(step: Ran, args: Sequence[Tensor], rank: int, flushing: bool) -> Sequence[Tensor]:
    if step.primitive == ROW:
        return [args[0][step.turn]]
    if step.primitive == STACK:
        return [gl.concatenate([each if each.ndim == rank else each[None] for each in args])]
    if step.equation is None or step.primitive in ("scan", "while"):
        raise NoRule
    types = [carried_type(variable.aval) for variable in step.results]
    return rules.translate(step.equation, args, types, flushing=flushing)
