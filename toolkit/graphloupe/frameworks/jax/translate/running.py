"""Having JAX itself run one equation, or a whole jaxpr, on host arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from graphloupe.frameworks.common.foreign import Runner
from graphloupe.frameworks.jax.arrays import carrier, from_host, to_host
from graphloupe.frameworks.jax.compat import (
    bind,
    opened,
    quietened,
    wide_types,
    without_donation,
)
from graphloupe.frameworks.jax.passes.reference import interpret
from graphloupe.record.notation import Array


def equation_runner(equation: Any) -> Runner:
    return on_host(partial(bind, equation), [variable.aval for variable in equation.invars])


def exact_runner(equation: Any) -> Runner | None:
    """A product at full precision. By default XLA rounds float32 operands to TF32 on a card."""
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return None
    highest = (jax.lax.Precision.HIGHEST,) * 2
    return equation_runner(equation.replace(params={**equation.params, "precision": highest}))


def unfused_runner(closed: Any) -> Runner:
    """One primitive at a time, so that XLA neither reorders arithmetic nor skips a rounding."""
    return on_host(lambda *operands: interpret(closed, operands), closed.in_avals)


def as_called(closed: Any, operands: Sequence[Any], *, donating: bool = False) -> list[Any]:
    """Run a jaxpr on its device, compiled where it is jitted. It prints nothing.

    It deletes no array, but if `donating`, those of `operands` that the user's call donates.
    """
    spent = opened(closed)[0].invars if donating else ()
    return list(core.jaxpr_as_fun(without_donation(quietened(closed), spent))(*operands))


def jaxpr_runner(closed: Any) -> Runner:
    """What was jitted runs compiled, and the rest op by op, as in the user's own call."""
    return on_host(core.jaxpr_as_fun(closed), closed.in_avals)


def on_host(function: Callable[..., Any], avals: Sequence[Any]) -> Runner:
    """A function of JAX values as one of host arrays, each in its carrier."""
    wide = bool(jax.config.jax_enable_x64)

    def run(*arrays: Array) -> list[Array]:
        with settings(wide):
            operands = [_operand(array, aval) for array, aval in zip(arrays, avals, strict=True)]
            return [to_host(result) for result in function(*operands)]

    return run


def _operand(array: Array, aval: Any) -> Any:
    value = from_host(array, aval.dtype)
    # A copy, since the function may donate it.
    return value if carrier(aval.dtype).kind in ("key", "float0") else jnp.array(value)


@contextmanager
def settings(wide: bool) -> Iterator[None]:
    """64-bit types as they were at the import, and no error for the NaN that we came to see."""
    with wide_types(wide), jax.debug_nans(False), jax.debug_infs(False):
        yield
