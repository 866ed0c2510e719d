"""JAX's dtypes, each carried in one of ours with nothing lost.

A narrow type is carried by value in a wider one, and uint64 by its bits. A complex number gains a
last axis for its two parts, and a random key gains the axes of its data.
"""

from __future__ import annotations

from functools import cache
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from graphloupe.frameworks.common.errors import UnsupportedError
from graphloupe.frameworks.jax.compat import key_generator
from graphloupe.ir.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8
from graphloupe.record.notation import Array, DType, Index

Kind = Literal["plain", "unsigned", "narrow", "bits", "complex", "key", "float0"]


class Carrier(NamedTuple):
    kind: Kind
    dtype: DType
    tail: Index = ()


def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


@cache
def carrier(dtype: Any) -> Carrier:
    if is_key(dtype):
        return Carrier("key", INT64, tuple(key_generator(dtype).key_shape))
    if not isinstance(dtype, np.dtype):
        raise UnsupportedError(f"a value of the type {dtype} cannot be imported.")
    if dtype in DTYPES:
        return Carrier("plain", DTYPES[DTYPES.index(dtype)])
    if dtype == jax.dtypes.float0:
        return Carrier("float0", BOOL)
    if dtype.kind == "c":
        return Carrier("complex", FLOAT32 if dtype.itemsize == 8 else FLOAT64, (2,))
    if dtype.kind == "u":
        wider = INT32 if dtype.itemsize == 2 else INT64
        return Carrier("bits" if dtype.itemsize == 8 else "unsigned", wider)
    if jnp.issubdtype(dtype, jnp.floating):
        return Carrier("narrow", FLOAT32)
    return Carrier("narrow", UINT8 if jnp.issubdtype(dtype, jnp.unsignedinteger) else INT8)


def require_array(aval: Any) -> None:
    """Refuse a reference or a token. Running an equation on one would write to the user's state."""
    if not isinstance(aval, jax.core.ShapedArray):
        raise UnsupportedError(
            f"a value of the type {aval} is not an array, so it cannot be imported.",
            "Pass arrays in and return new ones, in place of references and tokens.",
        )


def carried_type(aval: Any) -> tuple[DType, Index]:
    """The dtype and shape of the tensor that stands for a JAX value."""
    require_array(aval)
    if not all(isinstance(size, int | np.integer) for size in aval.shape):
        raise UnsupportedError(f"the shape {aval.shape} is symbolic.", "Give fixed sizes.")
    _, dtype, tail = carrier(aval.dtype)
    return dtype, (*map(int, aval.shape), *tail)


def to_host(value: Any) -> Array:
    """A JAX or NumPy value in its carrier."""
    if isinstance(value, jax.Array) and is_key(value.dtype):
        return np.asarray(jax.random.key_data(value)).astype(INT64)
    array = np.asarray(value)
    kind, dtype, _ = carrier(array.dtype)
    if kind == "complex":
        return np.stack([array.real, array.imag], axis=-1)
    return np.zeros(array.shape, dtype) if kind == "float0" else array.astype(dtype, copy=False)


def from_host(array: Array, dtype: Any) -> Any:
    """The value of JAX's `dtype` that a carrier holds: a NumPy array, unless it is a key."""
    kind = carrier(dtype).kind
    if kind == "key":
        return jax.random.wrap_key_data(array.astype(np.uint32), impl=key_generator(dtype))
    if kind == "complex":
        return np.ascontiguousarray(array).view(dtype)[..., 0]
    return np.zeros(array.shape, dtype) if kind == "float0" else array.astype(dtype, copy=False)
