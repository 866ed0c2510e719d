"""One more run of a traced call, of which only the results are looked at, as a fix's trial needs.

No op is measured or placed. All that the run does is taken back, as a traced run's is.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from graphloupe.frameworks.common.interrupts import finish
from graphloupe.frameworks.torch import compat, nests
from graphloupe.frameworks.torch.arrays import Key, Ref, flat, is_plain
from graphloupe.frameworks.torch.monitor.peaks import not_finite
from graphloupe.frameworks.torch.reach import Reach
from graphloupe.frameworks.torch.trace import naming
from graphloupe.frameworks.torch.trace.limits import Limits
from graphloupe.frameworks.torch.trace.observer import Observer, plainly
from graphloupe.frameworks.torch.trace.recipes import copied
from graphloupe.frameworks.torch.trace.results import local
from graphloupe.frameworks.torch.trace.tape import by_name, traits_of, written_arguments
from graphloupe.frameworks.torch.trace.undoing import Bindings, store


class PlainRun(Observer):
    """The caller puts back the tensors in `covered`. Any other that is written to is copied."""

    def __init__(self, covered: Collection[Key], limits: Limits) -> None:
        super().__init__(set())
        self.limits = limits
        self._covered = covered
        self._written: dict[Key, tuple[Ref, Any, Any]] = {}
        """Each tensor from outside that has been written to, with a copy if it needs one."""
        self._repointed: list[tuple[Any, Any]] = []
        self._states: list[Bindings] = []
        self._has_scaled = False

    def spoilt(
        self,
        function: Callable[[], Any],
        reach: Reach,
        paths: dict[Any, str],
        arguments: dict[str, Any],
        titles: Mapping[str, str],
    ) -> list[str] | None:
        """Run the function, and give the titles of the results that are not finite.

        `titles` has those of the traced call, by path or by name. None says that something else
        is not finite, so that only a trace can tell whether it counts.
        """
        # A variable is known by the tensor that it holds, so it is found before it is rebound.
        variables = naming.places(reach, {}, [], {})
        try:
            with register_optimizer_step_pre_hook(self._before_update):
                result = self.limits.call(self, function)
            if self.limits.reason:
                return None
            with plainly():
                optimizers = list(dict.fromkeys([*reach.optimizers, *self.optimizers]))
                places = naming.places(reach, paths, optimizers, arguments)
                places += [each for each in variables if each.owner is None]
                names = list(self._bad_results(result, places, titles))
            return [titles[name] for name in names] if set(names) <= titles.keys() else None
        finally:
            finish(self._take_back)

    def _bad_results(
        self, result: Any, places: list[naming.Place], titled: Collection[str]
    ) -> Iterator[str]:
        returned = nests.leaves(result)
        bad = set(map(id, not_finite(list(returned.values()))))
        yield from (f"return {path}" for path, each in returned.items() if id(each) in bad)
        stepped = {id(each) for one in self.optimizers for each in naming.parameters_of(one)}
        names: dict[Key, tuple[str, Any]] = {}
        for place in places:
            is_gradient = place.owner is not None and place.optimizer is None
            if (
                is_gradient
                and place.name not in titled
                and (
                    self._has_scaled or id(place.owner) in stepped or self._is_changed(place.owner)
                )
            ):
                continue  # It has been used, or rejected.
            if (tensor := local(place.get())) is None:
                continue
            if self._is_changed(tensor):
                names.setdefault(_key(tensor), (place.name, tensor))
            elif place.name in titled:  # It may have been written to out of sight.
                names.setdefault(_key(tensor), ("", tensor))
        for key, (_, memory, _) in self._written.items():
            names.setdefault(key, ("", memory))
        bad = set(map(id, not_finite([tensor for _, tensor in names.values()])))
        yield from (name for name, tensor in names.values() if id(tensor) in bad)

    def _is_changed(self, tensor: Any) -> bool:
        if not is_plain(tensor):
            return True
        return compat.storage_id(tensor) in self.made or Ref(tensor).key in self._written

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        if (traits := traits_of(op)) is None:
            return op(*args, **options)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A wrapper, such as DTensor, then runs plain ops that are seen.
        if traits.simpler is not None:
            with self:
                return traits.simpler(*args, **options)
        self.limits.pulse()
        with compat.without_function_modes():
            if traits.may_write:
                arguments = by_name(op, args, options)
                self._protect([arguments[name] for name in written_arguments(op, arguments)])
                self._has_scaled |= traits.name == "_amp_update_scale_"
            result = op(*args, **options)
            if traits.allocates:
                self._note_new(result, args)
        return result

    def _note_new(self, result: Any, args: Any) -> None:
        given = compat.storage_id(args[0]) if args and is_plain(args[0]) else None
        for each in flat(result):
            if is_plain(each) and (storage := compat.storage_id(each)) != given:
                self.made.add(storage)

    def _protect(self, targets: list[Any]) -> None:
        for tensor in flat(targets):
            if is_plain(tensor) and compat.storage_id(tensor) not in self.made:
                ref = Ref(tensor)
                if ref.key not in self._written:
                    copy = None if ref.key in self._covered else copied(tensor, ref)
                    self._written[ref.key] = ref, tensor.detach(), copy

    def _before_update(self, optimizer: Any, *_arguments: Any) -> None:
        """With a fix, an optimizer may step that the failing call skipped."""
        if self in compat.dispatch_modes() and optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
            with plainly():
                self._states.append(Bindings([], [optimizer]))

    def _take_back(self) -> None:
        for tensor, memory in reversed(self._repointed):
            tensor.data = memory
        for ref, memory, copy in reversed(self._written.values()):
            if copy is not None:
                store(ref, memory, copy)
        for bindings in self._states:
            bindings.restore()

    def note_read(self, tensor: Any) -> None:
        return

    def note_literal(self, tensor: Any, written: float) -> None:
        return

    def note_repointing(self, tensor: Any) -> None:
        with plainly():
            if is_plain(tensor) and compat.storage_id(tensor) not in self.made:
                self._repointed.append((tensor, tensor.detach()))


def _key(tensor: Any) -> Any:
    return Ref(tensor).key if is_plain(tensor) else id(tensor)
