"""Taking back what a call does to PyTorch's state: tensors, gradients, optimizers, generators.

Nothing is copied but what the call writes to. Each step can be done twice, in case of Ctrl-C.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from graphloupe.frameworks.common.interrupts import finish
from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import Key, Ref, is_plain
from graphloupe.frameworks.torch.reach import tensors_in
from graphloupe.frameworks.torch.trace.observer import plainly
from graphloupe.frameworks.torch.trace.recipes import Outside, copied, is_allocated, once
from graphloupe.frameworks.torch.trace.tracer import Tracer


class Bindings:
    """Which tensors are each one's gradient and optimizer state now, and the random state."""

    def __init__(self, tensors: Iterable[Any], optimizers: Iterable[Any]) -> None:
        self.gradients = {t: t.grad for t in tensors if t.requires_grad and t.is_leaf}
        self.states = {
            optimizer: {key: (state, dict(state)) for key, state in optimizer.state.items()}
            for optimizer in optimizers
        }
        cards = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._generators = [(each, each.get_state()) for each in (torch.default_generator, *cards)]

    def restore(self) -> None:
        for tensor, gradient in self.gradients.items():
            if tensor.grad is not gradient:
                tensor.grad = gradient
        for optimizer, states in self.states.items():
            for key in [key for key in optimizer.state if key not in states]:
                del optimizer.state[key]
            for state, items in states.values():
                for key in state.keys() - items.keys():
                    del state[key]
                state.update(items)
        for generator, random_state in self._generators:
            generator.set_state(random_state)


class Footprint:
    """All that a traced call touched. `before` is from just before it began."""

    def __init__(self, tracer: Tracer, before: Bindings) -> None:
        self._before = before
        self._made = tracer.flow.made
        self._optimizers = list(dict.fromkeys([*before.states, *tracer.optimizers]))
        leaves = [tracer.flow.values[id] for id in reversed(tracer.flow.leaves.values())]
        outside = [(made.ref, made.recipe) for made in leaves if isinstance(made.recipe, Outside)]
        self._tensors = [leaf.tensor for _, leaf in outside]
        self._written = [
            (ref, leaf) for ref, leaf in outside if leaf.written_to and not leaf.copy_is_lent
        ]
        self._given_gradients: set[int] = set()
        self._repointed = [
            (tensor, memory)
            for tensor, memory in reversed(tracer.repointed)
            if not self._is_new(memory)
        ]

    @property
    def written(self) -> set[Key]:
        """The tensors that `revisited` puts back."""
        return {ref.key for ref, _ in self._written}

    def changed_outside(self, known: set[int], known_tensors: set[int]) -> int:
        """How many tensors the call changed, other than those of these storages and ids."""
        storages = {ref.storage for ref, leaf in self._written if not leaf.literal}
        storages |= {compat.storage_id(m) for t, m in self._repointed if id(t) not in known_tensors}
        return len((storages | self._given_gradients) - known)

    def take_back(self) -> None:
        """Undo the traced run."""
        self._rewind()
        self._before.restore()
        for tensor in self._tensors:
            if tensor.requires_grad and tensor.is_leaf and self._is_new(tensor.grad):
                self._given_gradients.add(compat.storage_id(tensor))
                tensor.grad = None
        for optimizer in self._optimizers:
            for key, state in list(optimizer.state.items()):
                if any(map(self._is_new, tensors_in(state))):
                    del optimizer.state[key]

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Set these tensors as the call found them. On leaving, they are as they are now."""
        present = Bindings(self._tensors, self._optimizers)
        with plainly():
            memories = [(tensor, tensor.detach()) for tensor, _ in self._repointed]
            values = [
                (ref, leaf.memory, copied(leaf.memory, ref))
                for ref, leaf in self._written
                if is_allocated(ref, leaf.memory)
            ]

        def come_back() -> None:
            for tensor, memory in memories:
                tensor.data = memory
            for ref, memory, copy in values:
                store(ref, memory, copy)
            present.restore()

        try:
            self._rewind()
            self._before.restore()
            yield
        finally:
            finish(come_back)

    def _rewind(self) -> None:
        for tensor, memory in self._repointed:
            tensor.data = memory
        for ref, leaf in self._written:
            store(ref, leaf.memory, leaf.copy)

    def _is_new(self, value: Any) -> bool:
        if value is None or is_plain(value):
            return value is not None and compat.storage_id(value) in self._made
        return -compat.tensor_id(value) in self._made


def store(ref: Ref, memory: Any, values: Any) -> None:
    """Put earlier values back in a tensor."""
    if is_allocated(ref, memory):
        with plainly(), torch.inference_mode(memory.is_inference()):
            once(memory, ref).copy_(once(values, ref))
