"""The state that a step can reach, kept so that the step can be undone or run again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from graphloupe.frameworks.common.authorship import Authorship, Witness
from graphloupe.frameworks.common.code_names import carried_in
from graphloupe.frameworks.common.outcome import Logs
from graphloupe.frameworks.common.slots import Slot
from graphloupe.frameworks.common.variables import Variables
from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.frameworks.torch.monitor.copies import Copies
from graphloupe.frameworks.torch.monitor.peaks import not_finite
from graphloupe.frameworks.torch.reach import LONGEST_CONTAINER, Reach, tensors_in
from graphloupe.frameworks.torch.trace.ambient import Ambient
from graphloupe.frameworks.torch.trace.naming import parameters_of
from graphloupe.monitor.host_state import HostState


def training_state(reach: Reach) -> list[Any]:
    """The tensors of the models, optimizers and scalers, and whatever else needs a gradient."""
    found: list[Any] = []
    for module in reach.all_modules:
        for table in compat.own_tensors(module):
            found += table.values()
    for optimizer in reach.optimizers:
        found += parameters_of(optimizer)
        for state in optimizer.state.values():
            found += state.values()
        found += [group.get("lr") for group in optimizer.param_groups]
    for scaler in reach.scalers:
        found += [compat.scaler_tensor(scaler, name) for name in ("scale", "growth_tracker")]
    found += [tensor for _, tensor in reach.tensors if tensor.requires_grad and tensor.is_leaf]
    return list({id(each): each for each in found if isinstance(each, torch.Tensor)}.values())


class Snapshot:
    """A copy of the state that a step reaches. It reuses the memory of a `previous` one."""

    def __init__(
        self, reach: Reach, previous: Snapshot | None = None, alike: Snapshot | None = None
    ) -> None:
        """A tensor that is still as in the snapshot `alike` shares that one's copy."""
        self.reach = reach
        self.ambient = Ambient.now()
        self.authorship = Authorship(reach.codes)
        state = training_state(reach)
        self.state = [tensor for tensor in state if is_plain(tensor)]
        odd = [] if len(state) == len(self.state) else [t for t in state if not is_plain(t)]
        self.uncopied = sum(tensor.requires_grad for tensor in odd)
        """How many parameters are no plain memory, and so cannot be put back."""
        others = [tensor for _, tensor in reach.tensors if is_plain(tensor)]
        self.copies: Copies = Copies(
            self.state,
            others,
            previous.copies if previous else None,
            alike.copies if alike else None,
        )
        self.gradients = [(t, _kept(t.grad)) for t in self.state if t.requires_grad and t.is_leaf]
        self._tables = Variables(_tables(reach))
        self._attributes = Variables(map(vars, reach.all_modules))
        self._logs = Logs(reach, reach.queues)
        containers = [each for each in reach.containers if len(each) <= LONGEST_CONTAINER]
        self.variables = Variables(containers, map(Slot.again, reach.variables))
        self._queues = [(each, each.copy()) for each in reach.queues]
        self._host = HostState(reach.arrays, reach.host_generators, self.copies.shapes)
        self._generators = [(each, each.get_state()) for each in _generators(reach)]

    def restore(self, witness: Authorship) -> None:
        """Take back all that a witnessed run has done, to the user's counters and lists too."""
        self._restore_pytorch(witness)
        self.variables.restore(witness)
        self._restore_queues(witness)
        self._logs.restore()
        self._host.restore()

    def rewind(self, witness: Witness, present: Snapshot) -> None:
        """Go back from the `present` to before the call, so that `witness` can see it run again."""
        self._restore_pytorch(self.authorship, present.copies)
        for slot in self.variables.changed(self.authorship):
            witness.claim(slot)
        lists = [(each, each[:]) for each in self.variables.containers if isinstance(each, list)]
        self.variables.restore(self.authorship)
        self._restore_queues(self.authorship)
        if self.authorship.alone:
            present._logs.cut_back_to(self._logs, LONGEST_CONTAINER)
        for container, before in lists if self.authorship.alone else ():
            if len(container) != len(before):
                witness.claim_items(container, before)
        self._host.restore()

    def undo(self) -> None:
        """Put back the tensors and random state. Counters and logs stay as the call left them."""
        self._restore_pytorch(self.authorship)
        for slot in self.variables.changed(self.authorship):
            now = tensors_in(slot.get())
            if not_finite(now) if slot.is_new else now or tensors_in(slot.value):
                slot.put_back()
        self._host.undo()

    def _restore_pytorch(self, authorship: Authorship, present: Copies | None = None) -> None:
        self.copies.restore(present)
        for tensor, gradient in self.gradients:
            tensor.grad = _kept(gradient)
        for slot in [
            *self._tables.differences(authorship),
            *self._attributes.differences(authorship),
        ]:
            if not authorship.is_foreign(slot):
                slot.put_back()
        for generator, state in self._generators:
            generator.set_state(state)

    def _restore_queues(self, authorship: Authorship) -> None:
        """A deque that another thread may be using is left alone."""
        for queue, items in self._queues if authorship.alone else ():
            queue.clear()
            queue.extend(items)

    def rebound(self) -> Iterator[tuple[Slot, Any]]:
        """The tensors that the call has put in the user's variables, each with its slot."""
        for slot in self.variables.changed(self.authorship):
            yield from ((slot, tensor) for tensor in tensors_in(slot.get()))

    def carried(self) -> Iterator[tuple[str, Any]]:
        """The tensors that the call has put in modules' plain attributes, after reading those.

        Any other is a note for someone else, as a kept activation or a metric is.
        """
        slots = self._attributes.changed(self.authorship)
        if slots := [slot for slot in slots if isinstance(slot.get(), torch.Tensor)]:
            read = frozenset[str]().union(*map(carried_in, self.reach.codes))
            yield from self._logs.assigned(slot for slot in slots if slot.key in read)

    def stored(self, logs: Logs | None = None) -> Iterator[tuple[str, Any]]:
        """What the call has left in the user's variables, lists and NumPy arrays, by its path.

        A later run of the call gives its own `logs`, since a list cannot always be put back.
        """
        for variables in (self.variables, self._attributes):
            yield from self._logs.assigned(variables.changed(self.authorship))
        if self.authorship.alone_in_users_code:  # Another thread may be filling a list with data.
            yield from (logs or self._logs).appended()
            yield from ((self.reach.names[id(array)], new) for array, new in self._host.written())

    def has_trained(self) -> bool:
        """Whether the call has changed a weight or its gradient."""
        weights = [tensor for tensor, _ in self.gradients]
        tensors = [*(each.grad for each in weights if each.grad is not None), *weights]
        return self.copies.was_written(tensors) and any(map(self.copies.changed, tensors))


def _kept(gradient: Any) -> Any:
    """A dense gradient's values are among the copies. A sparse one has to be its own copy."""
    return gradient.clone() if gradient is not None and gradient.is_sparse else gradient


def _tables(reach: Reach) -> Iterator[Any]:
    """PyTorch's own dicts that a step changes."""
    for module in reach.all_modules:
        yield from compat.own_tensors(module)
    for optimizer in reach.optimizers:
        yield from (vars(optimizer), optimizer.state, *optimizer.state.values())
        yield from optimizer.param_groups
    yield from map(vars, reach.schedulers)
    for scaler in reach.scalers:
        stages = compat.scaler_stages(scaler)
        yield from (vars(scaler), stages, *stages.values())


def _generators(reach: Reach) -> list[Any]:
    cards = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *cards, *reach.generators]
