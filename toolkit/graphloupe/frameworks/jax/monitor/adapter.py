"""`gl.watch` for JAX. The step gets its own arguments, and one jitted check reads its results."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from graphloupe.frameworks.common.interrupts import finish
from graphloupe.frameworks.common.parameters import Parameters
from graphloupe.frameworks.common.slots import Slot
from graphloupe.frameworks.jax.arrays import to_host
from graphloupe.frameworks.jax.compat import refill
from graphloupe.frameworks.jax.monitor.calls import JaxCall, Past
from graphloupe.frameworks.jax.monitor.layers import Weights, state_among, weights_in
from graphloupe.frameworks.jax.monitor.outcome import Outcome, meant
from graphloupe.frameworks.jax.nests import is_array, named_leaves, with_records_opened
from graphloupe.frameworks.jax.trace.state import State, holds
from graphloupe.frameworks.jax.trace.titles import Titles
from graphloupe.frameworks.jax.trace.tracing import Traced
from graphloupe.frameworks.jax.trace.values import is_on_host, value_of
from graphloupe.ir.dtypes import host_array
from graphloupe.monitor.adapter import Repeatable, Step, Undone
from graphloupe.monitor.host_state import HostState, host_peak
from graphloupe.monitor.journal import Journal
from graphloupe.monitor.measurements import Measurements
from graphloupe.record.errors import UnavailableError
from graphloupe.record.model import Layer, TrackKind
from graphloupe.record.notation import Array, counted
from graphloupe.record.values import Value


def open_adapter(step: Callable[..., Any]) -> Step:
    return _JaxAdapter(step)


_FEW = 1 << 16
_copies = jax.jit(lambda arrays: [jnp.copy(array) for array in arrays])
_peaks = jax.jit(lambda arrays: jnp.stack([_peak(array) for array in arrays]))


def _peak(array: Any) -> Any:
    """A real scalar itself, and otherwise the largest magnitude. It is not finite if any is not."""
    if array.ndim or jnp.iscomplexobj(array):
        array = abs(array)
    array = array.astype(array.dtype if array.dtype.itemsize > 4 else jnp.float32)
    # A maximum on XLA's CPU may skip a NaN.
    return jnp.where(jnp.isnan(array), jnp.inf, array).max(initial=0) if array.ndim else array


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


class _Failed(NamedTuple):
    paths: Sequence[str]
    """The path of each leaf of a call's results and changed state."""
    slots: Sequence[Slot]
    """Those to put back."""
    scalars: Mapping[int, float]
    """The leaves that are single floats, by position."""


class _JaxAdapter(Step):
    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step
        self._parameters = Parameters(step)
        self._pure = type(step) is type(_copies)  # `jax.jit` runs no Python once it has compiled.
        self._donated: dict[Any, bool] = {}
        self._history = Measurements()
        self._previous: list[Any] = []
        """Weak references to the last healthy call's leaves, to see which of them come back."""
        self._weights = Weights()
        self._state_names: Sequence[str] = ()
        self._loss_at = -1, -1
        """How many leaves the results had, and which of them is the loss."""
        self._forget_call()

    def _forget_call(self) -> None:
        self._arguments: tuple[Sequence[Any], Mapping[str, Any]] = ((), {})
        self._before: State | None = None
        self._host: HostState | None = None
        self._changed: list[Slot] = []
        self._written: list[Any] = []
        """What the call put in each of those slots."""
        self._outcome: Outcome | None = None
        self._others: dict[str, Any] = {}
        """The values outside the call's pytree and its state, by title."""
        self._meant: list[str] = []
        self._failed: _Failed | None = None
        self._spares: list[tuple[Any, Any]] = []
        self._lost = 0
        self._result: Any = None
        self._leaves: list[Any] = []
        self._peaks: dict[int, float] = {}

    def is_traced(self, args: Sequence[Any], named: Mapping[str, Any]) -> bool:
        return holds((args, named), jax.core.Tracer)

    def call(self, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        self._forget_call()
        self._arguments = args, named
        leaves = enumerate(jax.tree.leaves(self._arguments))
        arrays: dict[Any, Any] = {at: leaf for at, leaf in leaves if isinstance(leaf, jax.Array)}
        if not self._pure:
            self._before = self._state(args, named)
            self._host = self._before.host()
            self._outcome = Outcome(self._step, self._before)
            arrays |= self._before.tensors

        # A step that donates an array deletes it. The first call shows which places it takes from.
        living = {place: array for place, array in arrays.items() if _is_living(array)}
        chosen = {id(x): x for place, x in living.items() if self._donated.get(place, True)}
        spares = zip(chosen.values(), _copied(list(chosen.values())), strict=True)
        with self._before.fetches.during_a_run(tracing=False) if self._before else nullcontext():
            result = self._step(*args, **named)
        gone = {id(array) for array in living.values() if array.is_deleted()}
        self._donated = {
            place: id(array) in gone or self._donated.get(place, False)
            for place, array in living.items()
        }
        self._spares = [(array, spare) for array, spare in spares if id(array) in gone]
        self._lost = len(gone) - len(self._spares)
        self._changed = self._before.changed() if self._before else []
        self._written = [slot.get() for slot in self._changed]
        return result

    def _state(self, args: Sequence[Any], named: Mapping[str, Any]) -> State:
        return State(self._step, self._parameters.bind(args, named))

    def suspects(self, result: Any, limit: float) -> Iterator[tuple[str, Array]]:
        self._result = result = with_records_opened(result)
        self._others = self._other_values(result)
        self._leaves = leaves = [*jax.tree.leaves((result, self._written)), *self._others.values()]
        self._peaks = _peaks_by_position(leaves)
        if len(leaves) != len(self._previous):  # A position now means another leaf.
            self._history, self._previous = Measurements(), []
        doubtful = {id(leaves[at]) for at, peak in self._peaks.items() if not abs(peak) <= limit}
        if not doubtful:
            return
        returned = named_leaves("", result)
        shapes = {path: np.shape(leaf) for path, leaf in returned if is_array(leaf)}
        titles = Titles(self._step, shapes, self._parameters.bind(*self._arguments))
        found = [(titles.of(path), leaf) for path, leaf in returned if id(leaf) in doubtful]
        for slot, value in zip(self._changed, self._written, strict=True):
            found += named_leaves(slot.name, value)
        others = [(title, value) for title, value in self._others.items() if id(value) in doubtful]
        self._meant = meant(others, self._data)
        found += [(title, value) for title, value in others if title not in self._meant]
        yield from ((name, _host(leaf)) for name, leaf in found if id(leaf) in doubtful)

    def _other_values(self, result: Any) -> dict[str, Any]:
        before, host = self._before, self._host
        if self._outcome is None or before is None or host is None:
            return {}

        def arrays() -> Iterator[tuple[str, Any]]:
            return ((before.names[id(array)], new) for array, new in host.written())

        return self._outcome.others(result, self._written, before.seen, arrays)

    def _data(self) -> list[Any]:
        """The arrays that the call was given, or has fetched."""
        fetched = self._before.fetches.leaves() if self._before else []
        leaves = jax.tree.leaves((self._arguments, fetched))
        return [
            x
            for x in leaves
            if isinstance(x, np.ndarray) or (isinstance(x, jax.Array) and _is_living(x))
        ]

    def note_in(self, journal: Journal, result: Any, *, sampled: bool) -> None:
        if len(self._leaves) != self._loss_at[0]:
            self._loss_at = len(self._leaves), _position_of_loss(self._result, self._peaks)
        if self._loss_at[1] in self._peaks:
            journal.note_loss(self._peaks[self._loss_at[1]])
        if sampled:
            returned = {id(leaf()) for leaf in self._previous if leaf}
            given = self._parameters.bind(*self._arguments)
            self._state_names = list(state_among(given, self._leaves, returned))
            journal.note_sample(self._weights.sample(self._given_weights()))

    def _given_weights(self) -> dict[tuple[str, ...], Any]:
        """The weights that the latest call began with."""
        given = self._parameters.bind(*self._arguments)
        state = {name: given[name] for name in self._state_names if name in given}
        state |= {slot.name: slot.value for slot in self._changed}
        spares = {id(array): spare for array, spare in self._spares}
        arrays = {path: spares.get(id(x), x) for path, x in weights_in(state).items()}
        return {path: array for path, array in arrays.items() if _is_living(array)}

    def layers(self) -> Sequence[Layer]:
        return self._weights.layers

    def value(self, layer: str, kind: TrackKind, latest: Callable[[], Any]) -> Value:
        has_run = self._leaves or self._failed
        arrays = self._given_weights() if has_run and kind == "weight" else {}
        for path, array in arrays.items():
            if ".".join(path) == layer:
                return value_of(array)
        raise UnavailableError(
            "of a JAX step's layers, only single arrays of weights have values.",
            "The graph of the call has every activation and gradient.",
        )

    def passed(self, number: int) -> None:
        self._history.note(number, self._peaks)
        self._previous = [isinstance(x, jax.Array) and weakref.ref(x) for x in self._leaves]

    def _revive(self) -> None:
        """Give each donated array its contents back, so that the user's variables work again."""
        for array, spare in self._spares:
            if array.is_deleted():
                refill(array, spare)

    def _has_more(self) -> bool:
        """Whether the call has results besides the pytree that it returned."""
        return bool(self._changed or self._others)

    def _as_failed(self) -> _Failed:
        """What is needed of the call's results once they have been let go."""
        if self._failed is not None:
            return self._failed
        paths = [path for path, _ in named_leaves("[0]" if self._has_more() else "", self._result)]
        spoilt = []
        for slot, value in zip(self._changed, self._written, strict=True):
            paths += [f"[1][{name!r}]" for name, _ in named_leaves(slot.name, value)]
            # A new key with finite values is an entry in a log or a cache.
            if not slot.is_new or not _is_finite(value):
                spoilt.append(slot)
        paths += [f"[1][{title!r}]" for title in self._others]
        scalars = {at: peak for at, peak in self._peaks.items() if _is_number(self._leaves[at])}
        return _Failed(paths, spoilt, scalars)

    def capture(self) -> Repeatable:
        self._revive()
        failed = self._as_failed()
        past = Past(failed.paths, self._history, self._previous, failed.scalars, self._meant)
        moment = self._before, self._host
        return JaxCall(
            self._step, *self._arguments, *moment, self._changed if self._has_more() else None, past
        )

    def look(self, args: Sequence[Any], named: Mapping[str, Any]) -> Repeatable:
        state = self._state(args, named)
        host = state.host()
        try:
            rebound = None if self._pure else Traced(self._step, args, named, state).rebound
        finally:
            finish(host.restore)
        return JaxCall(self._step, args, named, state, host, rebound, None)

    def undo(self) -> Undone:
        self._revive()
        self._failed = self._as_failed()
        self._result, self._leaves, self._written = None, [], []  # As large as the model.
        self._others = dict.fromkeys(self._others)
        for slot in self._failed.slots:
            slot.put_back()
        if self._host is not None:
            self._host.undo()
        lost = (
            f"This call donated {counted(self._lost, 'array')} that earlier calls did not, so "
            "they could not be put back."
        )
        return Undone(
            bool(self._changed or self._spares),
            [lost] if self._lost else [],
            certain=self._before is None or self._before.is_whole,
        )


def _position_of_loss(result: Any, peaks: Mapping[int, float]) -> int:
    """The float scalar with "loss" in its path, or else the only one; −1 if there is none such."""
    leaves = enumerate(named_leaves("", result))
    scalars = {at: path for at, (path, leaf) in leaves if at in peaks and not np.ndim(leaf)}
    named = [at for at, path in scalars.items() if "loss" in path.lower()]
    return named[0] if named else next(iter(scalars)) if len(scalars) == 1 else -1


def _host(leaf: Any) -> Array:
    """Numbers that a watch judges as it would the leaf, while an array stays on its device."""
    if isinstance(leaf, jax.Array):
        return value_of(leaf).stats().extremes
    is_known = isinstance(leaf, float | np.generic | np.ndarray)
    return to_host(leaf) if is_known else host_array(leaf, "a result")


def _is_finite(tree: Any) -> bool:
    return all(map(math.isfinite, _peaks_by_position(jax.tree.leaves(tree)).values()))


def _is_number(leaf: Any) -> bool:
    return not np.ndim(leaf) and not jnp.iscomplexobj(leaf)


def _is_living(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and not array.is_deleted()


def _copied(arrays: list[Any]) -> list[Any]:
    try:
        return _copies(arrays) if arrays else []
    except ValueError:  # They are on different devices.
        return [jnp.copy(array) for array in arrays]


def _peak_in_place(array: Array) -> float:
    """`_peak` of an array on the CPU, where NumPy finds it many times as fast as XLA."""
    peak = float(np.maximum(-array.min(), array.max()))
    return math.inf if math.isnan(peak) else peak


def _peaks_by_position(leaves: Sequence[Any]) -> dict[int, float]:
    """`_peak` of each leaf that holds floats."""
    found: dict[int, float] = {}
    groups: dict[Any, list[int]] = {}
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array):
            if isinstance(leaf, jax.core.Tracer) or not _is_inexact(leaf.dtype):
                continue
            if leaf.size > _FEW and leaf.dtype == np.float32 and is_on_host(leaf):
                found[at] = _peak_in_place(np.asarray(leaf))
            else:
                groups.setdefault(leaf.sharding, []).append(at)
        elif (peak := host_peak(leaf)) is not None:
            found[at] = peak
    for group in groups.values():
        peaks = np.asarray(_peaks([leaves[at] for at in group]))
        found.update(zip(group, peaks.tolist(), strict=True))
    return found
