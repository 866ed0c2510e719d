"""Make a fix's changes for one run of the user's call, and take them out again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from graphloupe.frameworks.common.interrupts import finish
from graphloupe.frameworks.common.retyping import Retyping, overridden, replaced
from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.frameworks.torch.monitor.snapshot import training_state
from graphloupe.frameworks.torch.reach import Reach
from graphloupe.frameworks.torch.trace.readings import Reader
from graphloupe.frameworks.torch.trace.recasting import Recasting, converted
from graphloupe.record.edits import Change, Converted, Recast, RestoredBuffers, Retyped, Setting
from graphloupe.record.errors import UnavailableError
from graphloupe.record.trace import Readings

_NAMES = {"torch": torch, "F": torch.nn.functional}


class Trial:
    """One run with changes. `models` has each module with its path."""

    readings: Readings

    def __init__(
        self,
        changes: Sequence[Change],
        models: Sequence[tuple[str, Any]],
        reach: Reach,
        arguments: Mapping[str, Any],
    ) -> None:
        self._changes, self._models = changes, dict(models)
        self._reach, self._arguments = reach, arguments
        self._retyping = Retyping([each for each in changes if isinstance(each, Retyped)], _NAMES)
        self._recastings: list[Recasting] = []

    def converted(self) -> AbstractContextManager[None]:
        """Keep the model in another dtype, if that is a change. The run then begins from it."""
        dtypes = [each.dtype for each in self._changes if isinstance(each, Converted)]
        if not dtypes:
            return nullcontext()
        if any(isinstance(each, DistributedDataParallel) for each in self._models.values()):
            raise UnavailableError("a model under DistributedDataParallel cannot change its dtype.")
        tensors = [*training_state(self._reach), *self._arguments.values()]
        return converted(filter(is_plain, tensors), getattr(torch, dtypes[0]))

    def run(self, function: Callable[[], Any]) -> Any:
        """Call the function with the changes in place, and take its readings."""
        names = {
            id(tensor): name
            for name, tensor in {**dict(self._reach.tensors), **self._arguments}.items()
        }
        for path, module in self._models.items():
            own = module.named_parameters(path, recurse=False)
            names |= {id(parameter): name for name, parameter in own}
        reader = Reader(names)
        with reader.watching(), self._in_place():
            result = function()
        self.readings = reader.readings(result)
        return result

    @property
    def remark(self) -> str:
        """What else had to be done for the changed call to run."""
        return next((each.remark for each in self._recastings if each.remark), "")

    @contextmanager
    def _in_place(self) -> Iterator[None]:
        """Make the changes. On leaving, raise if some of the new code has not run."""
        with ExitStack() as stack:
            stack.enter_context(self._retyping.in_place())
            for change in self._changes:
                match change:
                    case Setting("transformers", _, kind):
                        stack.enter_context(_attention(self._models.values(), kind))
                    case Setting("parametrization", label, _):
                        path, _, name = label.rpartition(".")
                        stack.enter_context(_through_softplus(self._module(path), name))
                    case Setting():
                        stack.enter_context(_setting(change))
                    case RestoredBuffers():
                        stack.enter_context(_restoring_buffers())
                    case Recast():
                        self._recastings.append(recasting := Recasting(change))
                        stack.enter_context(recasting.in_place(self._module(change.module)))
            yield
        self._retyping.check_used()

    def _module(self, path: str | None) -> Any:
        if path is not None and path not in self._models:
            raise UnavailableError(f"the call ran no module {path}.")
        return None if path is None else self._models[path]


def _setting(setting: Setting) -> Any:
    owner, name, value = setting.owner, setting.name, setting.value
    if owner == "autocast":
        attribute = compat.AUTOCAST_OPTIONS[name]
        value = getattr(torch, value) if name == "dtype" else value
        return overridden([torch.autocast], attribute, value)
    if owner == "Transform":
        return _caching_transforms()
    if owner == "weight_norm":
        return _WeightNormWithEpsilon(value)
    if layers := _named(torch.nn.Module, owner):
        return overridden(layers, name, value)
    return _optimizer_option(owner, name, value)


def _through_softplus(module: Any, name: str) -> AbstractContextManager[None]:
    """Let a module's parameter be read as a parametrization would give it."""

    def read(holder: Any) -> Any:
        raw = torch.nn.Module.__getattr__(holder, name)
        return torch.nn.functional.softplus(raw) if holder is module else raw

    return replaced(type(module), name, property(read))


def _named(base: type, name: str) -> list[type]:
    """The classes of this name that derive from `base`."""
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [kind for kind in dict.fromkeys(kinds) if kind.__name__ == name]


@contextmanager
def _optimizer_option(owner: str, name: str, value: Any) -> Iterator[None]:
    before: dict[int, tuple[dict[str, Any], Any]] = {}

    def switch(optimizer: Any, *_arguments: Any) -> None:
        for group in optimizer.param_groups if type(optimizer).__name__ == owner else ():
            if name in group:
                before.setdefault(id(group), (group, group[name]))
                group[name] = value

    try:
        with register_optimizer_step_pre_hook(switch):
            yield
    finally:
        for group, old in before.values():
            group[name] = old


@contextmanager
def _attention(models: Collection[Any], kind: str) -> Iterator[None]:
    """Switch each model of transformers to another attention, which its configs hold."""
    switched = [each for each in models if hasattr(type(each), "set_attn_implementation")]
    holders = (each for model in switched for each in model.modules() if hasattr(each, "config"))
    saved = [(vars(each.config), dict(vars(each.config))) for each in holders]

    def put_back() -> None:
        for options, old in saved:
            options.clear()
            options.update(old)

    try:
        for model in switched:
            model.set_attn_implementation(kind)
        yield
    finally:
        finish(put_back)


@contextmanager
def _caching_transforms() -> Iterator[None]:
    """Give every transform a cache of one value, which it keeps outside itself."""
    transform, caches = torch.distributions.Transform, dict[int, Any]()
    cache = property(
        lambda self: caches.get(id(self), (None, None)),
        lambda self, pair: caches.__setitem__(id(self), pair),
    )
    size, pair = compat.TRANSFORM_CACHE
    with overridden([transform], size, 1), replaced(transform, pair, cache):
        yield


class _WeightNormWithEpsilon(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, eps: float) -> None:
        super().__init__()
        self._eps = eps

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), options: Any = None
    ) -> Any:
        if function is not compat.weight_norm:
            return function(*args, **options or {})
        v, g, dim = args
        return g * v / (torch.norm_except_dim(v, 2, dim) + self._eps)


@contextmanager
def _restoring_buffers() -> Iterator[None]:
    """Save each module's buffers before it runs. After a scaler's update, put spoilt ones back."""
    saved: dict[Any, Any] = {}
    scaler_update = torch.amp.GradScaler.update

    def save(module: Any, _args: Any) -> None:
        for buffer in module.buffers(recurse=False):
            if buffer not in saved:
                saved[buffer] = buffer.clone()

    def restore() -> None:
        if any(not each.isfinite().all() and old.isfinite().all() for each, old in saved.items()):
            with torch.no_grad():
                for buffer, old in saved.items():
                    buffer.copy_(old)
        saved.clear()

    def update(scaler: Any, *args: Any, **options: Any) -> None:
        scaler_update(scaler, *args, **options)
        restore()

    hook = modules.register_module_forward_pre_hook(save)
    with hook, replaced(torch.amp.GradScaler, "update", update):
        yield
    restore()
