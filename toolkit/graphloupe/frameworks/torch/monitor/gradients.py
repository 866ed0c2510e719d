"""Whether a NaN or an Inf that a call leaves in `.grad` will do harm.

It will if it waits there for a later update, as under gradient accumulation. It will not if a
`GradScaler` is looking for it, or if the step itself skipped the update and starts every
call afresh.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from graphloupe.frameworks.torch import compat, nests
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.frameworks.torch.monitor.peaks import not_finite
from graphloupe.frameworks.torch.monitor.snapshot import Snapshot
from graphloupe.frameworks.torch.trace.naming import parameters_of
from graphloupe.frameworks.torch.trace.observer import plainly
from graphloupe.frameworks.torch.trace.rehearsal import Rehearsal

_STAND_IN = 1e-3


class Scaling:
    """What the `GradScaler`s did in one call."""

    def __init__(self, scalers: Sequence[Any]) -> None:
        self._scalers = scalers
        self._losses: list[Any] = []

    @property
    def in_use(self) -> bool:
        """Whether gradients are scaled. A disabled scaler never has a scale."""
        return any(compat.scaler_tensor(scaler, "scale") is not None for scaler in self._scalers)

    @contextmanager
    def spying(self) -> Iterator[None]:
        """Note each loss that is scaled, to tell a scaler's own overflow from a bad batch."""
        unspied = [scaler for scaler in self._scalers if "scale" not in vars(scaler)]
        try:
            for scaler in unspied:
                scaler.scale = self._noting(scaler.scale)
            yield
        finally:
            for scaler in unspied:
                vars(scaler).pop("scale", None)

    def _noting(self, scale: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def noted(outputs: Any) -> Any:
            self._losses += [each.detach() for each in nests.leaves(outputs).values()]
            return scale(outputs)

        return noted

    def copes(self, gradients: Sequence[Any]) -> bool:
        """Whether the losses were finite, and the scaled gradients' overflow is what went wrong."""
        if not self.in_use or not self._losses or not_finite(self._losses):
            return False
        # A scaler that has met an overflow starts its count of good steps again.
        counts = [compat.scaler_tensor(scaler, "growth_tracker") for scaler in self._scalers]
        restarted = any(count is not None and int(count) == 0 for count in counts)
        return restarted or bool(not_finite(gradients))


class Habits:
    """What a step has been seen to do with its gradients, over all of its calls."""

    def __init__(self) -> None:
        self._updating_calls = 0
        self._leaves_updates = False
        self._seen_skipping = False

    def note(self, *, updated: bool) -> None:
        """Take account of a call whose gradients were finite."""
        self._updating_calls += updated
        self._leaves_updates |= not updated

    def skipped(self, owners: Sequence[Any], before: Snapshot, call: Callable[[], None]) -> bool:
        """Whether the call skipped its update because of these parameters' bad gradients, and
        the next call will throw them away."""
        if not self._leaves_updates:
            earlier = {id(tensor): gradient for tensor, gradient in before.gradients}
            pairs = [(earlier.get(id(owner)), owner.grad) for owner in owners]
            afresh = all(old is not None and old is not new for old, new in pairs)
            if self._seen_skipping or (afresh and self._updating_calls > 1):
                return True
        self._seen_skipping = not before.uncopied and _recovers(owners, before, call)
        return self._seen_skipping


def _recovers(owners: Sequence[Any], before: Snapshot, call: Callable[[], None]) -> bool:
    """Rehearse the call with the bad gradients left over and finite new ones. Does it learn?"""
    leftovers = [owner.grad.clone() for owner in owners]
    learnt = False

    def trial() -> None:
        nonlocal learnt
        versions = [compat.version(owner) for owner in owners]
        with ExitStack() as hooks:
            for owner, leftover in zip(owners, leftovers, strict=True):
                owner.grad = leftover
                hooks.enter_context(owner.register_hook(_made_finite))
            call()
        with plainly():
            written = versions != [compat.version(owner) for owner in owners]
            changed = written or any(map(before.copies.changed, owners))
            learnt = changed and not not_finite(owners)

    with suppress(Exception):  # A step that cannot go on has not recovered.
        Rehearsal(trial, (), {}, before).traced({"name": "the step's recovery"})
    return learnt


def _made_finite(gradient: Any) -> Any:
    gradient = gradient.coalesce() if gradient.is_sparse else gradient
    return torch.nan_to_num(gradient, _STAND_IN, _STAND_IN, -_STAND_IN)


def optimised(optimizers: Sequence[Any]) -> set[int]:
    """The ids of the parameters that these optimizers update."""
    return {id(each) for optimizer in optimizers for each in parameters_of(optimizer)}


def drop_if_spoilt(parameters: Sequence[Any]) -> bool:
    """Throw all the gradients away if one is not finite, and say whether one was not."""
    owners = [each for each in parameters if is_plain(each) and each.grad is not None]
    spoilt = bool(not_finite([owner.grad for owner in owners]))
    for owner in owners if spoilt else ():
        owner.grad = None
    return spoilt
