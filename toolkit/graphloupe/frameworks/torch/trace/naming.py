"""The user's names for modules and tensors, and the places in which the tensors are kept."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import Ref, refs
from graphloupe.frameworks.torch.reach import Reach
from graphloupe.frameworks.torch.trace.tape import Event

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""PyTorch's wrappers put these in a module's path."""
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


class Place(NamedTuple):
    """Somewhere that holds a tensor between calls. A call may put another tensor there."""

    name: str
    scope: str
    get: Callable[[], Any]
    optimizer: Any = None
    """For optimizer state, its optimizer."""
    owner: Any = None
    """For optimizer state and gradients, their parameter."""
    is_loose: bool = False
    """Whether it is a plain variable or container, and no part of a module or an optimizer."""


def module_paths(found: Sequence[tuple[str, Any]]) -> dict[Any, str]:
    """Each module's dotted path. Among several models, it starts with its model's variable."""
    names: dict[Any, str] = {}
    for name, module in found:
        names[module] = names.get(module) or name
    inner = {child for module in names for child in module.modules() if child is not module}
    roots = [module for module in names if module not in inner]
    models = [root for root in roots if next(root.parameters(), None) is not None] or roots
    taken: Counter[str] = Counter()
    paths: dict[Any, str] = {}
    for root in roots:
        prefix = "" if models == [root] else names[root] or type(root).__name__
        taken[prefix] += 1
        if taken[prefix] > 1:
            prefix += f"_{taken[prefix]}"
        inner_root = root.module if isinstance(root, _PARALLEL) else root
        paths.setdefault(root, prefix)
        for path, module in inner_root.named_modules(prefix=prefix):
            paths.setdefault(module, ".".join(p for p in path.split(".") if p not in _WRAPPED))
    return paths


def as_scope(path: str) -> str:
    return path.replace(".", "/")


class Scopes:
    """Gives each op its scope. `before` and `after` have the memory that each place held."""

    def __init__(
        self,
        paths: Mapping[Any, str],
        before: Sequence[tuple[Place, Ref]],
        after: Sequence[tuple[Place, Ref]],
    ) -> None:
        self._paths = paths
        self._owners = {
            ref.storage: as_scope(
                place.name.rpartition(".")[0] if place.owner is not None else place.name
            )
            for place, ref in (*reversed(after), *reversed(before))
            if place.owner is not None or (place.get() is not None and place.get().requires_grad)
        }

    def of(self, event: Event) -> str:
        """A module's path, or for an optimizer's work, its name and then the parameter's path."""
        site = event.site
        if site.phase != "update" or site.module is not None:
            return as_scope(self._paths.get(site.module, ""))
        if site.optimizer is None:
            via = site.source.via if site.source else None
            return via if via and via.startswith(("clip_grad", "GradScaler")) else ""
        owner = next(
            filter(None, (self._owners.get(r.storage) for r in refs(event.arguments))), None
        )
        if owner is None:
            return type(site.optimizer).__name__
        for ref in refs(event.returned):
            self._owners.setdefault(ref.storage, owner)
        return f"{type(site.optimizer).__name__}/{owner}"


def places(
    reach: Reach, paths: dict[Any, str], optimizers: Sequence[Any], arguments: dict[str, Any]
) -> list[Place]:
    """Every place, the better name for a tensor first."""
    loose = (place._replace(is_loose=True) for place in _plain_places(reach))
    found = [*_module_places(paths), *loose]
    arguments = {k: v for k, v in arguments.items() if isinstance(v, torch.Tensor)}
    names: dict[int, Place] = {}
    for place in (*(Place(name, "", partial(arguments.get, name)) for name in arguments), *found):
        names.setdefault(id(place.get()), place)
    for optimizer in optimizers:
        for name, param in _as_the_optimizer_has_them(optimizer):
            if id(param) not in names:
                names[id(param)] = Place(name, "", partial(_entry, [param], 0))
                found.append(names[id(param)])
            own = names[id(param)]
            for key, value in optimizer.state.get(param, {}).items():
                if isinstance(value, torch.Tensor):
                    get = partial(_state, optimizer, param, key)
                    found.append(Place(f"{own.name}.{key}", own.scope, get, optimizer, param))
    for own in names.values():
        if (tensor := own.get()).requires_grad and tensor.is_leaf:
            get = partial(getattr, tensor, "grad")
            found.append(Place(f"{own.name}.grad", own.scope, get, None, tensor))
    for scaler in reach.scalers:
        for key in ("scale", "growth_tracker"):
            found.append(Place(f"GradScaler.{key}", "", partial(compat.scaler_tensor, scaler, key)))
    return found


def parameters_of(optimizer: Any) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _as_the_optimizer_has_them(optimizer: Any) -> Iterator[tuple[str, Any]]:
    """Its parameters, by the names that it was given, or else by the way to get at them."""
    for number, group in enumerate(optimizer.param_groups):
        ways = (f"optimizer.param_groups[{number}]['params'][{at}]" for at in itertools.count())
        yield from zip(group.get("param_names", ways), group["params"], strict=False)


def _state(optimizer: Any, param: Any, key: str) -> Any:
    return optimizer.state.get(param, {}).get(key)


def _module_places(paths: dict[Any, str]) -> Iterator[Place]:
    for module, path in paths.items():
        for table in (*compat.own_tensors(module), vars(module)):
            for key, value in table.items():
                if isinstance(value, torch.Tensor):
                    name = _tensor_name(module, path, key)
                    yield Place(name, as_scope(path), partial(_entry, table, key))


def _tensor_name(module: Any, path: str, key: str) -> str:
    """A module's tensor. One that a parametrization has moved keeps the name that it had."""
    if isinstance(module, torch.nn.utils.parametrize.ParametrizationList):
        is_weight_norm = type(module[0]).__name__ == "_WeightNorm"
        suffixes = {"original0": "_g", "original1": "_v"} if is_weight_norm else {"original": ""}
        if key in suffixes:
            return re.sub(r"parametrizations\.(\w+)$", rf"\1{suffixes[key]}", path)
    return f"{path}.{key}" if path else key


def _entry(container: Any, key: Any) -> Any:
    try:
        return container[key] if isinstance(container, list) or key in container else None
    except IndexError:
        return None


def _plain_places(reach: Reach) -> Iterator[Place]:
    names = {id(tensor): name or "a tensor" for name, tensor in reach.tensors}
    for slot in reach.variables:
        if id(slot.get()) in names:
            yield Place(slot.name, "", slot.get)
    for container in reach.containers:
        items = container.items() if isinstance(container, dict) else enumerate(container[:256])
        for key, value in items:
            if id(value) in names:
                yield Place(names[id(value)], "", partial(_entry, container, key))
    for _, tensor in reach.tensors:
        yield Place(names[id(tensor)], "", partial(_entry, [tensor], 0))
