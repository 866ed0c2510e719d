"""A `shard_map`, and so a `pmap`, as plain equations on arrays whose first axes are the devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import PartitionSpec

from graphloupe.frameworks.jax import compat


def unsharded(equation: Any) -> Any | None:
    """An equal jaxpr that runs the body under `vmap`. None if JAX cannot do that with this body."""
    params = equation.params
    sizes = dict(params["mesh"].shape)
    body = partial(_evaluated, params["jaxpr"])
    for axis in reversed(sizes):
        body = jax.vmap(body, axis_name=axis, axis_size=sizes[axis])

    def whole(*operands: Any) -> list[Any]:
        arrays = (_laid_out(each, PartitionSpec()) for each in operands)
        blocks = body(*map(partial(_split, sizes), arrays, params["in_specs"]))
        results = map(partial(_joined, sizes), blocks, params["out_specs"])
        return list(map(_laid_out, results, (x.aval.sharding.spec for x in equation.outvars)))

    try:
        return jax.make_jaxpr(whole)(*(atom.aval for atom in equation.invars))
    except (NotImplementedError, TypeError, ValueError):
        return None


def _laid_out(array: Any, spec: Any) -> Any:
    """An array spread over the devices in this way, where its type has to say how."""
    is_explicit = any(spec) or any(jax.typeof(array).sharding.spec)
    return jax.sharding.reshard(array, spec) if is_explicit else array


def _evaluated(closed: Any, *operands: Any) -> list[Any]:
    """Trace a body again with its own lines, but with nothing that ties it to a mesh."""
    jaxpr, constants = compat.opened(closed)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *operands), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        name, args = equation.primitive.name, read(equation.invars)
        with compat.at_the_site_of(equation):
            if name == "pvary":
                results = args
            elif name == "psum_invariant":
                results = jax.lax.psum(args, equation.params["axes"])
            elif (called := compat.called(equation)) is not None:
                results = jax.jit(partial(_evaluated, called))(*args)
            else:
                unplaced = {key: None for key in equation.params if key.endswith("sharding")}
                results = compat.bind_here(equation.primitive, equation.params | unplaced, args)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _layout(spec: Any, rank: int) -> list[str | int]:
    """An array's axes in order: each dimension's number, after the mesh axes that divide it."""
    found: list[str | int] = []
    for dimension, names in enumerate([*spec, *[None] * (rank - len(spec))]):
        found += [*((names,) if isinstance(names, str) else names or ()), dimension]
    return found


def _split(sizes: Mapping[str, int], array: Any, spec: Any) -> Any:
    """The block of each device, along a first axis for each of the mesh's."""
    layout, shape = _layout(spec, array.ndim), []
    parts = 1
    for axis in layout:
        shape.append(sizes[axis] if isinstance(axis, str) else array.shape[axis] // parts)
        parts = parts * shape[-1] if isinstance(axis, str) else 1
    copied = [axis for axis in sizes if axis not in layout]
    blocks = jnp.broadcast_to(array.reshape(shape), [*(sizes[axis] for axis in copied), *shape])
    return blocks.transpose([[*copied, *layout].index(x) for x in (*sizes, *range(array.ndim))])


def _joined(sizes: Mapping[str, int], blocks: Any, spec: Any) -> Any:
    """The array that the devices' blocks make up. Along an axis that it lacks, they are equal."""
    rank = blocks.ndim - len(sizes)
    layout, shape = _layout(spec, rank), []
    blocks = blocks[tuple(slice(None) if axis in layout else 0 for axis in sizes)]
    order = [*(axis for axis in sizes if axis in layout), *range(rank)]
    blocks, length = blocks.transpose(list(map(order.index, layout))), 1
    for axis, size in zip(layout, blocks.shape, strict=True):
        length *= size
        if isinstance(axis, int):
            shape.append(length)
            length = 1
    return blocks.reshape(shape)
