"""Pytrees of arguments and results, and how their leaves match a function's inputs and outputs."""

from __future__ import annotations

import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from graphloupe.frameworks.common.errors import GuardError
from graphloupe.frameworks.common.parameters import Parameters
from graphloupe.frameworks.jax.arrays import carried_type, carrier, from_host, is_key, to_host
from graphloupe.ir.dtypes import conform, host_array
from graphloupe.record.errors import ArgumentError, DTypeError, ShapeError
from graphloupe.record.notation import Array, brackets

NUMBERS = (bool, int, float, complex)
_SORTED = (dict, defaultdict)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def named_leaves(name: str, tree: Any) -> list[tuple[str, Any]]:
    """Each leaf, with the Python that reaches it: `params['dense']['kernel']`."""
    found = jax.tree_util.tree_leaves_with_path(tree)
    if variable := getattr(sys.modules.get("flax.nnx"), "Variable", None):
        # A variable's array goes by the variable's own name.
        outer = jax.tree_util.tree_leaves_with_path(tree, lambda each: isinstance(each, variable))
        holders = {path for path, each in outer if isinstance(each, variable)}
        found = [(path[:-1] if path[:-1] in holders else path, leaf) for path, leaf in found]
    return [(name + jax.tree_util.keystr(path), leaf) for path, leaf in found]


@jax.tree_util.register_pytree_with_keys_class
class _Fields(dict[str, Any]):
    """A record's fields, whose paths are written as attributes."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        return [(jax.tree_util.GetAttrKey(name), self[name]) for name in self], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Sequence[str], values: Sequence[Any]) -> _Fields:
        return cls(zip(names, values, strict=True))


def with_records_opened(result: Any) -> Any:
    """A result in which each dataclass or namespace that hides arrays from JAX is a dict."""

    def opened(leaf: Any) -> Any:
        if not _is_record(leaf):
            return leaf
        fields = _Fields(vars(leaf))
        holds_array = any(isinstance(each, jax.Array) for each in jax.tree.leaves(fields))
        return fields if holds_array else leaf

    return jax.tree.map(opened, result) if any(map(_is_record, jax.tree.leaves(result))) else result


def _is_record(leaf: Any) -> bool:
    kind = type(leaf)
    return kind is SimpleNamespace or (dataclasses.is_dataclass(kind) and bool(kind.__dictoffset__))


def mapped(change: Callable[[Any, Any], Any], tree: Any) -> Any:
    """A tree with `change` of each path and leaf. Its dicts keep their order, which JAX sorts."""
    return _ordered(jax.tree.map_with_path(change, tree), _key_orders(tree))


def _dicts_in(tree: Any) -> Iterator[dict[Any, Any]]:
    for each in jax.tree.leaves(tree, lambda part: type(part) in _SORTED):
        if type(each) in _SORTED:
            yield each
            yield from _dicts_in([each[key] for key in sorted(each)])


def _key_orders(tree: Any) -> list[list[Any]]:
    return [list(each) for each in _dicts_in(tree)]


def _ordered(tree: Any, orders: Sequence[Sequence[Any]]) -> Any:
    """Put the keys of a newly made tree in these orders, as `batch.values()` depends on them."""
    for each, keys in zip(list(_dicts_in(tree)), orders, strict=False):
        for key in keys if each.keys() == set(keys) else ():
            each[key] = each.pop(key)
    return tree


class Arguments:
    """The example call. Arrays are traced, and so are Python numbers of the types in `numbers`.

    Every other leaf is part of the program, so a later call must give the same one.
    """

    def __init__(
        self,
        parameters: Parameters,
        args: Sequence[Any],
        named: Mapping[str, Any],
        numbers: tuple[type, ...],
    ) -> None:
        self._parameters, self._by_position = parameters, len(args)
        given = parameters.bind(args, named)
        self._trees = {name: jax.tree.structure(value) for name, value in given.items()}
        self._orders = {name: _key_orders(value) for name, value in given.items()}
        found = [each for name, value in given.items() for each in named_leaves(name, value)]
        self._fixed = {
            at: (name, leaf)
            for at, (name, leaf) in enumerate(found)
            if not is_array(leaf) and type(leaf) not in numbers
        }
        traced = [each for at, each in enumerate(found) if at not in self._fixed]
        self.names = [name for name, _ in traced]
        self.examples = [leaf for _, leaf in traced]
        self.are_concrete = not any(isinstance(x, jax.ShapeDtypeStruct) for x in self.examples)
        self.avals: Sequence[Any] = ()

    def rebuilt(self, traced: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The call, with these in place of the traced leaves."""
        rest = iter(traced)
        count = len(traced) + len(self._fixed)
        leaves = (self._fixed[at][1] if at in self._fixed else next(rest) for at in range(count))
        values = [
            (name, tree.unflatten([next(leaves) for _ in range(tree.num_leaves)]))
            for name, tree in self._trees.items()
        ]
        values = [(name, _ordered(value, self._orders[name])) for name, value in values]
        by_position = [value for _, value in values[: self._by_position]]
        return by_position, dict(values[self._by_position :])

    def flatten(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """One array for each input."""
        given = self._parameters.bind(args, named)
        if given.keys() != self._trees.keys():
            raise ArgumentError(
                f"the function was imported with the arguments ({', '.join(self._trees)}), "
                f"but was given ({', '.join(given)}).",
                "Give the same ones, or import it again with these.",
            )
        leaves = []
        for name, tree in self._trees.items():
            try:
                leaves += tree.flatten_up_to(given[name])
            except (ValueError, TypeError) as error:
                raise ArgumentError(
                    f"{name} is not laid out as it was at the import: {str(error)[:200]}",
                    "Give the same pytree, or import the function again with this one.",
                ) from None
        for at, (name, then) in self._fixed.items():
            if leaves[at] is not then and (is_array(leaves[at]) or leaves[at] != then):
                raise GuardError(
                    f"{name} was {then!r} at the import, and is part of the traced program.",
                    f"Import the function again to use {leaves[at]!r}.",
                )
        traced = [leaf for at, leaf in enumerate(leaves) if at not in self._fixed]
        return list(map(_argument, self.names, traced, self.avals))

    def arrays(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Array]:
        """As `flatten`, each in its input's dtype."""
        given = zip(self.flatten(args, named), self.names, self.avals, strict=True)
        return [conform(x, carrier(a.dtype).dtype, f"the argument {name}") for x, name, a in given]


def _argument(name: str, value: Any, aval: Any) -> Any:
    if isinstance(value, jax.Array) and value.is_deleted():
        raise ArgumentError(
            f"{name} was donated to a jitted function, which deleted it.",
            "Pass that function's result, or a copy that was made before the call.",
        )
    kind = carrier(aval.dtype).kind
    keyed = isinstance(value, jax.Array) and is_key(value.dtype)
    if (keyed or kind == "key") and getattr(value, "dtype", None) != aval.dtype:
        raise DTypeError(
            f"{name} was of the type {aval.dtype} at the import, but is not now.",
            "jax.random.key and jax.random.PRNGKey make different types. Keep to one.",
        )
    if kind != "plain":
        value = to_host(value if keyed else np.asarray(value).astype(aval.dtype))
    elif not hasattr(value, "shape") or isinstance(value, jax.Array):
        value = host_array(value, f"the argument {name}")
    shape = carried_type(aval)[1]
    if tuple(value.shape) != shape:
        raise ShapeError(
            f"{name} has the shape {brackets(value.shape)}, but was traced at {brackets(shape)}.",
            "JAX traces at fixed shapes. Import the function again with these arguments.",
        )
    return value


class Results:
    """What the function returned. Leaves that are not numbers come back as they were.

    So do Python's and NumPy's numbers, unless `on_host` is true.
    """

    def __init__(self, result: Any, *, on_host: bool) -> None:
        leaves, self._tree = jax.tree.flatten(result)
        self._fixed = {
            at: leaf
            for at, leaf in enumerate(leaves)
            if not isinstance(leaf, jax.Array)
            and not (on_host and (is_array(leaf) or type(leaf) in NUMBERS))
        }
        paths = [name for name, _ in named_leaves("", result)]
        self.paths = [path for at, path in enumerate(paths) if at not in self._fixed]
        self.avals: Sequence[Any] = ()

    def traced(self, result: Any) -> list[Any]:
        return [leaf for at, leaf in enumerate(jax.tree.leaves(result)) if at not in self._fixed]

    def rebuild(self, outputs: list[Any]) -> Any:
        arrays = (
            value
            if carrier(aval.dtype).kind == "plain"
            else from_host(host_array(value, "a result"), aval.dtype)
            for value, aval in zip(outputs, self.avals, strict=True)
        )
        places = range(self._tree.num_leaves)
        return self._tree.unflatten(
            [self._fixed[at] if at in self._fixed else next(arrays) for at in places]
        )
