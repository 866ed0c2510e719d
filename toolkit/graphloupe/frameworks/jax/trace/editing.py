"""Trace the user's call with a fix's changes in place, take them out again, and run the result."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphloupe.frameworks.common.retyping import Retyping, functions_in, overridden, replaced
from graphloupe.frameworks.jax import compat
from graphloupe.frameworks.jax.nests import mapped
from graphloupe.frameworks.jax.trace.sites import library_of
from graphloupe.frameworks.jax.trace.spares import return_freed_memory
from graphloupe.frameworks.jax.trace.tapping import tapped
from graphloupe.frameworks.jax.trace.tracing import Traced
from graphloupe.frameworks.jax.trace.values import is_finite, value_of
from graphloupe.frameworks.jax.translate.running import as_called
from graphloupe.record.edits import Change, Converted, Recast, Retyped, Setting
from graphloupe.record.errors import UnavailableError
from graphloupe.record.graph import Node
from graphloupe.record.notation import Array
from graphloupe.record.trace import Readings, sampling_stride

_NAMES = {"jax": jax, "jnp": jnp}
_LAYERS = ("flax.linen", "flax.nnx", "equinox.nn")
_SAMPLERS = (
    "bernoulli",
    "categorical",
    "gumbel",
    "normal",
    "randint",
    "truncated_normal",
    "uniform",
)
_WIDE = Recast("float64")


def retraced(traced: Traced, changes: Sequence[Change]) -> Traced:
    """The call with the changes made. Raise if that would prove nothing about them."""
    retyping = Retyping([each for each in changes if isinstance(each, Retyped)], _NAMES)
    call = traced.call
    with compat.tracing_afresh(), ExitStack() as stack:
        for change in changes:
            match change:
                case Retyped():
                    pass
                case Recast(dtype, lines) if lines:
                    retyping.wrap_variables(lines, partial(_widened, dtype=dtype))
                case Recast(dtype) | Converted(dtype):
                    convert = _widened if change == _WIDE else _converted
                    call = mapped(partial(_at_any_path, partial(convert, dtype=dtype)), call)
                    stack.enter_context(_layers_in(dtype))
                case Setting("optax", name, value):
                    for cell in _optax_cells(name):
                        stack.enter_context(replaced(cell, "cell_contents", value))
                    call = mapped(partial(_injected, name, value), call)
                case Setting(owner, name, value):
                    kinds = [kind for kind in _layers() if kind.__name__ == owner]
                    stack.enter_context(overridden(kinds, name, value))
                case _:
                    raise UnavailableError("it cannot be made in a JAX step.")
        if any(isinstance(each, Recast) and each.dtype == "float64" for each in changes):
            for name in () if _draws(traced) in ([], [64]) else _SAMPLERS:
                stack.enter_context(replaced(jax.random, name, _narrow(getattr(jax.random, name))))
        stack.enter_context(retyping.in_place())
        again = traced.anew(*call)
    retyping.check_used()
    if _WIDE in changes and _draws(again) != _draws(traced):
        raise UnavailableError("in float64 the call would draw other random numbers.")
    return again


def _at_any_path(change: Callable[[Any], Any], _path: Any, leaf: Any) -> Any:
    return change(leaf)


def _is_float(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating)


def _widened(value: Any, dtype: str) -> Any:
    """A float array in at least this dtype; anything else as it is."""
    return value.astype(jnp.promote_types(value.dtype, dtype)) if _is_float(value) else value


def _converted(value: Any, dtype: str) -> Any:
    """A half-precision array in this dtype; anything else as it is."""
    return value.astype(dtype) if _is_float(value) and value.dtype.itemsize == 2 else value


def _layers() -> list[type]:
    """The classes of the layers of each library that is in use."""
    spaces = [vars(sys.modules[name]) for name in _LAYERS if name in sys.modules]
    kinds = (kind for space in spaces for kind in space.values() if isinstance(kind, type))
    return [kind for kind in kinds if any(base.__name__ == "Module" for base in kind.__mro__[1:])]


@contextmanager
def _layers_in(dtype: str) -> Iterator[None]:
    """Have each Flax layer that was made with a `dtype` compute in this one."""

    def read(layer: Any) -> Any:
        own = vars(layer).get("dtype")
        stays = own is None or (dtype != "float64" and jnp.dtype(own).itemsize > 2)
        return own if stays else jnp.dtype(dtype)

    attribute = property(read, lambda layer, own: vars(layer).update(dtype=own))
    with ExitStack() as stack:
        for kind in _layers():
            if kind.__module__.startswith("flax."):
                stack.enter_context(replaced(kind, "dtype", attribute))
        yield


def _optax_cells(name: str) -> list[Any]:
    """Where optax's transformations keep an option: in the closure of their update function."""
    cells = (
        function.__closure__[function.__code__.co_freevars.index(name)]
        for function in functions_in(lambda file: library_of(file) == "optax")
        if function.__closure__ and name in function.__code__.co_freevars
    )
    return list({id(cell): cell for cell in cells}.values())


def _injected(name: str, value: Any, path: Any, leaf: Any) -> Any:
    """A leaf, or the option's value if `inject_hyperparams` keeps the option there."""
    is_option = jax.tree_util.keystr(path).endswith(f".hyperparams[{name!r}]")
    return jnp.full_like(leaf, value) if is_option else leaf


def _draws(traced: Traced) -> list[int]:
    """The widths of the random bits that a call draws, which follow the dtype that is asked for."""
    equations = compat.nested(traced.closed.eqns)
    drawing = (each for each in equations if each.primitive.name == "random_bits")
    return sorted({each.params["bit_width"] for each in drawing})


def _narrow(sampler: Callable[..., Any]) -> Callable[..., Any]:
    """A sampler that draws as it does without 64-bit types."""

    def narrowed(value: Any) -> Any:
        if isinstance(value, jax.Array | np.ndarray):
            return value.astype("float32") if value.dtype == "float64" else value
        return jnp.float32 if isinstance(value, np.dtype) and value == "float64" else value

    @functools.wraps(sampler)
    def sample(*args: Any, **named: Any) -> Any:
        args, named = jax.tree.map(narrowed, (args, named))
        with compat.wide_types(False):
            drawn = sampler(*args, **named)
        return _widened(drawn, "float64")

    return sample


def run_trial(
    traced: Traced, titles: Sequence[str], nodes: Sequence[Node]
) -> tuple[list[str], Readings]:
    """Run a changed call. Give the titles of the results that are not finite, and its readings.

    `nodes` made the results in the original call.
    """
    closed, taps = tapped(traced.closed)
    arrays = as_called(closed, traced.operands(), donating=True)
    return_freed_memory()  # The compiler's, now that the run is under way.
    # What Python reads comes first, and a change may alter how much that is.
    names = [*(read.title for read in traced.reads), *titles]
    results, added = arrays[: len(names)], arrays[len(names) :]
    spoilt = zip(names, results, strict=True)
    failed = [name for name, array in spoilt if not is_finite(array)]
    outputs, gradients, losses = {}, dict[str, Array](), []
    for title, node, array in zip(titles, nodes, results[len(traced.reads) :], strict=True):
        if jnp.issubdtype(array.dtype, jnp.inexact):
            outputs[title] = _sample(array)
            if node.phase == "forward" and not array.ndim:
                losses.append(float(outputs[title][0]))
    for tap, array in zip(taps, added, strict=True):
        if tap is not None:
            name = names[tap].removeprefix("the new ").removeprefix("the gradient of ")
            gradients.setdefault(name, _sample(array))
    if taken := [array for tap, array in zip(taps, added, strict=True) if tap is None]:
        losses = [float(_sample(array)[0]) for array in taken]
    trains = any(node.phase != "forward" for node in nodes)
    return failed, Readings(losses[0] if trains and len(losses) == 1 else None, gradients, outputs)


def _sample(array: Any) -> Array:
    value = value_of(array)
    size = int(np.prod(value.shape))
    return value.take(np.arange(0, size, sampling_stride(size))).astype(float)
