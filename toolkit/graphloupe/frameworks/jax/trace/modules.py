"""The path of the Flax NNX or Equinox module that ran each step.

These libraries put no path on JAX's name stack, and a traceback has a method but not its object. So
a run of a method is given to the module of its class whose weights it reads.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from graphloupe.frameworks.jax.trace.sites import Frame
from graphloupe.frameworks.jax.trace.steps import Step, Variable
from graphloupe.ir.provenance import Origin

_CONTROL = re.compile(r"\b(?:scan|while|cond|solve|shard_map)\b(?:/(?:step|branch) \d+)?")


Path = tuple[str, ...]


def parts_of(name: str) -> Path:
    """The attributes and keys in a name such as `model.layers[1].kernel`."""
    return tuple(re.findall(r"[^.\[\]']+", name))


def prefixes_of(name: str) -> set[Path]:
    """The path of each object that holds what has this name."""
    parts = parts_of(name)
    return {parts[:length] for length in range(1, len(parts))}


@dataclass(eq=False)
class _Run:
    """One run of a method, or one turn of a loop in it."""

    candidates: Sequence[Path]
    outer: _Run | None
    reader: Path | None = None
    """The candidate whose weights were read."""

    @property
    def path(self) -> Path:
        """The module that it is known to be, or else the innermost one around it that is known."""
        if self.reader is not None:
            return self.reader
        around = self.outer.path if self.outer else ()
        inside = [each for each in self.candidates if each[: len(around)] == around]
        return inside[0] if len(inside) == 1 else around


def in_modules(
    origins: Mapping[Step, Origin], inputs: Mapping[Variable, str], modules: Mapping[str, type]
) -> Iterator[tuple[Step, Origin]]:
    """Each step that ran in a module, with the module's path as its scope. So has its gradient."""
    forward = [step for step, origin in origins.items() if origin.phase == "forward"]
    runs = _runs(forward, {each: prefixes_of(name) for each, name in inputs.items()}, modules)
    paths = {step.results[0]: run.path for step, run in runs}
    for step, origin in origins.items():
        if step.results and (path := paths.get(origin.gradient_of or step.results[0])):
            step.site = replace(step.site, module=".".join(path))
            yield step, origin._replace(scope="/".join([*path, *_CONTROL.findall(origin.scope)]))


def _runs(
    steps: Sequence[Step], weights: dict[Variable, set[Path]], modules: Mapping[str, type]
) -> list[tuple[Step, _Run]]:
    """The innermost run of a module's method that each step lies in.

    `weights` has the paths of all that holds each input.
    """
    by_class = defaultdict(list)
    for name, kind in modules.items():
        for base in kind.__mro__:
            by_class[base.__qualname__].append(parts_of(name))
    found, running, previous = [], list[_Run](), list[Frame]()
    for step in filter(lambda each: each.results, steps):
        frames = [frame for frame in step.site.methods if _class_of(frame) in by_class]
        read = [weights[x.original] for x in step.operands if x.original in weights]
        if len(read) == len(step.operands) == 1:  # A cast of a weight, or a row of it.
            weights[step.results[0]] = read[0]
        del running[_shared_depth(previous, frames) :]
        for depth, frame in enumerate(frames):
            candidates = by_class[_class_of(frame)]
            owners = [each for each in candidates for holders in read if each in holders]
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
