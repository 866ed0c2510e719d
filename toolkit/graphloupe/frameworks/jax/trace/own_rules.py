"""The lines of a user's own `custom_vjp` rule. JAX gives its equations the forward call's line."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from graphloupe.frameworks.common.retyping import replaced
from graphloupe.frameworks.jax import compat
from graphloupe.frameworks.jax.trace.sites import library_of


def uses_own_rule(closed: Any) -> bool:
    """Whether a jaxpr has the gradient of a `custom_vjp` function that the user's code called."""
    for equation in compat.nested(closed.eqns):
        if ("transpose", True) in compat.names_of(equation):
            through_rule = False
            for code, _ in compat.frames_of(equation):
                if (library := library_of(code.co_filename)) != "jax":
                    if through_rule and library is None:
                        return True
                    break
                through_rule |= code.co_qualname == "custom_vjp.__call__"
    return False


@contextmanager
def showing_rules() -> Iterator[None]:
    """Trace afresh, with each backward rule of the user's on its own lines."""

    def read(function: Any) -> Any:
        rule = vars(function).get("bwd")
        if not hasattr(rule, "__code__") or library_of(rule.__code__.co_filename) is not None:
            return rule

        @functools.wraps(rule)
        def shown(*args: Any) -> Any:
            with compat.on_its_own_lines():
                return rule(*args)

        return shown

    attribute = property(read, lambda function, rule: vars(function).update(bwd=rule))
    with replaced(jax.custom_vjp, "bwd", attribute), compat.tracing_afresh():
        yield
