"""The mesh of devices that a call ran in, and arrays that can be read outside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, auto_axes

from graphloupe.frameworks.jax import compat


class Meshes(NamedTuple):
    """Those of `jax.set_mesh` and of `with mesh`. An error is often read outside both blocks."""

    current: Any
    legacy: Any

    @classmethod
    def now(cls) -> Meshes:
        return cls(*compat.meshes_in_force())

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with jax.set_mesh(self.current), compat.legacy_mesh(self.legacy):
            yield


NO_MESHES = Meshes(*compat.EMPTY_MESHES)


def untyped(array: Any) -> Any:
    """An array over the same buffers, whose sharding is no part of its type.

    JAX refuses to index or reshape an array with explicit axes unless it is told how to shard that.
    """
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not is_explicit(sharding.mesh):
        return array
    names = sharding.mesh.axis_names
    mesh = Mesh(sharding.mesh.devices, names, axis_types=(AxisType.Auto,) * len(names))
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(
        array.shape, NamedSharding(mesh, sharding.spec), shards
    )


def gathered(function: Callable[[Any], Any], array: Any) -> Any:
    """While tracing, a small result of an array that may have explicit axes, on every device."""
    if not is_explicit(mesh := jax.typeof(array).sharding.mesh):
        return function(array)
    return auto_axes(function, out_sharding=NamedSharding(mesh, PartitionSpec()))(array)


def is_explicit(mesh: Any) -> bool:
    return not mesh.empty and AxisType.Explicit in mesh.axis_types
