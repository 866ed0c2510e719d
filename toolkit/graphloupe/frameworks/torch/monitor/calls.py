"""One `backward()` of a monitored run, with all that led up to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.monitor.actions import Action, Given, Made, Operand, ancestry
from graphloupe.frameworks.torch.monitor.backup import Backup
from graphloupe.frameworks.torch.monitor.census import Census, Root
from graphloupe.frameworks.torch.monitor.interception import Backward
from graphloupe.frameworks.torch.monitor.lineage import Lineage
from graphloupe.frameworks.torch.monitor.settings import Settings
from graphloupe.frameworks.torch.monitor.statistics import Activations


@dataclass(slots=True)
class Notes:
    """What the monitor keeps with each unit's action."""

    roots: Sequence[Root]
    compiled: Any = None
    """What the user called, if that is the action's function under `torch.compile`."""
    scalers: Sequence[Any] = ()
    """Those that its code can reach, if its own ops cannot be seen."""
    outputs: Activations | None = None
    settings: Settings = field(default_factory=Settings)
    backwards: int = 0


@dataclass(slots=True, eq=False)
class Call:
    backward: Backward
    """With lists of operands in the place of its tensors."""
    actions: Sequence[Action]
    within: Action | None
    """The unit that made the `backward()` itself, if one did."""
    losses: Sequence[Any]
    """Without a GradScaler's scale."""
    scale: Any = None
    roots: Sequence[Root] = ()
    """The models that ran."""
    trained: Sequence[Root] = ()
    """Those that its gradients reach."""
    parameters: Sequence[Any] = ()
    """The tensors whose gradients it may have added to."""
    differentiated: bool = True
    """False for the results of a watched step that made no `backward()`."""
    repeatable: bool = True
    """False for any but the first `backward()` of a unit, which may have updated weights since."""
    number: int = 0
    buffers: dict[Root, Backup] = field(default_factory=dict)
    """As they were before the call. They are moved here only if the call is looked at."""
    twins: Mapping[int, Any] = field(default_factory=dict)
    """By id, the whole stand-ins for sharded modules and weights."""

    @property
    def units(self) -> list[Action]:
        return [action for action in self.actions if action.is_unit]

    @property
    def is_compiled(self) -> bool:
        models = [model for root in self.roots if (model := root.module()) is not None]
        inside = any(compat.is_compiled(each) for model in models for each in model.modules())
        return inside or any(unit.notes.compiled is not None for unit in self.units)

    def gather_parameters(self) -> None:
        """Add the trained models' own. Until `backward()` ends, FSDP has others in their place."""
        owned = {id(each): each for root in self.trained for each in root.parameters()}
        self.parameters = [*owned.values(), *self.parameters]

    def held_bytes(self) -> int:
        """The size of what is kept alive only so that the call can be made again."""
        operands = [each for action in self.actions for each in action.operands]
        tensors = [each.tensor for each in operands if isinstance(each, Given)]
        batch = [each for each in (*tensors, *self.losses) if not each.requires_grad]
        return sum(each.numel() * each.element_size() for each in batch)

    def keep_buffers(self) -> None:
        for root in self.roots:
            self.buffers[root] = self.buffers.get(root) or root.backup.frozen()


def as_list(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, Sequence) else [tensors]


def call_of(backward: Backward, within: Action | None, lineage: Lineage, census: Census) -> Call:
    """The call that this `backward()` is about to end."""
    tensors = as_list(backward.roots)
    seeds = [] if within or backward.gradients is None else as_list(backward.gradients)
    roots: list[Operand] = [Made(within, "", True)] if within else [*map(lineage.origin, tensors)]
    gradients = [None if each is None else lineage.origin(each) for each in seeds]
    inputs = None if backward.inputs is None else as_list(backward.inputs)
    scalings = {
        id(tensor): operand.action.loss
        for tensor, operand in zip(tensors, roots, strict=False)
        if isinstance(operand, Made) and operand.action.loss is not None
    }
    call = Call(
        backward._replace(roots=roots, gradients=gradients or None, inputs=inputs),
        ancestry([*roots, *filter(None, gradients)]),
        within,
        [scalings[id(each)][0] if id(each) in scalings else each.detach() for each in tensors],
        next((scale for _, scale in scalings.values()), None),
    )
    _find_models(call, tensors, census)
    if within is not None:
        within.notes.backwards += 1
        within.notes.scalers = census.reached_by(within.function).scalers
        call.repeatable = within.notes.backwards == 1
    if call.scale is None:
        scalers = [each for unit in call.units for each in unit.notes.scalers]
        call.scale = compat.scaler_tensor(scalers[0], "scale") if scalers else None
    return call


def _find_models(call: Call, tensors: Sequence[Any], census: Census) -> None:
    """Set the models that ran, those that are trained, and the parameters of no such model."""
    flows = ancestry(call.backward.roots, attached=True)
    ran = [root for unit in call.units for root in unit.notes.roots]
    trained = [root for action in flows if action.is_unit for root in action.notes.roots]
    call.trained = list(dict.fromkeys(trained))
    operands = [*call.backward.roots, *(each for action in flows for each in action.operands)]
    given = [each.tensor for each in operands if isinstance(each, Given)]
    if not trained and call.units:  # Only autograd knows what such a unit has used.
        given += tensors
    if leaves := _leaves_behind(given):
        owned = {id(each) for root in call.trained for each in root.parameters()}
        call.parameters = list({id(t): t for t in leaves if id(t) not in owned}.values())
        ran += census.owners_of(call.parameters)
    call.roots = list(dict.fromkeys(ran))


def _leaves_behind(tensors: Sequence[Any]) -> list[Any]:
    """The tensors that gather the gradients which flow into these."""
    found = [each for each in tensors if each.requires_grad and each.is_leaf]
    pending = [each.grad_fn for each in tensors if each.grad_fn is not None]
    seen = set(pending)
    for node in pending:
        if (leaf := getattr(node, "variable", None)) is not None:
            found.append(leaf)
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return found
