"""Whether two traces of a call took the same data from Python."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from graphloupe.frameworks.jax import compat
from graphloupe.frameworks.jax.arrays import to_host


def are_alike(first: Any, second: Any) -> bool:
    """Whether two jaxprs have the same primitives, constants and literal operands."""
    if first is second:
        return True
    (one, constants), (other, twins) = compat.opened(first), compat.opened(second)
    if (len(one.eqns), len(constants)) != (len(other.eqns), len(twins)):
        return False
    return all(map(_same_bits, constants, twins)) and all(map(_same_work, one.eqns, other.eqns))


def _same_work(one: Any, other: Any) -> bool:
    return (
        one.primitive.name == other.primitive.name
        and all(map(_same_bits, _literals(one), _literals(other)))
        and all(map(are_alike, compat.jaxprs_in(one), compat.jaxprs_in(other)))
    )


def _literals(equation: Any) -> Iterator[Any]:
    return (atom.val for atom in equation.invars if isinstance(atom, core.Literal))


def _same_bits(one: Any, other: Any) -> bool:
    if one is other or isinstance(one, jax.core.Tracer):
        return True
    return to_host(one).tobytes() == to_host(other).tobytes()
