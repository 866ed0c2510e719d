"""A jaxpr's equations as they run: steps, and the variables between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from graphloupe.frameworks.jax.compat import nested
from graphloupe.frameworks.jax.trace.sites import Site

ROW, STACK, SELECT = "scan row", "scan stack", "cond select"
"""The steps that are no equation: they take a loop's operands apart, or gather results."""
MARKERS = (
    *("copy", "stop_gradient", "name", "device_put", "optimization_barrier", "stage"),
    *("sharding_constraint", "layout_constraint", "reshard", "relayout", "pvary"),
    *("xla_metadata_value", "random_wrap", "random_unwrap", "random_clone"),
)
"""Primitives that only mark their operands for JAX's own passes."""

_IDLE_ON_ONE_TYPE = ("convert_element_type", "broadcast_in_dim", "reshape", "slice", "reduce_sum")


@dataclass(eq=False, slots=True)
class Variable:
    """An argument, a constant, or one result of a step."""

    aval: Any
    constant: Any = None
    read_at: tuple[Any, Site] = (None, Site())
    """For a constant, the equation that it is written in, and that one's site."""
    repeats: Variable | None = None

    @property
    def original(self) -> Variable:
        """The variable that first had this value, before any steps that only passed it on."""
        return self.repeats or self

    @property
    def scalar(self) -> Any:
        """The value of a scalar constant, or None for any other variable."""
        constant = self.original.constant
        return None if constant is None or self.aval.shape else constant


@dataclass(eq=False, slots=True)
class Step:
    """One run of an equation. A `ROW`, which reads row `turn`, a `STACK` or a `SELECT` has none."""

    primitive: str
    site: Site
    operands: Sequence[Variable]
    results: Sequence[Variable]
    equation: Any = None
    turn: int = 0


@dataclass(eq=False, slots=True, kw_only=True)
class Ran(Step):
    """A step that can be run again: `run` takes its operands' arrays and lists its results."""

    run: Callable[..., Sequence[Any]]
    turns: tuple[int, int] | None = None
    """For a stretch of a loop, its first turn and the one after its last."""


def holds_any(equation: Any, primitives: Sequence[str]) -> bool:
    """Whether an equation is one of these primitives, or has one inside it."""
    return any(each.primitive.name in primitives for each in nested([equation]))


def passed_on(step: Step) -> Sequence[Variable]:
    """The operands that a step returns unchanged as its results; none if it computes anything."""
    if step.primitive in MARKERS or not step.operands:
        return step.operands
    x, result = step.operands[-1], step.results[0]
    if step.primitive == "max":  # With the `initial` of softmax's maximum.
        idle = step.operands[0].scalar == -math.inf
    elif step.primitive == "integer_pow":
        idle = step.equation.params["y"] == 1
    else:
        idle = step.primitive in _IDLE_ON_ONE_TYPE and not step.equation.params.get("dimensions")
    return (
        [x]
        if idle and (x.aval.shape, x.aval.dtype) == (result.aval.shape, result.aval.dtype)
        else []
    )


def computation(equation: Any, site: Site, operands: Sequence[Variable]) -> Hashable:
    """A key that two steps share if one line of the program computes the same value in both."""
    settings = _settings(equation.params)
    return equation.primitive.name, site.source, settings, *map(_identity, operands)


def _identity(variable: Variable) -> Any:
    scalar = variable.scalar
    return variable.original if scalar is None else (variable.aval.dtype, repr(scalar))


def _settings(params: dict[str, Any]) -> Any:
    items = tuple(params.items())
    try:
        hash(items)
    except TypeError:
        return object()
    return items
