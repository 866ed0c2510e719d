"""The steps of a walk as a graph: a "foreign" node for each value that a primitive computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from graphloupe.frameworks.jax.arrays import carried_type, carrier, to_host
from graphloupe.frameworks.jax.trace.gradients import origins
from graphloupe.frameworks.jax.trace.modules import in_modules
from graphloupe.frameworks.jax.trace.steps import ROW, STACK, Ran, Variable
from graphloupe.frameworks.jax.trace.tracing import Traced
from graphloupe.frameworks.jax.trace.values import value_of
from graphloupe.frameworks.jax.trace.walking import Outline, Walk
from graphloupe.frameworks.jax.translate.running import on_host
from graphloupe.ir.dtypes import cast
from graphloupe.ir.provenance import Origin
from graphloupe.record.graph import Node
from graphloupe.record.notation import Array, is_float

_VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", ROW)
_NAMES = {ROW: "row", STACK: "stack"}
LARGEST_CONSTANT = 1 << 16
"""A captured array of more elements is state, such as a weight, and stays on its device."""


class Nodes:
    """The nodes of one walk, by id. A step that only repeats a value has none of its own."""

    def __init__(self, traced: Traced, walk: Walk, names: Sequence[str]) -> None:
        self.table: list[Node] = []
        self.variables: list[Variable] = []
        self.steps: dict[int, Ran] = {}
        """The step that makes each "foreign" node."""
        self._traced = traced
        self._ids: dict[Variable, int] = {}
        inputs, weights = dict(zip(walk.inputs, names, strict=True)), traced.weights()
        for variable, name in inputs.items():
            self._add(
                variable, "input", (), {"state": True} if name in weights else {}, Origin(), name
            )
        found = origins(walk.steps, walk.outputs)
        if traced.state.modules and not isinstance(walk, Outline):  # Its scopes hold tags.
            found |= dict(in_modules(found, inputs, traced.state.modules))
        for step in walk.steps:
            if step.results and step.results[0].repeats is None:
                self._add_step(step, found[step])
        self.outputs = [self._id(variable) for variable in walk.outputs]

    def name(self, id: int, name: str | None) -> None:
        """Name a computed node, unless it has a name."""
        if id in self.steps and self.table[id].name is None:
            self.table[id] = replace(self.table[id], name=name)

    def _id(self, variable: Variable) -> int:
        if variable.original not in self._ids:
            self._add_constant(variable.original)
        return self._ids[variable.original]

    def _add(
        self,
        variable: Variable,
        op: str,
        args: tuple[int, ...],
        attrs: dict[str, Any],
        origin: Origin,
        name: str | None = None,
    ) -> int:
        id = self._ids[variable] = len(self.table)
        if carrier(variable.aval.dtype).kind == "complex":
            attrs = {**attrs, "complex": True}
        source, scope, phase, forward = origin
        dtype, shape = carried_type(variable.aval)
        node = Node(id, op, args, attrs, dtype, shape, name, scope, phase, source)
        self.table.append(replace(node, gradient_of=self._ids.get(forward)) if forward else node)
        self.variables.append(variable)
        return id

    def _add_step(self, step: Ran, origin: Origin) -> None:
        args = tuple(map(self._id, step.operands))
        run = on_host(step.run, [operand.aval for operand in step.operands])
        dtypes = [self.table[arg].dtype for arg in args]
        attrs = {
            "name": _NAMES.get(step.primitive, step.primitive),
            "settings": _settings(step),
            "function": partial(_on_any_floats, run, dtypes),
        }
        if step.site.module:
            attrs["module"] = step.site.module
        if step.primitive in _VIEWS:
            attrs["view"] = True
        if step.turns is not None:
            attrs["turns"] = step.turns
        for position, variable in enumerate(step.results):
            own = {**attrs, "result": position} if len(step.results) > 1 else attrs
            self.steps[self._add(variable, "foreign", args, own, origin)] = step

    def _add_constant(self, variable: Variable) -> None:
        equation, site = variable.read_at
        value, origin = variable.constant, Origin(site.source, site.scope)
        dtype, shape = carried_type(variable.aval)
        if shape and self._traced.state.fetches.gave(value):
            self._add(variable, "input", (), {}, Origin(), "the fetched batch")
            return
        if shape and (name := self._traced.handed.get(id(value))) and not self._name_of(value):
            self._add(variable, "input", (), {}, Origin(), name)
            return
        # An Inf may be a mask's, but an array with a NaN in it is data that came in bad.
        if shape and (np.prod(shape) > LARGEST_CONSTANT or value_of(value).stats().nan):
            name = self._name_of(value)
            if name is None and self._traced.state.fetches and value_of(value).stats().nan:
                self._add(variable, "input", (), {}, Origin(), "the fetched batch")
            else:
                self._add(variable, "shared", (), {}, origin, name or "a captured array")
            return
        array = to_host(value).astype(dtype)
        attrs: dict[str, Any] = {"value": array}
        if not shape and is_float(dtype):
            attrs["written"] = self._traced.literals.written(float(array), dtype, equation, site)
        elif not shape:
            attrs["written"] = array.item()
        self._add(variable, "constant", (), attrs, origin, self._name_of(value) if shape else None)

    def _name_of(self, value: Any) -> str | None:
        state = self._traced.state
        if name := next((slot.name for slot in state.slots if slot.value is value), None):
            return name
        is_large = isinstance(value, jax.Array) and value.size > LARGEST_CONSTANT
        return None if is_large else state.name_of(to_host(value))


def _on_any_floats(run: Any, dtypes: Sequence[Any], *values: Array) -> Any:
    """Run a step on host arrays, which a float64 shadow run may have widened."""
    results = run(*map(cast, map(np.asarray, values), dtypes))
    return tuple(results) if len(results) > 1 else results[0]


def _settings(step: Ran) -> dict[str, Any]:
    """The parameters of a step that are plain data."""
    if step.equation is None:
        return {"row": step.turn} if step.primitive == ROW else {}
    return {key: _plain(value) for key, value in step.equation.params.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str)


def _plain(value: Any) -> Any:
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value
