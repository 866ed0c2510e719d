"""Arguments and results that are nested in tuples, lists, dicts, dataclasses and namespaces."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch


def _children(nest: Any, name: str) -> list[tuple[Any, str, Any]] | None:
    """The key, path and value of each item; None for a leaf."""
    if isinstance(nest, MutableMapping):
        return [(key, f"{name}[{key!r}]" if name else str(key), item) for key, item in nest.items()]
    if isinstance(nest, list | tuple) and not isinstance(nest, torch.Size):
        return [(at, f"{name}[{at}]", item) for at, item in enumerate(nest)]
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type | torch.nn.Module):
        keys = [field.name for field in dataclasses.fields(nest)]
        return [(key, f"{name}.{key}".lstrip("."), getattr(nest, key)) for key in keys]
    if type(nest) is SimpleNamespace:
        return [(key, f"{name}.{key}".lstrip("."), item) for key, item in vars(nest).items()]
    return None


def leaves(nest: Any, name: str = "", whole: Collection[str] = ()) -> dict[str, Any]:
    """Each leaf by its path, such as `batch['x']`. The paths in `whole` are not looked into."""
    children = None if name in whole else _children(nest, name)
    if children is None:
        return {name: nest}
    return {k: v for _, path, item in children for k, v in leaves(item, path, whole).items()}


def replaced(nest: Any, new: Mapping[str, Any], name: str = "") -> Any:
    """The nest with other leaves at some paths. A part that holds none of them is not copied."""
    children = _children(nest, name)
    if children is None:
        return new.get(name, nest)
    items = {key: replaced(item, new, path) for key, path, item in children}
    if all(items[key] is item for key, _, item in children):
        return nest
    if isinstance(nest, list | tuple):
        return (
            type(nest)(*items.values())
            if hasattr(nest, "_fields")
            else type(nest)(list(items.values()))
        )
    result = copy.copy(nest)
    for key, item in items.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def signed(function: Callable[..., Any]) -> Callable[..., Any]:
    """What has the function's signature: for a module, its `forward`."""
    return function.forward if isinstance(function, torch.nn.Module) else function
