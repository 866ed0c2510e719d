"""A jaxpr that also gives its loss, and samples of the gradients that only its update reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from graphloupe.frameworks.jax import compat
from graphloupe.frameworks.jax.meshes import gathered
from graphloupe.frameworks.jax.trace.sites import Site, site_of
from graphloupe.record.trace import sampling_stride

_MOST_GRADIENTS = 24
_PASSES_GRADIENT = ("add", "sub", "convert_element_type")

Tap = int | None
"""For a gradient, the position of the first result that it updates. None for a loss."""


def tapped(closed: Any) -> tuple[Any, list[Tap]]:
    """The jaxpr with further results after its own, and what each of them is."""
    jaxpr = compat.opened(closed)[0]
    equations, ends = list(jaxpr.eqns), _ends(jaxpr)
    taps: list[tuple[Tap, Any]] = []
    for at, equation in enumerate(equations):
        if compat.is_jit(equation) and not _transforms(equation) & {"jvp", "transpose"}:
            body, inner = tapped(compat.called(equation))
            if inner:
                equations[at] = wider = compat.with_more_results(equation, body)
                for tap, variable in zip(inner, wider.outvars[-len(inner) :], strict=True):
                    if tap is None or equation.outvars[tap] in ends:
                        taps.append((tap if tap is None else ends[equation.outvars[tap]], variable))
    forward = [each for each in jaxpr.eqns if _transforms(each) & {"jvp", "transpose"} == {"jvp"}]
    backward = [each for each in jaxpr.eqns if "transpose" in _transforms(each)]
    for loss in _loss(jaxpr, forward, backward) if backward else ():
        taps.append((None, _kept(loss, equations)))
    gradients = [x for x in _leaving(jaxpr, backward) or _accumulated(jaxpr) if x in ends]
    if gradients := gradients[:: len(gradients) // _MOST_GRADIENTS + 1]:
        [sampling] = jax.make_jaxpr(jax.jit(_samples))(*(each.aval for each in gradients)).eqns
        equations.append(sampling.replace(invars=gradients))
        taps += zip(map(ends.__getitem__, gradients), sampling.outvars, strict=True)
    if not taps:
        return closed, []
    results = [*jaxpr.outvars, *(variable for _, variable in taps)]
    return compat.with_equations(closed, equations, outvars=results), [tap for tap, _ in taps]


def _kept(variable: Any, equations: list[Any]) -> Any:
    """A variable that can be returned. JAX may have dropped one that nothing reads."""
    if type(variable).__name__ != "DropVar":
        return variable
    [kept] = compat.opened(jax.make_jaxpr(lambda x: x)(variable.aval))[0].invars
    at = next(at for at, each in enumerate(equations) if variable in each.outvars[:1])
    equations[at] = equations[at].replace(outvars=[kept, *equations[at].outvars[1:]])
    return kept


def _samples(*arrays: Any) -> list[Any]:
    return [gathered(lambda x: x.ravel()[:: sampling_stride(x.size)].real, x) for x in arrays]


def _transforms(equation: Any) -> set[str]:
    return {name for name, is_transform in compat.names_of(equation) if is_transform}


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _is_inexact(variable: Any) -> bool:
    return bool(jnp.issubdtype(variable.aval.dtype, jnp.inexact))


def _ends(jaxpr: Any) -> dict[Any, int]:
    """For each variable, the first result that it leads to without changing its shape."""
    outputs = reversed(list(enumerate(jaxpr.outvars)))
    ends = {each: at for at, each in outputs if not isinstance(each, core.Literal)}
    for equation in reversed(jaxpr.eqns):
        for result in filter(ends.__contains__, equation.outvars):
            for operand in _variables(equation.invars):
                if operand.aval.shape == result.aval.shape:
                    ends[operand] = min(ends.get(operand, ends[result]), ends[result])
    return ends


def _read_outside(jaxpr: Any, equations: Sequence[Any]) -> set[Any]:
    """The variables that are returned, or read by any but these equations."""
    own = set(map(id, equations))
    read = [atom for each in jaxpr.eqns if id(each) not in own for atom in each.invars]
    return set(_variables([*read, *jaxpr.outvars]))


def _leaving(jaxpr: Any, backward: Sequence[Any]) -> list[Any]:
    """The gradients: what the backward pass makes for others to read."""
    read = _read_outside(jaxpr, backward)
    return [x for each in backward for x in each.outvars if x in read and _is_inexact(x)]


def _accumulated(jaxpr: Any) -> list[Any]:
    """The sums of gradients that a loop carries. Weights that it carries are returned as well."""
    loops = (each for each in jaxpr.eqns if each.primitive.name in ("scan", "while"))
    sums = (x for each in loops if _differentiates(each) for x in each.outvars)
    returned = set(_variables(jaxpr.outvars))
    return [x for x in sums if x.aval.shape and _is_inexact(x) and x not in returned]


def _differentiates(equation: Any) -> bool:
    return any("transpose" in _transforms(each) for each in compat.nested([equation]))


def _loss(jaxpr: Any, forward: Sequence[Any], backward: Sequence[Any]) -> list[Any]:
    """The scalar that is differentiated, if it can be told.

    The backward pass begins at the source span that made it, or that made a term of it.
    """
    span = site_of(backward[0], Site()).source
    factors = {x for each in backward for x in _variables(each.invars)}
    factors -= _read_outside(jaxpr, backward)
    loss = None
    for equation in forward:
        for result in equation.outvars[:1]:
            if result.aval.shape or not _is_inexact(result) or result in factors:
                continue
            adds = equation.primitive.name in _PASSES_GRADIENT and loss in _variables(
                equation.invars
            )
            if adds or site_of(equation, Site()).source == span:
                loss = result
    return [] if loss is None else [loss]
