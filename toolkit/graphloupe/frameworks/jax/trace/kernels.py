"""Running one equation with as little compiling as can be. The result is the one that JAX gives.

XLA compiles an equation anew for each shape, and on the CPU that costs more than running it. So
there elementwise arithmetic runs in pieces of a fixed length, through one kernel of XLA's for all
shapes, and NumPy does what only moves elements about.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphloupe.frameworks.jax import compat
from graphloupe.frameworks.jax.arrays import carrier
from graphloupe.frameworks.jax.trace.values import is_on_host
from graphloupe.record.notation import Array, Index

EXACT = frozenset(
    (
        *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp"),
        *("square", "integer_pow", "sqrt", "floor", "ceil", "round", "rem"),
        *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "and", "or", "not"),
        *("xor", "shift_left", "shift_right_logical", "select_n", "convert_element_type"),
    )
)
"""Elementwise primitives with one right result. XLA's `log1p` and the like vary with the shape."""
_SPREADING = ("add", "add_any", "sub", "mul", "div", "neg", "square", "sqrt")
"""These give NaN wherever an operand is NaN, as most are once a call has failed."""
_SHORT, _LONG = 1 << 13, 1 << 19
_ALIGNMENT = 64
"""XLA uses a buffer of NumPy's as it is, if that begins at a multiple of so many bytes."""


def _spread(array: Array, params: dict[str, Any], shape: Index) -> Array:
    sizes = dict(zip(params["broadcast_dimensions"], array.shape, strict=True))
    return np.broadcast_to(array.reshape([sizes.get(at, 1) for at in range(len(shape))]), shape)


def _sliced(array: Array, params: dict[str, Any], shape: Index) -> Array:
    strides = params["strides"] or [1] * array.ndim
    cuts = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
    return np.asarray(array[cuts])


def _reshaped(array: Array, params: dict[str, Any], shape: Index) -> Array:
    return array.transpose(params["dimensions"] or range(array.ndim)).reshape(shape)


MOVES: dict[str, Callable[[Array, dict[str, Any], Index], Array]] = {
    "broadcast_in_dim": _spread,
    "slice": _sliced,
    "reshape": _reshaped,
    "squeeze": lambda array, params, shape: array.reshape(shape),
    "rev": lambda array, params, shape: np.flip(array, params["dimensions"]),
    "stop_gradient": lambda array, params, shape: array,
}
_kernels: dict[Any, Callable[..., Any]] = {}


def run_equation(equation: Any, *operands: Any) -> list[Any]:
    """Apply an equation's primitive to these operands, and list its results."""
    name = equation.primitive.name
    if not (name in EXACT or name in MOVES) or not _is_plain(equation, operands):
        return compat.bind(equation, *operands)
    pairs = zip(operands, equation.invars, strict=True)
    arrays = [np.asarray(operand, atom.aval.dtype) for operand, atom in pairs]
    made = equation.outvars[0].aval
    if name in MOVES:
        return [jax.device_put(_packed(MOVES[name](arrays[0], equation.params, made.shape)))]
    # XLA divides by a repeated divisor through its reciprocal, which rounds otherwise.
    if name == "div" and arrays[1].ndim and arrays[1].shape != made.shape:
        return compat.bind(equation, *operands)
    return [jax.device_put(_in_pieces(equation, arrays, made.shape, made.dtype))]


def _is_plain(equation: Any, operands: Sequence[Any]) -> bool:
    """Whether an equation is one of ordinary numbers, all in the memory of one CPU device."""
    made = equation.outvars[0].aval
    dtypes = [made.dtype, *(atom.aval.dtype for atom in equation.invars)]
    return (
        jax.default_backend() == "cpu"
        and made.size > 0
        and made.sharding.mesh.empty
        and all(carrier(dtype).kind in ("plain", "unsigned") for dtype in dtypes)
        and all(is_on_host(each) for each in operands if isinstance(each, jax.Array))
    )


def _in_pieces(equation: Any, arrays: Sequence[Array], shape: Index, dtype: Any) -> Array:
    result = _empty(shape, dtype)
    flat, length = result.reshape(-1), _LONG if result.size > 8 * _SHORT else _SHORT
    operands = [
        _packed(np.broadcast_to(each, shape)).reshape(-1) if each.ndim or not shape else each
        for each in arrays
    ]
    kernel = _kernel(equation)
    for start in range(0, flat.size, length):
        pieces = [_piece(each, start, length) if each.ndim else each for each in operands]
        if equation.primitive.name in _SPREADING and any(map(_is_all_nan, pieces)):
            flat[start : start + length] = np.nan
        else:
            flat[start : start + length] = np.asarray(kernel(*pieces))[: flat.size - start]
    return result


def _is_all_nan(piece: Array) -> bool:
    return piece.dtype.kind == "f" and math.isnan(piece.flat[0]) and bool(np.isnan(piece).all())


def _kernel(equation: Any) -> Callable[..., Any]:
    """The equation for operands of one axis or none. It keeps no jaxpr of the user's alive."""
    primitive, params = equation.primitive, equation.params
    key = primitive, *params.items()
    if key not in _kernels:
        _kernels[key] = jax.jit(lambda *x: primitive.bind(*jnp.broadcast_arrays(*x), **params))
    return _kernels[key]


def _piece(flat: Array, start: int, length: int) -> Array:
    piece = flat[start : start + length]
    if piece.size == length:
        return piece
    padded = _empty((length,), flat.dtype)
    padded[: piece.size], padded[piece.size :] = piece, piece[-1]
    return padded


def _packed(array: Array) -> Array:
    """An array whose elements lie side by side, in order."""
    if array.flags.c_contiguous:
        return array
    copy = _empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _empty(shape: Index, dtype: Any) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
