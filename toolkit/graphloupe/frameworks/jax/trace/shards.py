"""A program for a mesh of devices, as plain equations on whole arrays.

Shardings leave the types, and XLA places each result by its operands. The body of a `shard_map` or
a `pmap` runs under `vmap`, so what differs between devices has a first axis for each of the mesh's.
The recursion follows the nesting of the user's functions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from graphloupe.frameworks.jax import compat
from graphloupe.frameworks.jax.meshes import NO_MESHES, is_explicit, untyped
from graphloupe.frameworks.jax.trace.sites import is_users_part

_MAPS = ("shard_map", "xla_pmap")
_PLACINGS = ("pvary", "sharding_constraint", "reshard", "mesh_cast", "device_put")
_SHARDINGS = ("sharding", "out_sharding")


def needs_unsharding(closed: Any) -> bool:
    """Whether a jaxpr has a body for each device, or shardings in its types."""
    return any(
        equation.primitive.name in _MAPS or any(map(_is_typed, equation.outvars))
        for equation in compat.nested(closed.eqns)
    )


def _is_typed(variable: Any) -> bool:
    aval = variable.aval
    return isinstance(aval, jax.core.ShapedArray) and is_explicit(aval.sharding.mesh)


def unsharded(closed: Any) -> Any:
    """An equal jaxpr with the same lines, to be run outside any mesh on `untyped` arrays."""
    types = [jax.core.ShapedArray(x.shape, x.dtype, x.weak_type) for x in closed.in_avals]
    with NO_MESHES.in_force():
        return jax.make_jaxpr(partial(_evaluated, closed))(*types)


def _evaluated(closed: Any, *operands: Any) -> list[Any]:
    jaxpr, constants = compat.opened(closed)
    given = (*map(untyped, constants), *operands)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [_plain(atom) if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        if not compat.only_has_effects(equation):
            with compat.at_the_site_of(equation):
                results = _applied(equation, read(equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _plain(literal: Any) -> Any:
    """A literal's value may have a type of its own, which names the mesh."""
    return np.array(np.asarray(literal.val), literal.aval.dtype)


def _applied(equation: Any, args: list[Any]) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    if name in _PLACINGS:
        return args
    if name == "psum_invariant":
        return list(lax.psum(args, params["axes"]))
    if name == "all_gather_invariant":
        axis, tiled = params["all_gather_dimension"], params["tiled"]
        return [lax.all_gather(*args, params["axis_name"], axis=axis, tiled=tiled)]
    if name == "ppermute":
        return [_permuted(each, params["axis_name"], params["perm"]) for each in args]
    if name in _MAPS:
        # `vmap` lacks a few collectives, as over groups or several axes. The map then stays shut.
        with suppress(NotImplementedError, AssertionError), jax.named_scope("shard_map"):
            return (_shard_map if name == "shard_map" else _pmap)(params, args)
        return compat.bind(equation, *args)
    if name == "custom_linear_solve":
        body, own = compat.solver(equation, args)
        with jax.named_scope("solve"):
            return _evaluated(body, *own)
    if (body := compat.called(equation)) is not None:
        title = params.get("name", "<")
        is_part = not title.startswith("<") and is_users_part(compat.opened(body)[0])
        with jax.named_scope(title) if is_part else nullcontext():
            return list(jax.jit(partial(_evaluated, body))(*args))
    if name in _CONTROLS:
        return _CONTROLS[name](equation, args)
    unplaced = {key: None for key in _SHARDINGS if key in params}
    return compat.bind_here(equation.primitive, {**params, **unplaced}, args)


def _permuted(array: Any, axes: Sequence[Any], pairs: Sequence[tuple[int, int]]) -> Any:
    """`ppermute`, where a device that is sent nothing gets 0. `vmap` lacks that case."""
    axis, *others = axes
    if others:
        raise NotImplementedError
    if len(pairs) == lax.axis_size(axis):
        return lax.ppermute(array, axis, pairs)
    senders = {receiver: sender for sender, receiver in pairs}
    table = np.array([senders.get(at, -1) for at in range(lax.axis_size(axis))])
    sender = jnp.asarray(table)[lax.axis_index(axis)]
    blocks = lax.all_gather(array, axis)
    return jnp.where(sender < 0, jnp.zeros((), array.dtype), blocks[sender])


def _scan(equation: Any, args: list[Any]) -> list[Any]:
    constants, first, sequences = compat.scan_operands(equation, args)
    params = equation.params

    def turn(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _evaluated(params["jaxpr"], *constants, *carry, *rows)
        return results[: len(first)], results[len(first) :]

    carry, stacks = lax.scan(turn, first, sequences, params["length"], params["reverse"])
    return [*carry, *stacks]


def _while(equation: Any, args: list[Any]) -> list[Any]:
    asked, constants, first = compat.while_operands(equation, args)
    test, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    return list(
        lax.while_loop(
            lambda carry: _evaluated(test, *asked, *carry)[0],
            lambda carry: _evaluated(body, *constants, *carry),
            first,
        )
    )


def _cond(equation: Any, args: list[Any]) -> list[Any]:
    branches = [partial(_evaluated, each) for each in equation.params["branches"]]
    return list(lax.switch(args[0], branches, *args[1:]))


_CONTROLS: dict[str, Callable[..., list[Any]]] = {"scan": _scan, "while": _while, "cond": _cond}


def _pmap(params: Mapping[str, Any], args: list[Any]) -> list[Any]:
    """Up to JAX 0.7, `pmap` has a primitive of its own."""
    body = partial(_evaluated, params["call_jaxpr"])
    axes = params["in_axes"], list(params["out_axes"])
    return list(jax.vmap(body, *axes, params["axis_name"], params["axis_size"])(*args))


def _shard_map(params: Mapping[str, Any], args: list[Any]) -> list[Any]:
    manual = compat.manual_axes(params)
    sizes = {axis: size for axis, size in params["mesh"].shape.items() if axis in manual}
    layouts = list(map(partial(_layout, sizes), params["in_specs"], map(np.ndim, args)))
    body = partial(_evaluated, params["jaxpr"])
    for axis in reversed(sizes):
        divided = tuple(0 if axis in layout else None for layout in layouts)
        body = jax.vmap(body, divided, axis_name=axis, axis_size=sizes[axis])
    blocks = body(*map(partial(_split, sizes), args, layouts))
    return list(map(partial(_joined, sizes), blocks, params["out_specs"]))


def _layout(sizes: Mapping[str, int], spec: Any, rank: int) -> list[str | int]:
    """An array's axes in order: each dimension's number, after the mesh axes that divide it."""
    found: list[str | int] = []
    for dimension, names in enumerate([*spec, *[None] * (rank - len(spec))]):
        axes = names if isinstance(names, tuple) else (names,)
        found += [*(axis for axis in axes if axis in sizes), dimension]
    return found


def _split(sizes: Mapping[str, int], array: Any, layout: list[str | int]) -> Any:
    """The devices' blocks, along a first axis for each of the mesh's that divides the array."""
    shape, parts = [], 1
    for axis in layout:
        shape.append(sizes[axis] if isinstance(axis, str) else array.shape[axis] // parts)
        parts = parts * shape[-1] if isinstance(axis, str) else 1
    order = [*(axis for axis in sizes if axis in layout), *range(array.ndim)]
    return jnp.reshape(array, shape).transpose(list(map(layout.index, order)))


def _joined(sizes: Mapping[str, int], blocks: Any, spec: Any) -> Any:
    """The array that the devices' blocks make up. Along an axis that it lacks, they are equal."""
    rank = blocks.ndim - len(sizes)
    layout, shape = _layout(sizes, spec, rank), []
    blocks = blocks[tuple(slice(None) if axis in layout else 0 for axis in sizes)]
    order = [*(axis for axis in sizes if axis in layout), *range(rank)]
    blocks, length = blocks.transpose(list(map(order.index, layout))), 1
    for axis, size in zip(layout, blocks.shape, strict=True):
        length *= size
        if isinstance(axis, int):
            shape.append(length)
            length = 1
    return blocks.reshape(shape)
