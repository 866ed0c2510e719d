"""What two traces of a call computed from other data, which their Python gave them."""

from __future__ import annotations

from typing import Any

import jax
from jax.extend import core

from graphloupe.frameworks.jax import compat
from graphloupe.frameworks.jax.arrays import to_host


def unlike_outputs(first: Any, second: Any) -> set[int]:
    """The positions of the outputs that read a constant or a literal in which two jaxprs differ.

    If their primitives differ too, that is all of them.
    """
    if first is second:
        return set()
    (one, constants), (other, twins) = compat.opened(first), compat.opened(second)
    everything = set(range(len(one.outvars)))
    if _outline(one) != _outline(other):
        return everything
    pairs = zip(one.constvars, constants, twins, strict=False)
    unlike = {variable for variable, mine, theirs in pairs if not _same_bits(mine, theirs)}

    def differs(atom: Any, twin: Any) -> bool:
        if isinstance(atom, core.Literal):
            return not (isinstance(twin, core.Literal) and _same_bits(atom.val, twin.val))
        return atom in unlike

    for mine, theirs in zip(one.eqns, other.eqns, strict=True):
        inner = map(unlike_outputs, compat.jaxprs_in(mine), compat.jaxprs_in(theirs))
        if any(map(differs, mine.invars, theirs.invars)) or any(inner):
            unlike.update(mine.outvars)
    return {at for at in everything if differs(one.outvars[at], other.outvars[at])}


def _outline(jaxpr: Any) -> tuple[Any, ...]:
    return len(jaxpr.constvars), len(jaxpr.outvars), [each.primitive.name for each in jaxpr.eqns]


def _same_bits(one: Any, other: Any) -> bool:
    if one is other or isinstance(one, jax.core.Tracer):
        return True
    return to_host(one).tobytes() == to_host(other).tobytes()
