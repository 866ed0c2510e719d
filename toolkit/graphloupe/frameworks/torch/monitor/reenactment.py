"""Making a monitored call again from its lineage: each module afresh, each op at its own line."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphloupe.frameworks.common.interrupts import finish
from graphloupe.frameworks.common.retyping import in_force
from graphloupe.frameworks.torch import compat, nests
from graphloupe.frameworks.torch.monitor import interception
from graphloupe.frameworks.torch.monitor.actions import (
    AUTOCAST_DEVICES,
    Action,
    Given,
    Glimpse,
    GradientOf,
    Lookalike,
    Made,
    Operand,
    RandomState,
    ancestry,
)
from graphloupe.frameworks.torch.monitor.backup import Backup
from graphloupe.frameworks.torch.monitor.calls import Call, as_list
from graphloupe.frameworks.torch.monitor.census import variables_nearby
from graphloupe.frameworks.torch.monitor.expressions import names_on_the_line
from graphloupe.frameworks.torch.monitor.interception import Backward
from graphloupe.frameworks.torch.monitor.kept_values import KeptObject, NotKeptError, with_parts
from graphloupe.frameworks.torch.monitor.taped_lines import TapedLines
from graphloupe.frameworks.torch.trace.observer import eagerly
from graphloupe.ir.provenance import position_of
from graphloupe.record.errors import UnavailableError

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")


class Reenactment:
    """`run` repeats a call, and then any `later` actions. It is to be called inside `staged()`."""

    def __init__(self, call: Call, later: Sequence[Action] = ()) -> None:
        if not call.repeatable:
            raise UnavailableError(
                "it is one of several backward() calls in one compiled function or module."
            )
        call.keep_buffers()
        self.call = call
        self._retyped: TapedLines | None = None
        """While a fix is being tried, its changes to the lines between the modules."""
        self._as_compiled = False
        after = ancestry(Made(action, "", False) for action in later)
        self._later = [action for action in after if action not in call.actions]
        operands = [each for action in (*call.actions, *self._later) for each in action.operands]
        operands += [*call.backward.roots, *filter(None, call.backward.gradients or ())]
        self._given: dict[int, Any] = {}
        """The stand-in for each value from outside, by that value's id."""
        self._tensors: dict[int, int] = {}
        """The id of the user's tensor that held each of those values."""
        self.changed: list[Any] = []
        """Stand-ins for the tensors that have been written to since the call read them."""
        self.cut_off: list[Any] = []
        """Stand-ins for those that were computed, in a way that could not be followed."""
        for each in operands:
            if isinstance(each, Given) and id(each.value) not in self._given:
                self._given[id(each.value)] = self._stand_in(each)
                self._tensors[id(each.value)] = id(each.tensor)
        self._line_ends = set({id(each.variables): each for each in call.actions}.values())
        """The last op of each call of a library's Python, which makes that call's result."""
        self._hidden: dict[Action, list[Lookalike]] = {}
        for each in operands:
            if isinstance(each, Made) and isinstance(each.path, Lookalike) and each.path.node:
                self._hidden.setdefault(each.action, []).append(each.path)
        models = [(root.name or root.variable, root.module()) for root in call.roots]
        self.modules = [(name, self.twin(model)) for name, model in models if model is not None]
        weights = [each for _, module in self.modules for each in module.parameters()]
        if any(compat.local_part(each) is not each for each in weights):
            raise UnavailableError("the model is sharded, so one rank cannot run this call again.")
        self.arguments = self._named_arguments()

    def twin(self, thing: Any) -> Any:
        return self.call.twins.get(id(thing), thing)

    def _stand_in(self, given: Given) -> Any:
        if given.earlier is not None:
            return given.earlier
        tensor = self.twin(given.tensor)
        if tensor.grad_fn is not None:  # Its graph is another call's.
            tensor = tensor.detach().requires_grad_()
            self.cut_off.append(tensor)
        if not tensor.requires_grad and compat.version(given.tensor) != given.version:
            tensor = tensor.clone()
            self.changed.append(tensor)
        elif given.computed:
            self.cut_off.append(tensor)
        return tensor

    def _named_arguments(self) -> dict[str, Any]:
        """Each tensor from outside, by the user's variable or else the parameter that took it."""
        state = {id(t) for _, m in self.modules for t in (*m.parameters(), *m.buffers())}
        names: dict[int, str] = {}
        tensors = set(self._tensors.values())
        for name, value in variables_nearby(4):
            is_batch = type(value) in (dict, tuple, list) and len(value) <= 32
            for path, leaf in (nests.leaves(value, name) if is_batch else {name: value}).items():
                if id(leaf) in tensors and "[" in names.get(id(leaf), "["):
                    names[id(leaf)] = path
        for action in self.call.actions:
            for name, tensor in names_on_the_line(action).items():
                if "[" in names.get(id(tensor), "["):
                    names[id(tensor)] = name
        for action in self.call.actions:
            for name, operand in _by_parameter(action).items():
                if isinstance(operand, Given) and (
                    id(operand.tensor) not in names or name in action.named
                ):
                    names[id(operand.tensor)] = name
        found: dict[str, Any] = {}
        for key, tensor in self._given.items():
            if id(tensor) not in state:
                name = names.get(self._tensors[key], "a tensor")
                numbered = (f"{name} {count}" for count in itertools.count(2))
                found[next(n for n in itertools.chain([name], numbered) if n not in found)] = tensor
        return found

    @property
    def leaves(self) -> list[Any]:
        """Every tensor that a run may give a gradient."""
        weights = [each for _, module in self.modules for each in module.parameters()]
        found = [*weights, *map(self.twin, self.call.parameters), *self._given.values()]
        return list({id(t): t for t in found if t.requires_grad and t.is_leaf}.values())

    @contextmanager
    def staged(self, *, compiled: bool = False) -> Iterator[None]:
        """Set the buffers as the call found them, with no gradients. Then put everything back.

        Compiled code runs eagerly, unless it is wanted `compiled`.
        """
        with interception.suspended(), ExitStack() as stack:
            gradients = [(each, each.grad) for each in self.leaves]
            units = (self.twin(each.function) for each in self.call.units)
            outermost = [*(module for _, module in self.modules), *filter(_is_module, units)]
            modules = list({id(m): m for each in outermost for m in each.modules()}.values())
            lists = [v for each in modules for v in vars(each).values() if type(v) is list]
            attributes, random = Backup(), RandomState.now()
            attributes.take([], [*map(vars, modules), *lists])

            def come_back() -> None:
                for tensor, gradient in gradients:
                    tensor.grad = gradient
                attributes.restore()
                random.restore()

            stack.callback(finish, come_back)
            for backup in self.call.buffers.values():
                stack.enter_context(backup.rewound())
            for tensor, _ in gradients:
                tensor.grad = None
            self._as_compiled = compiled
            stack.enter_context(nullcontext() if compiled else eagerly())
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                stack.enter_context(_NoCollectives())
            yield

    def run(self) -> dict[str, Any]:
        results: dict[Action, _Result] = {}
        losses, roots = self.forward(results)
        if self.call.within is None and self.call.differentiated:
            backward = self.call.backward
            gradients = backward.gradients and self._resolved(list(backward.gradients), results)
            if not self._later:
                results.clear()  # The outputs would outlive their use.
            with compat.without_autocast(), _stale_graphs_explained():
                torch.autograd.backward(roots, gradients, inputs=self._inputs())
        for action in self._later:
            results[action] = self._performed(action, results)
        self._retyped = None
        names = ["loss"] if len(losses) == 1 else [f"loss {at + 1}" for at in range(len(losses))]
        return dict(zip(names, losses, strict=True))

    def last_result(self) -> Any:
        """Repeat a call that never reached a loss, and give what its last action does."""
        results: dict[Action, _Result] = {}
        self.forward(results)
        return results[self.call.actions[-1]].value

    def _inputs(self) -> list[Any] | None:
        inputs = self.call.backward.inputs
        return inputs and [self.twin(each) for each in inputs if each.is_leaf]

    def forward(self, results: dict[Action, _Result] | None = None) -> tuple[list[Any], list[Any]]:
        """The losses, and the tensors that `backward()` is called on."""
        results = {} if results is None else results
        retyping = in_force.get()
        self._retyped = TapedLines(retyping) if retyping else None
        for action in self.call.actions:
            if action is self.call.within:
                roots = self._until_backward(action, results)
                return roots, roots
            results[action] = self._performed(action, results)
        roots = self.call.backward.roots
        unscaled = [
            each.action.args[0] if isinstance(each, Made) and each.action.loss else each
            for each in roots
        ]
        return self._resolved(unscaled, results), self._resolved(list(roots), results)

    def _until_backward(self, action: Action, results: Mapping[Action, _Result]) -> list[Any]:
        def stop(backward: Backward) -> None:
            raise _Reached(as_list(backward.roots))

        try:
            with interception.after_each_backward(stop):
                self._performed(action, results)
        except _Reached as reached:
            roots: list[Any] = reached.args[0]
            return roots
        raise UnavailableError("run again, it made no backward().")

    def _performed(self, action: Action, results: Mapping[Action, _Result]) -> _Result:
        """Repeat one action. Every op between the modules is called here, and nowhere else."""
        if action.cached is not None and compat.transforms_cache():
            return _Result(self._resolved(action.cached, results), None)
        args = self._resolved(action.args, results)
        named = self._resolved(action.named, results)
        function = self.twin(action.function)
        if self._as_compiled and action.is_unit and action.notes.compiled is not None:
            function = action.notes.compiled
        function = functools.partial(function, *args, **named)
        for code, offset in filter(None, (action.method, *action.sites)):
            function = functools.partial(_caller_at(code, code.co_filename, offset), function)
        if action.is_unit:
            action.notes.settings.restore(self.twin)
        if action.random is not None:
            action.random.restore()
        hidden = _Collector(self._hidden[action]) if action in self._hidden else None
        with (
            torch.set_grad_enabled(action.with_gradients),
            _autocast(action),
            hidden or nullcontext(),
        ):
            value = function()
            if self._retyped is not None and not action.writes:
                value = self._retyped.result(action, args, named, value)
                if action.variables is not None and action in self._line_ends:
                    variables = self._variables(action.variables, results)
                    value = self._retyped.result_of_call(action, variables, value)
        return _Result(args[0] if action.writes else value, hidden)

    def _variables(
        self, kept: Mapping[str, Any], results: Mapping[Action, _Result]
    ) -> dict[str, Any]:
        """Those of a line's variables that this run has the values of."""

        def value(glimpse: Glimpse) -> Any:
            source: Any = glimpse.source()
            if glimpse.path is None and isinstance(source, torch.Tensor):
                return self._given.get(id(source), source.detach())
            if glimpse.path is None or source not in results:
                raise NotKeptError
            return results[source].part(glimpse.path)

        found = {}
        for name, each in kept.items():
            with suppress(NotKeptError, UnavailableError):
                found[name] = self.twin(with_parts(each, value))
        return found

    def _resolved(self, nest: Any, results: Mapping[Action, _Result]) -> Any:
        found = {}
        for path, leaf in nests.leaves(nest, "_").items():
            if isinstance(leaf, Given):
                found[path] = self._given[id(leaf.value)]
            elif isinstance(leaf, GradientOf):
                found[path] = self.twin(leaf.parameter).grad
            elif isinstance(leaf, Made):
                found[path] = results[leaf.action].part(leaf.path)
            elif isinstance(leaf, KeptObject):
                if (same := leaf.unchanged()) is None:
                    same = with_parts(leaf.parts, lambda part: self._resolved(part, results))
                found[path] = same
        return nests.replaced(nest, found, "_")


class _Reached(BaseException):
    """Ends a unit at its `backward()`. The unit's own handlers do not catch it."""


class _Collector(TorchFunctionMode):  # type: ignore[misc]
    """Finds what a module makes but does not return, such as a loss kept in an attribute."""

    def __init__(self, wanted: Sequence[Lookalike]) -> None:
        super().__init__()
        self._kinds = {(each.shape, each.dtype) for each in wanted}
        self._first_node = compat.newest_node_number() + 1
        self._found: list[Any] = []

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), named: Any = None
    ) -> Any:
        result = function(*args, **(named or {}))
        for each in result if isinstance(result, list | tuple) else [result]:
            if isinstance(each, torch.Tensor) and (each.shape, each.dtype) in self._kinds:
                self._found.append(each)
        return result

    def nearest(self, wanted: Lookalike) -> Any:
        def distance(tensor: Any) -> tuple[int, bool]:
            place = compat.node_number(tensor.grad_fn) - self._first_node
            return abs(place - wanted.place), tensor.output_nr != wanted.output

        made = [each for each in self._found if each.grad_fn is not None]
        alike = [t for t in made if (t.shape, t.dtype, t.grad_fn.name()) == wanted[:3]]
        return min(alike, key=distance, default=None)


@dataclass(frozen=True, slots=True)
class _Result:
    value: Any
    hidden: _Collector | None

    def part(self, path: str | Lookalike) -> Any:
        leaves = nests.leaves(self.value)
        if isinstance(path, str):
            found = leaves.get(path)
        elif self.hidden is not None and path.node is not None:
            found = self.hidden.nearest(path)
        else:
            tensors = [each for each in leaves.values() if isinstance(each, torch.Tensor)]
            alike = [each for each in tensors if (each.shape, each.dtype) == path[:2]]
            found = alike[path.place] if path.place < len(alike) else None
        if found is None:
            raise UnavailableError(
                "run again, the model did not give a tensor that the loss reads."
            )
        return found


class _NoCollectives(compat.DispatchMode):
    """One rank repeats a call alone, and would wait for the others for ever."""

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), named: Any = None) -> Any:
        if getattr(op, "namespace", "") in _COLLECTIVES:
            raise UnavailableError(
                "the call exchanges values between ranks, as SyncBatchNorm does, so one rank "
                "cannot repeat it."
            )
        return op(*args, **(named or {}))


def _is_module(value: Any) -> bool:
    return isinstance(value, torch.nn.Module)


@contextmanager
def _stale_graphs_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "through the graph a second time" not in str(error):
            raise
        raise UnavailableError(
            "a module read an activation that it was not given, as through a closure or an "
            "attribute, so the call could not be made again.",
            "gl.watch, on a function that holds the whole step, can explain it.",
        ) from None


def _by_parameter(action: Action) -> dict[str, Operand]:
    """An action's arguments, under the names that its function has for them."""
    bound = dict(action.named)
    if isinstance(action.function, torch.nn.Module):
        with suppress(TypeError, ValueError):
            bound |= inspect.signature(action.function.forward).bind_partial(*action.args).arguments
    return nests.leaves(bound)


@contextmanager
def _autocast(action: Action) -> Iterator[None]:
    dtypes = dict(action.autocast)
    with ExitStack() as stack:
        for device in AUTOCAST_DEVICES:
            if device in dtypes or torch.is_autocast_enabled(device):
                enabled, dtype = device in dtypes, dtypes.get(device)
                # A cast that was cached would have been made out of the tracer's sight.
                stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
        yield


@functools.lru_cache(1024)
def _caller_at(code: CodeType, file: str, offset: int) -> Callable[[Callable[[], Any]], Any]:
    """A function that calls its argument from the place of that instruction.

    A tracer reads each op's line from the stack, and so finds the line that first ran the op.
    """
    first, last, start, end = position_of(code, offset)
    tree = ast.parse("lambda function: function()", mode="eval")
    for node in ast.walk(tree):
        line = first or code.co_firstlineno
        place = {"lineno": line, "end_lineno": last or line, "col_offset": start or 0}
        vars(node).update(place, end_col_offset=end or 0)
    caller: Callable[..., Any] = eval(compile(tree, file, "eval"), {})
    # A constructor goes by its class, and this function has no `self` to tell that by.
    name = code.co_qualname.removesuffix(".__init__").rpartition(".")[2]
    caller.__code__ = caller.__code__.replace(co_name=name, co_qualname=code.co_qualname)
    return caller
