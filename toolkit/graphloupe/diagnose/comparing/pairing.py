"""Which value of the candidate stands for which of the reference: by name, and else by content."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from graphloupe.diagnose.comparing.side import Side, is_cast, is_leaf, is_move, op_of
from graphloupe.diagnose.comparing.sketches import Likeness
from graphloupe.ir.dtypes import cast
from graphloupe.record.graph import Node
from graphloupe.record.notation import Array, Index, is_float
from graphloupe.record.scopes import scope_outputs

_PURE_DRAWS = frozenset(
    {"bernoulli", "uniform", "normal", "exponential", "random", "randperm"}
    | {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like"}
)


@dataclass(eq=False)
class Pair:
    """Two nodes that should hold the same numbers."""

    reference: int
    candidate: int
    names: list[str] = field(default_factory=list)
    """The innermost module's first."""
    results: list[str] = field(default_factory=list)
    certain: bool = True
    """False if only their content speaks for it. Such a pair is shown, but never judged."""
    loose: bool = False
    """Whether the candidate may hold the axes in another order, even in the same shape."""
    order: Index | None = None
    """How the candidate's axes must be ordered, once that is known."""

    @property
    def ids(self) -> tuple[int, int]:
        return self.reference, self.candidate


def title(node: Node) -> str:
    """What to call a value that is no module's output."""
    own = node.name or (node.source and node.phase != "backward" and node.source.target)
    return (own or op_of(node)) + (".grad" if node.phase == "backward" and not node.name else "")


class Pairing:
    """The pairs in the candidate's order of execution, and the names that are left over."""

    def __init__(self, reference: Side, candidate: Side) -> None:
        self._sides = reference, candidate
        self._names = [_named_values(side) for side in self._sides]
        self._pairs: dict[tuple[int, int], Pair] = {}
        self._one_framework = reference.trace.dialect == candidate.trace.dialect
        merits = [
            (bool(names), side.trace.dialect == "torch")
            for names, side in zip(self._names, self._sides, strict=True)
        ]
        self._leading = merits.index(max(merits))
        """Frameworks name different things, so between two, only this side's names count."""
        self._by_name()
        self._spare_results = self._by_result()

    @property
    def pairs(self) -> list[Pair]:
        reference, candidate = (side.position for side in self._sides)
        return sorted(
            self._pairs.values(),
            key=lambda pair: (candidate[pair.candidate], reference[pair.reference]),
        )

    @property
    def certain(self) -> list[tuple[int, int]]:
        return [pair.ids for pair in self.pairs if pair.certain]

    @property
    def unpaired(self) -> list[str]:
        found = []
        for at, role in enumerate(("reference", "candidate")):
            names = [self._names[at][id][0] for id in self._lonely(at)]
            found += [f"{name} ({role})" for name in (*names, *self._spare_results[at])]
        return list(dict.fromkeys(found))

    def _lonely(self, at: int) -> list[int]:
        """One side's named values that have no partner yet."""
        if not self._one_framework and at != self._leading:
            return []
        paired = {ids[at] for ids in self._pairs}
        return [id for id in self._names[at] if id not in paired]

    def _pair(self, ids: tuple[int, int], *, certain: bool = True) -> Pair:
        pair = self._pairs.setdefault(ids, Pair(*ids, certain=certain))
        pair.certain |= certain
        return pair

    def _by_name(self) -> None:
        """A name pairs its values in order, if both sides give it as many, of the same shapes."""
        places: list[dict[str, list[int]]] = [defaultdict(list), defaultdict(list)]
        for names, place in zip(self._names, places, strict=True):
            for id, each in names.items():
                for name in each:
                    place[name].append(id)
        for name in sorted(places[0], key=lambda name: -name.count(".")):
            ours, theirs = places[0][name], places[1].get(name, [])
            if name.endswith(".grad") and not self._one_framework:
                continue  # Each framework cuts its backward pass in other places.
            if self._kinds(0, ours) == self._kinds(1, theirs):
                for ids in zip(ours, theirs, strict=True):
                    pair = self._pair(ids)
                    pair.names.append(name)
                    pair.loose = not self._one_framework

    def _kinds(self, at: int, ids: list[int]) -> list[tuple[Index, bool]]:
        nodes = map(self._sides[at].graph.__getitem__, ids)
        return [(node.shape, is_float(node.dtype)) for node in nodes]

    def _by_result(self) -> list[dict[str, int]]:
        """Pair results by name, or else by position, and give those that remain."""
        spare = [dict(side.results) for side in self._sides]
        arguments = [[f"{name}.grad" for name in side.arguments] for side in self._sides]
        for ours, theirs in zip(*arguments, strict=False):
            if ours in spare[0] and theirs in spare[1]:
                self._pair((spare[0].pop(ours), spare[1].pop(theirs))).results.append(ours)
        for name in [name for name in spare[0] if name in spare[1]]:
            pair = self._pair((spare[0].pop(name), spare[1].pop(name)))
            pair.results.append(name)
            pair.loose = not self._one_framework and not _is_output(name)
        outputs = (list(filter(_is_output, each)) for each in spare)
        for ours, theirs in zip(*outputs, strict=False):
            pair = self._pair((spare[0].pop(ours), spare[1].pop(theirs)))
            pair.results.append(ours)
            pair.loose = False
        return spare

    def by_content(self, measure: Callable[[], Likeness]) -> None:
        """Pair what names could not. `measure` runs both sides, so it is called only if need be."""
        named = any(self._names)
        left_over = self._lonely(0) or self._lonely(1) or any(self._spare_results)
        if named and self._one_framework and not left_over:
            return
        likeness = measure()
        unsettled = likeness.unsettled(0), likeness.unsettled(1)
        likely = [
            ids
            for ids in likeness.nearest
            if ids in likeness.equal or all(ids[at] in unsettled[at] for at in (0, 1))
        ]
        self._drop_namesakes(likeness.equal | set(likely))
        self._pair_gradients(likeness)
        for pair in self._pairs.values():
            if pair.results and not pair.names:
                pair.names += self._names[self._leading].get(pair.ids[self._leading], [])
        for at in (0, 1):
            wanted = self._lonely(at) if named else self._computed() * (at == 0)
            partners = defaultdict(list)
            for ids in likely:
                partners[ids[at]].append(ids)
            for id in wanted:
                if id in partners:
                    ids = max(partners[id], key=partial(self._merit, 1 - at))
                    names = self._names[at].get(id) or [title(self._sides[at].graph[id])]
                    self._pair(ids, certain=False).names += names

    def _drop_namesakes(self, likely: set[tuple[int, int]]) -> None:
        """Where the sides are built differently, one name may stand for two things: "layers.2"."""
        others = [{ids[at] for ids in likely} for at in (0, 1)]
        for ids, pair in list(self._pairs.items()):
            if ids not in likely and not pair.results:
                pair.certain = False
                if ids[0] in others[0] or ids[1] in others[1]:
                    del self._pairs[ids]

    def _pair_gradients(self, likeness: Likeness) -> None:
        """Weights under other names: first those with like gradients, then the rest in order."""
        ours, theirs = self._spare_results
        graphs = [side.graph for side in self._sides]
        nearest = set(likeness.nearest)

        def gradients(results: dict[str, int]) -> list[str]:
            return [name for name in results if name.endswith(".grad")]

        def join(name: str, other: str) -> None:
            pair = self._pair((ours.pop(name), theirs.pop(other)))
            pair.results.append(name)
            pair.loose = not self._one_framework

        for name in gradients(ours):
            alike = [each for each in gradients(theirs) if (ours[name], theirs[each]) in nearest]
            if alike:
                join(name, alike[0])
        shapes = [
            [graph[results[name]].shape for name in gradients(results)]
            for graph, results in zip(graphs, (ours, theirs), strict=True)
        ]
        if shapes[0] == shapes[1] and self._one_framework:
            for names in zip(gradients(ours), gradients(theirs), strict=True):
                join(*names)

    def _computed(self) -> list[int]:
        side, paired = self._sides[0], {ids[0] for ids in self._pairs}
        nodes = [node for node in side.nodes if node.id in side.varying and node.id not in paired]
        return [node.id for node in nodes if not (is_leaf(node) or is_move(node) or is_cast(node))]

    def _merit(self, other: int, ids: tuple[int, int]) -> tuple[bool, ...]:
        """Among equal partners, the best is already paired, has a name, and has the same shape."""
        ours, theirs = (side.graph[id] for side, id in zip(self._sides, ids, strict=True))
        return ids in self._pairs, ids[other] in self._names[other], ours.shape == theirs.shape


def _is_output(name: str) -> bool:
    return not name.endswith(".grad") and not name.startswith("the new ")


def _named_values(side: Side) -> dict[int, list[str]]:
    outputs = scope_outputs(side.graph, set(side.results.values()))
    found = {}
    for node in side.nodes:
        labelled = node.name and side.trace.compiler is not None and not is_leaf(node)
        paths = [path for path in outputs.get(node.id, []) if "->" not in path]  # JAX's einsum.
        names = [str(node.name), *paths] if labelled else paths
        if names and math.prod(node.shape) and node.id not in side.weights:
            found[node.id] = names
    return found


def share_draws(reference: Side, candidate: Side) -> None:
    """Give the candidate the reference's random numbers, for as long as both ask for the same."""
    for ours, theirs in zip(_pure_draws(reference), _pure_draws(candidate), strict=False):
        if _request(ours) != _request(theirs):
            return

        def drawn(ours: Node = ours, theirs: Node = theirs) -> Array:
            return cast(reference.stored(ours.id), theirs.dtype)

        candidate.given[theirs.id] = drawn


def _pure_draws(side: Side) -> Iterator[Node]:
    """The draws that read no tensor's values. `bernoulli(p)` of a tensor is not one."""
    for node in side.nodes:
        if node.id in side.draws and op_of(node) in _PURE_DRAWS:
            fills = str(node.attrs.get("op", "")).split(".")[1].endswith(("_", "_like"))
            if len(node.args) <= fills:
                yield node


def _request(node: Node) -> tuple[object, ...]:
    settings = node.attrs.get("settings", {})
    numbers = {key: value for key, value in settings.items() if type(value) in (int, float)}
    return op_of(node), node.shape, numbers
