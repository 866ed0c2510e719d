"""The models, optimizers and tensors that a Python function can reach."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from graphloupe.frameworks.common.reachable import MOST_OBJECTS, PLAIN, Found, Reachable, items_of
from graphloupe.frameworks.torch import compat

LONGEST_CONTAINER = 10_000
"""A longer deque is not put back, nor any of a longer list but its end."""
_NEXT_IN_A_QUEUE = 4
MODULE_MACHINERY = frozenset(vars(torch.nn.Module()))
_OPTIMIZER_MACHINERY = ("state", "param_groups", "defaults")


class Reach(Reachable):
    """Each list holds an object once, with the name that the user's code has for it."""

    def __init__(self, function: Any, arguments: Mapping[str, Any]) -> None:
        self.modules: list[tuple[str, Any]] = []
        """Without the children of those that were found first."""
        self.all_modules: list[Any] = []
        self.tensors: list[tuple[str, Any]] = []
        self.optimizers: list[Any] = []
        self.schedulers: list[Any] = []
        self.scalers: list[Any] = []
        self.generators: list[Any] = []
        self.queues: list[deque[Any]] = []
        self.others: list[Any] = []
        """All that is none of PyTorch's."""
        super().__init__(function, arguments)
        # A long container is taken for data, unless it may hold something for each weight.
        weights = self._count_weights() if self.long else 0
        for name, container in list(self.long):
            if len(container) <= weights:
                self.search(items_of(name, container, weights), self.deepest - 1)

    def _count_weights(self) -> int:
        tables = [table for each in self.all_modules for table in compat.own_tensors(each)]
        groups = [group for each in self.optimizers for group in each.param_groups]
        return max(sum(map(len, tables)), sum(len(group["params"]) for group in groups))

    def visit(self, name: str, thing: Any) -> Found:
        kind = type(thing)
        if issubclass(kind, torch.Tensor):
            self.tensors.append((name, thing))
        elif issubclass(kind, torch.nn.Module):
            return self._module(name, thing)
        elif issubclass(kind, torch.optim.Optimizer):
            return self._optimizer(name, thing)
        elif issubclass(kind, torch.optim.lr_scheduler.LRScheduler):
            self.schedulers.append(thing)
            return [(name, each) for each in (*compat.inner_schedulers(thing), thing.optimizer)]
        elif issubclass(kind, torch.amp.GradScaler):
            self.scalers.append(thing)
        elif issubclass(kind, torch.Generator):
            self.generators.append(thing)
        elif kind is deque and len(thing) <= LONGEST_CONTAINER:
            self.queues.append(thing)
            self.names[id(thing)] = name
            return items_of(name, thing.copy(), _NEXT_IN_A_QUEUE)
        else:
            self.others.append(thing)
            return super().visit(name, thing)
        return ()

    def is_state(self, attributes: dict[str, Any]) -> bool:
        """It is if it holds tensors, as an average of the weights does."""
        return any(map(_starts_with_tensor, attributes.values()))

    def _module(self, name: str, root: Any) -> Found:
        self.modules.append((name, root))
        for path, module in root.named_modules():
            self.seen[id(module)] = module
            self.all_modules.append(module)
            attributes = vars(module)
            self.names[id(attributes)] = f"{name}.{path}." if path else f"{name}."
            for key in attributes:
                if key not in MODULE_MACHINERY and type(attributes[key]) not in PLAIN:
                    yield ".".join(filter(None, (name, path, key))), attributes[key]
            yield from self.methods(type(module))

    def _optimizer(self, name: str, optimizer: Any) -> Found:
        attributes = vars(optimizer)
        if "param_groups" in attributes or "optimizer" not in attributes:
            self.optimizers.append(optimizer)
        else:  # It only passes everything on to the optimizer that it wraps.
            self.containers.append(attributes)
        for key, value in list(attributes.items()):
            if key not in _OPTIMIZER_MACHINERY and not key.startswith("_optimizer_"):
                yield f"{name}.{key}", value


def _starts_with_tensor(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        value = next(iter(value.values() if type(value) is dict else value), None)
    return issubclass(type(value), torch.Tensor)


def tensors_in(value: Any) -> list[Any]:
    """The tensors in a nest of lists, tuples and dicts, or in its start if it is very large."""
    pending = [value]
    for each in itertools.islice(pending, MOST_OBJECTS):
        if issubclass(type(each), list | tuple | dict):
            pending += dict.values(each) if isinstance(each, dict) else each
    return [each for each in pending[:MOST_OBJECTS] if issubclass(type(each), torch.Tensor)]
