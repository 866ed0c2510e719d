"""The record of one call: its ATen ops in order, and the values that came from outside it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from graphloupe.frameworks.common.errors import UnsupportedError
from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import Key, Ref, flat, refs
from graphloupe.frameworks.torch.trace.sites import Site
from graphloupe.record.health import has_workspaces
from graphloupe.record.notation import Array

_BATCH_NORMS = (
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
)
_UNSEEN_NAMESPACES = ("profiler", "streams")
_COLLECTIVE = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem")
_OVERWRITERS = (
    *("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_", "bernoulli_", "normal_"),
    *("uniform_", "exponential_", "random_", "cauchy_", "geometric_", "log_normal_"),
)
_MASKED = ("index", "index_put", "index_put_", "_index_put_impl_", "masked_select")
_LIST_OPS = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd", "_amp_foreach_")


@dataclass(eq=False)
class Event:
    """One op, or with no `op`, one read of a tensor by Python. Its tensors are `Ref`s."""

    op: Any
    arguments: dict[str, Any]
    """By the names in the op's schema, defaults included."""
    site: Site
    returned: list[Ref | None] = field(default_factory=list)
    """The new tensors that it gave. None stands for any other result."""
    changed: dict[str, Any] = field(default_factory=dict)
    """The arguments that it wrote to, as they were afterwards."""
    views: list[Ref] = field(default_factory=list)
    """The results that look at the memory of the first argument."""
    forward: Event | None = None
    """For a backward op, the op that it differentiates."""
    seen: Array | None = None
    """The value that Python read, or that a random op drew."""
    random_state: Any = None
    counts: list[int] = field(default_factory=list)
    """For each mask that it indexed with, how many elements were chosen."""

    def __post_init__(self) -> None:
        self.name = "" if self.op is None else op_name(self.op)
        """The op's name: "add_" for `aten::add_.Tensor`. Other libraries' keep their prefix."""

    @property
    def targets(self) -> list[Ref | None]:
        """All that it computes: what it returned, then what it changed."""
        return [*self.returned, *refs(self.changed)]

    @property
    def has_parts(self) -> bool:
        is_on_lists = self.name.startswith(_LIST_OPS)
        return is_on_lists and not isinstance(self.arguments.get("scalars"), Ref)

    def parts(self) -> Iterator[Event]:
        """An op on lists of tensors, as one op for each place in them; any other op as it is."""
        if not self.has_parts:
            yield self
            return

        def part(named: dict[str, Any], at: int) -> dict[str, Any]:
            return {k: v[at : at + 1] if isinstance(v, list) else v for k, v in named.items()}

        for at in range(max(len(v) for v in self.arguments.values() if isinstance(v, list))):
            arguments, changed = part(self.arguments, at), part(self.changed, at)
            returned = self.returned[at : at + 1]
            yield replace(self, arguments=arguments, changed=changed, returned=returned)


@dataclass(eq=False)
class Leaf:
    """A tensor that the call read but did not make, with its value at that time."""

    ref: Ref
    tensor: Any
    value: Array | None
    """None for an argument, and for the data-less operands of a decomposition."""
    literal: bool = False
    """Whether the call built it from Python's data, as `torch.tensor` does."""
    written: float | None = None


@dataclass(eq=False)
class Tape:
    events: list[Event] = field(default_factory=list)
    leaves: dict[Key, Leaf] = field(default_factory=dict)
    made: set[int] = field(default_factory=set)
    """The storages that the call allocated."""
    repointed: list[tuple[Any, Any]] = field(default_factory=list)
    """Each tensor whose `.data` was assigned to, with the memory that it had."""
    refusal: UnsupportedError | None = None
    """Why the record stops short. The call itself goes on, so that it has its side effects."""


@functools.cache
def op_name(op: Any) -> str:
    return str(compat.schema(op).name).removeprefix("aten::")


class Traits(NamedTuple):
    """What has to be known of an op each time that it runs."""

    name: str
    simpler: Callable[..., Any] | None
    """The same op in plainer ones, if it is to be seen as those."""
    is_collective: bool
    is_random: bool
    reshapes_itself: bool
    may_write: bool
    allocates: bool
    """Whether its schema has a result in new memory."""
    has_workspaces: bool
    shape_only: frozenset[str]
    """The arguments whose elements make no difference to it."""


@functools.cache
def traits_of(op: Any) -> Traits | None:
    """None for an op that has no schema, or that computes nothing."""
    if not isinstance(op, compat.OpOverload) or op.namespace in _UNSEEN_NAMESPACES:
        return None
    if (name := op_name(op)) == "record_stream":
        return None
    schema = compat.schema(op)
    outs = [each.name for each in schema.arguments if each.is_out]
    ignores_self = name.endswith("_like") or name.startswith("new_") or name in _OVERWRITERS
    return Traits(
        name,
        compat.composite_kernel(op),
        op.namespace in _COLLECTIVE,
        torch.Tag.nondeterministic_seeded in op.tags,
        torch.Tag.inplace_view in op.tags,
        name in _BATCH_NORMS or bool(_declared_writes(op)),
        any(each.alias_info is None for each in schema.returns),
        has_workspaces(name),
        frozenset([*outs, *["self"] * ignores_self]),
    )


def by_name(op: Any, args: Any, options: dict[str, Any]) -> dict[str, Any]:
    """An op's arguments by the names in its schema, defaults included."""
    defaults = _defaults(op)
    named = {**defaults, **options}
    named.update(zip(defaults, args, strict=False))
    return named


@functools.cache
def _defaults(op: Any) -> dict[str, Any]:
    found = {}
    for argument in compat.schema(op).arguments:
        # The schema gives a default dtype as a bare number.
        usable = argument.has_default_value() and "ScalarType" not in str(argument.real_type)
        found[argument.name] = argument.default_value if usable else None
    return found


def called(op: Any, arguments: dict[str, Any], function: Any = None) -> Any:
    """Call an op, or a `function` of the same signature, with arguments from `by_name`."""
    args, options = [], {}
    for argument in compat.schema(op).arguments:
        value = arguments[argument.name]
        if not argument.kwarg_only:
            args.append(value)
        elif not argument.has_default_value() or value not in (None, argument.default_value):
            options[argument.name] = value
    return (function or op)(*args, **options)


def written_arguments(op: Any, arguments: dict[str, Any]) -> list[str]:
    """The names of the arguments whose elements the op overwrites."""
    if op_name(op) in _BATCH_NORMS:  # Their schemas do not own up to it.
        statistics = ["running_mean", "running_var"] if arguments.get("training", True) else []
        return [*statistics, *_declared_writes(op)]
    return _declared_writes(op)


@functools.cache
def _declared_writes(op: Any) -> list[str]:
    if torch.Tag.inplace_view in op.tags:
        return []
    return [a.name for a in compat.schema(op).arguments if a.alias_info and a.alias_info.is_write]


def new_results(op: Any, result: Any) -> list[Any]:
    """An op's results in order, without those that are its own written arguments."""
    is_new = _new_returns(op)
    results = result if len(is_new) > 1 else [result] * len(is_new)
    return flat([each for new, each in zip(is_new, results, strict=True) if new])


@functools.cache
def _new_returns(op: Any) -> list[bool]:
    return [not (r.alias_info and r.alias_info.is_write) for r in compat.schema(op).returns]


def chosen_counts(name: str, arguments: dict[str, Any]) -> list[int]:
    """For each mask that an op indexes with, how many elements it chooses."""
    if name not in _MASKED:
        return []
    indices = flat(arguments.get("indices", arguments.get("mask")))
    masks = [i for i in indices if i is not None and i.dtype in (torch.bool, torch.uint8)]
    return [int(mask.count_nonzero()) for mask in masks]
