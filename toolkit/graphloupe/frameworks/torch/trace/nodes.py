"""A traced call as a `Graph`: PyTorch's own ops, each with its line, its module and its phase."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from graphloupe.frameworks.torch.arrays import flat, to_host
from graphloupe.frameworks.torch.trace.recipes import (
    Made,
    OpCall,
    Outside,
    Unseen,
    View,
    is_non_finite_number,
)
from graphloupe.frameworks.torch.trace.results import Results
from graphloupe.frameworks.torch.trace.settings import schedule_source, scheduler_of
from graphloupe.frameworks.torch.trace.sites import Site
from graphloupe.frameworks.torch.trace.tape import Event
from graphloupe.frameworks.torch.trace.tracer import ALLOCATORS
from graphloupe.frameworks.torch.trace.values import dense
from graphloupe.ir.dtypes import FLOAT64
from graphloupe.record.graph import Graph, Node
from graphloupe.record.notation import Array, is_float

_LARGEST_CONSTANT = 1 << 16
_SPLITS = ("chunk", "split", "tensor_split", "unbind")
_SCALAR_FILLS = {"scalar_tensor": "s", "full": "fill_value"}


class Nodes:
    """A value's node has the value's id. The ids after those are non-finite Python numbers.

    `run(id, *arrays)` is that value's recipe as a function of host arrays.
    """

    def __init__(self, values: Sequence[Made], results: Results, run: Callable[..., Any]) -> None:
        self._values = values
        self._results = results
        self._run = run
        self._table: dict[int, Node] = {}
        self.numbers: dict[int, Array] = {}
        self._number_arguments: dict[str, int] = {}
        self._first_value: dict[Event, int] = {}
        for id, made in reversed(list(enumerate(values))):
            if made.event is not None and self._is_result_of_its_event(made):
                self._first_value[made.event] = id
        for id, made in enumerate(values):
            node = self._node(id, made)
            self._table[id] = node
        self._name_results()
        nodes = sorted(self._table.values(), key=lambda node: node.op != "input")
        outputs = tuple(id for id, _ in results.outputs)
        self.graph = Graph(tuple(nodes), outputs, results.updates)
        self.titles = [
            *(self._title(id, path) for id, path in results.outputs),
            *(self._table[id].name or "a tensor that the call changes" for id in results.updates),
        ]

    def _is_result_of_its_event(self, made: Made) -> bool:
        assert made.event is not None
        if isinstance(made.recipe, View):
            return any(view.key == made.ref.key for view in made.event.views)
        return not isinstance(made.recipe, Outside)

    def _node(self, id: int, made: Made) -> Node:
        recipe, results = made.recipe, self._results
        attrs, whereabouts = self._placed(made)
        dtype, shape = made.ref.dtype, made.ref.layout.shape
        is_given = id in results.state or isinstance(recipe, Outside)
        if not is_given and (made.args or _constant(made) is None):
            attrs |= _description(id, made)
            attrs |= {"dtype": dtype, "shape": shape, "function": partial(self._run, id)}
            name = _unpacked_name(made)
            node = Node(id, "foreign", made.args, attrs, dtype, shape, name, *whereabouts)
            numbers = self._non_finite_numbers(made, node)
            return replace(node, args=(*made.args, *numbers)) if numbers else node
        node = Node(id, "shared", (), {}, dtype, shape, None, *whereabouts)
        if id in results.inputs:
            return Node(id, "input", (), {}, node.dtype, node.shape, results.inputs[id])
        if (place := results.state.get(id)) is not None:
            # Optimizer state is drawn with its update, and anything else with its own module.
            scope = node.scope if place.optimizer is not None else place.scope
            phase = node.phase if scope == node.scope else "forward"
            is_learnt = getattr(place.get(), "requires_grad", False)
            is_data = place.is_loose and shape and not is_learnt and id not in results.updates
            attrs = {"data": True} if is_data else {}
            return replace(node, attrs=attrs, name=place.name, scope=scope, phase=phase)
        if is_from_numpy(made) and node.source is not None:
            name = node.source.target or node.source.expression
            return replace(node, op="input", name=name)
        if (constant := _constant(made)) is not None:
            return replace(node, op="constant", attrs=constant)
        return node

    def _placed(self, made: Made) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """A value's module as attributes; and its node's scope, phase, source and forward node."""
        if (event := made.event) is None:
            return {}, ()
        site = event.site
        if site.in_engine and event.forward is None and made.args:
            # Storing a gradient belongs to no forward op, so it goes with the gradient's own.
            latest = self._table[made.args[-1]]
            if latest.phase == "backward":
                attrs = {k: v for k, v in latest.attrs.items() if k in ("module", "module_type")}
                return attrs, (latest.scope, "backward", latest.source, latest.gradient_of)
        attrs = {}
        if site.module in self._results.paths:
            path = self._results.paths[site.module]
            attrs = {"module": path, "module_type": type(site.module).__name__}
            if not path or path[0].isdigit():  # Such a module is known by its model's variable.
                attrs["model"] = self._results.model_name
        forward = self._first_value.get(event.forward) if event.forward else None
        return attrs, (self._results.scopes.of(event), site.phase, site.source, forward)

    def _non_finite_numbers(self, made: Made, user: Node) -> list[int]:
        """An operand for each such Python number, since the −Inf of a mask is there on purpose."""
        if not isinstance(made.recipe, OpCall) or made.stats.finite:
            return []
        numbers = filter(is_non_finite_number, flat(made.recipe.event.arguments))
        return [self._number(number, user, made.recipe.event.site) for number in numbers]

    def _number(self, number: float, user: Node, site: Site) -> int:
        name = self._results.source_of_number(number, user.id)
        if isinstance(name, int):
            return name
        setting = None if name else _setting_behind(site, number)
        if setting is not None:
            name, number = f"the {setting[0]} of {type(site.optimizer).__name__}", setting[1]
        if name in self._number_arguments:
            return self._number_arguments[name]
        id = len(self._values) + len(self.numbers)
        self.numbers[id] = np.array(number)
        if name is None:
            attrs = {"value": self.numbers[id], "written": number}
            node = replace(user, id=id, op="constant", attrs=attrs, dtype=FLOAT64, shape=())
        else:
            node, self._number_arguments[name] = Node(id, "input", (), {}, FLOAT64, (), name), id
            if setting and setting[0] == "lr" and (scheduler := scheduler_of(site.optimizer)):
                attrs = {"scheduler": type(scheduler).__name__}
                node = replace(node, attrs=attrs, source=schedule_source(scheduler))
        self._table[id] = node
        return id

    def _name_results(self) -> None:
        names = {
            id: path
            for id, path in self._results.outputs[: self._results.returned]
            if path and not path.startswith("[")
        }
        for old, new in self._results.updates.items():
            place = self._results.state.get(old)
            if place is not None and place.optimizer is not None and self._table[new].shape:
                names.setdefault(new, f"the new {place.name}")
        for id, name in names.items():
            if self._table[id].op == "foreign":
                self._table[id] = replace(self._table[id], name=name)

    def _title(self, id: int, path: str) -> str:
        if path and not path.startswith("["):
            return path
        node = self._table[id]
        own_line = node.phase != "backward"  # A gradient has the line of what it differentiates.
        name = node.name or (node.source.target if node.source and own_line else None)
        gradients = (name for name, each in self._results.gradients.items() if each == id)
        return name or next(gradients, f"output {path[1:-1]}" if path else "the output")


def _setting_behind(site: Site, number: float) -> tuple[str, float] | None:
    """The setting behind a NaN or Inf that an optimizer computes with. Its code spells no NaN."""
    if site.optimizer is not None and site.bad_setting is None and math.isnan(number):
        # A site is read once, so it misses a setting that goes bad at a later step of one call.
        return "lr or another setting", number
    return site.bad_setting


def _unpacked_name(made: Made) -> str | None:
    """The variable of one part, in a line such as `mean, scale = h.chunk(2)`."""
    event = made.event
    if event is None or len(event.views) < 2 or not isinstance(made.recipe, View):
        return None
    source = event.site.source
    if source is None or source.via not in _SPLITS or len(source.targets) != len(event.views):
        return None
    parts = zip(source.targets, event.views, strict=True)
    return next((name for name, view in parts if view.key == made.ref.key), None)


def is_from_numpy(made: Made) -> bool:
    """Whether the call took this array over from NumPy, so that it is data and no literal."""
    if not (isinstance(made.recipe, Outside) and made.recipe.literal and made.ref.shape):
        return False
    return not made.recipe.memory.untyped_storage().resizable()


def _constant(made: Made) -> dict[str, Any] | None:
    """The attributes of a value that the program spells out."""
    recipe = made.recipe
    is_number = not made.ref.shape and made.ref.native
    if is_number and isinstance(recipe, OpCall) and (name := _SCALAR_FILLS.get(recipe.event.name)):
        return {"value": _host(made.scalar), "written": recipe.event.arguments[name]}
    if not isinstance(recipe, Outside) or not recipe.literal or recipe.copy is None:
        return None
    if made.ref.layout.size > _LARGEST_CONSTANT:
        return None
    value = _host(recipe.copy)
    if value.ndim:
        return {"value": value}
    known = recipe.number is not None and is_float(value.dtype)
    return {"value": value, "written": recipe.number if known else value.item()}


def _host(tensor: Any) -> Array:
    array = to_host(dense(tensor))
    array.flags.writeable = False
    return array


def _description(id: int, made: Made) -> dict[str, Any]:
    """What a foreign node does."""
    recipe = made.recipe
    attrs: dict[str, Any] = {"complex": True} if made.ref.torch_dtype.is_complex else {}
    if isinstance(recipe, View):
        return {**attrs, "name": recipe.name, "view": True}
    if isinstance(recipe, Unseen):
        unwritten = {"unwritten": True} if recipe.name.startswith(ALLOCATORS) else {}
        return {**attrs, "name": recipe.name, **unwritten}
    if not isinstance(recipe, OpCall):
        return {**attrs, "name": "write", "view": True}
    event = recipe.event
    name = event.name if event.name.startswith("__") else event.name.removesuffix("_")
    tensors = recipe.argument_names()
    settings = {k: _plain(v) for k, v in event.arguments.items() if k not in tensors}
    attrs |= {
        "name": name.removeprefix("_foreach_"),
        "op": _full_name(event.op),
        "settings": settings,
    }
    attrs["operands"] = tuple(
        name for name, at in zip(tensors, recipe.places, strict=True) if at is not None
    )
    return attrs | {"result": recipe.results.index(id)} if len(recipe.results) > 1 else attrs


@cache
def _full_name(op: Any) -> str:
    return str(op)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    is_plain = value is None or type(value) in (bool, int, float, str)
    return value if is_plain else str(value).removeprefix("torch.")
