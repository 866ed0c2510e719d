"""The path of the Flax NNX or Equinox module that ran each step.

These libraries put no path on JAX's name stack, and a traceback has a method but not its object. So
a run of a method is given to the module of its class whose weights it reads.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax

from graphloupe.frameworks.jax.trace.sites import Frame
from graphloupe.frameworks.jax.trace.steps import Step, Variable
from graphloupe.ir.provenance import Origin

_CONTROL = re.compile(r"\b(?:scan|while|cond|solve)\b(?:/(?:step|branch) \d+)?")


def modules_in(name: str, tree: Any) -> Iterator[tuple[str, type]]:
    """The path and the class of each module in a pytree, the outer ones first."""
    if _is_module(type(tree)):
        yield name, type(tree)
    found = jax.tree_util.tree_leaves_with_path(
        tree, is_leaf=lambda each: each is not tree and _is_module(type(each))
    )
    for path, each in found:
        if path and _is_module(type(each)):
            yield from modules_in(name + jax.tree_util.keystr(path), each)


@cache
def _is_module(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base.__name__ == "Module")
    return any(base.__module__.startswith(("flax.nnx", "equinox")) for base in bases)


def lies_in(path: str, module: str) -> bool:
    return path == module or path.startswith((f"{module}.", f"{module}["))


@dataclass(eq=False)
class _Run:
    """One run of a method, or one turn of a loop in it."""

    candidates: Sequence[str]
    outer: _Run | None
    reader: str | None = None
    """The candidate whose weights were read."""

    @property
    def path(self) -> str:
        """The module that it is known to be, or else the innermost one around it that is known."""
        if self.reader is not None:
            return self.reader
        around = self.outer.path if self.outer else ""
        inside = [each for each in self.candidates if not around or lies_in(each, around)]
        return inside[0] if len(inside) == 1 else around


def in_modules(
    origins: Mapping[Step, Origin], inputs: Mapping[Variable, str], modules: Mapping[str, type]
) -> Iterator[tuple[Step, Origin]]:
    """Each step that ran in a module, with the module's path as its scope. So has its gradient."""
    forward = [step for step, origin in origins.items() if origin.phase == "forward"]
    runs = _runs(forward, dict(inputs), modules)
    paths = {step.results[0]: run.path for step, run in runs}
    for step, origin in origins.items():
        if step.results and (path := paths.get(origin.gradient_of or step.results[0])):
            names = re.findall(r"[^.\[\]']+", path)
            step.site = replace(step.site, module=".".join(names))
            yield step, origin._replace(scope="/".join(names + _CONTROL.findall(origin.scope)))


def _runs(
    steps: Sequence[Step], weights: dict[Variable, str], modules: Mapping[str, type]
) -> list[tuple[Step, _Run]]:
    """The innermost run of a module's method that each step lies in."""
    by_class = defaultdict(list)
    for path, kind in modules.items():
        for base in kind.__mro__:
            by_class[base.__qualname__].append(path)
    found, running, previous = [], list[_Run](), list[Frame]()
    for step in filter(lambda each: each.results, steps):
        frames = [frame for frame in step.site.methods if _class_of(frame) in by_class]
        read = [weights[x.original] for x in step.operands if x.original in weights]
        if len(read) == len(step.operands) == 1:  # A cast of a weight, or a row of it.
            weights[step.results[0]] = read[0]
        del running[_shared_depth(previous, frames) :]
        for depth, frame in enumerate(frames):
            candidates = by_class[_class_of(frame)]
            owners = [each for each in candidates for path in read if lies_in(path, each)]
            reader = max(owners, key=len, default=None)
            if running[depth:] and reader and running[depth].reader not in (None, *owners):
                del running[depth:]
            if not running[depth:]:
                running.append(_Run(candidates, running[-1] if running else None))
            running[depth].reader = running[depth].reader or reader
        found += [(step, run) for run in running[-1:]]
        previous = frames
    return found


def _class_of(frame: Frame) -> str:
    return frame[0].co_qualname.rpartition(".")[0]


def _shared_depth(before: Sequence[Frame], after: Sequence[Frame]) -> int:
    """How many of the methods that were running still are. One that went back has begun again."""
    for depth, (old, new) in enumerate(zip(before, after, strict=False)):
        if old != new:
            return depth + (old[0] is new[0] and old[1] < new[1])
    return min(len(before), len(after))
