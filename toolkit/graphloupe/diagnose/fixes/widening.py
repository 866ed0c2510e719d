"""Fixes that compute the lines at fault, and keep their state, in a wider dtype."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphloupe.diagnose.causes.case import Case, Clue
from graphloupe.diagnose.fixes.editing import Proposal, is_native, users
from graphloupe.diagnose.fixes.switches import switched
from graphloupe.diagnose.wording import naming, places
from graphloupe.diagnose.wording.printing import cast_to
from graphloupe.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, is_half
from graphloupe.ir.user_code import is_installed
from graphloupe.record.diagnosis import Cause
from graphloupe.record.edits import Converted, Edit, Recast, Setting
from graphloupe.record.graph import Node
from graphloupe.record.notation import DType, is_float, listed
from graphloupe.record.source import Source

PRECISION = (
    Cause.OVERFLOW,
    Cause.UNDERFLOW,
    Cause.LOST_CONSTANT,
    Cause.ROUNDING,
    Cause.CANCELLATION,
)
_MOST_LINES = 8
_GARBAGE = 1e18
"""No data or weight is this large: its square is at the end of float32's range."""


def wider_dtype(case: Case) -> Iterator[Proposal]:
    """Widen the lines from the root cause to the origin; then those on to the symptom as well."""
    blamed = [clue for clue in case.clues if any(cause in PRECISION for cause in clue.causes)]
    narrowest = min((clue.node.dtype for clue in blamed), key=lambda d: d.itemsize, default=FLOAT64)
    if narrowest == FLOAT64 or _is_garbage(case):
        return
    dtype = FLOAT32 if is_half(narrowest) else FLOAT64
    onward = case.origin.ancestry()
    roots = [each for clue in blamed for each in clue.ancestry() if each not in onward[1:]]
    written = case.recording.written
    source = case.origin.node.source
    dialect = case.dialect
    if dialect != "graphloupe" and naming.optimizer(source) and dtype == FLOAT32:
        # The frameworks' optimizers keep their state in the dtype of the parameters.
        how = ""
        if dialect == "torch":  # An optimizer that has taken a step keeps its half-precision state.
            how = ": call model.float() before you make the optimizer"
            halves = [node.label for node in written.nodes if node.is_data and is_half(node.dtype)]
            passed = listed(halves, 3) if halves else "any float inputs"
            how += f", and pass {passed} in float32"
        else:
            how = ": make them so before you call the optimizer's init"
        text = f"Keep the parameters, and so the optimizer's state, in float32{how}."
        ids = {
            node.id for node in written.nodes if node.op != "input" and _is_narrower(node, case, 4)
        }
        edit = Edit(widened=ids, dtype=dtype)
        yield Proposal(text, source, edit, changes=(Converted("float32"),))
        return
    tried: list[set[Source]] = []
    for clues in (roots, [*roots, *onward], case.clues):
        sources = _sources(case, clues)
        if not sources or set(sources) in tried:
            continue
        tried.append(set(sources))
        if is_native(case):
            if _are_the_users(sources):
                text = _widening_text(case, sources, (), dtype.name)
                yield Proposal(text, sources[0], changes=(Recast(dtype.name, tuple(sources)),))
            continue
        lines = {(source.file, source.line) for source in sources}
        nodes = [
            node
            for node in written.nodes
            if node.source and (node.source.file, node.source.line) in lines
            if node.op not in ("input", "shared") and _is_narrower(node, case, dtype.itemsize)
        ]
        state = _state_to_widen(case, roots, nodes, dtype.itemsize)
        text = _widening_text(case, sources, state, dtype.name)
        ids = {node.id for node in (*nodes, *state)}
        yield Proposal(text, sources[0], Edit(widened=ids, dtype=dtype))
    if is_native(case) and dialect == "torch":
        yield from _wider_modules(case, narrowest, dtype)
    elif is_native(case) and dtype == FLOAT32:
        yield from _wider_layers(case, narrowest)


def _is_garbage(case: Case) -> bool:
    """Whether the values are no data at all, which a wider dtype would only carry farther."""
    if Cause.BAD_INPUT in case.causes or (case.trouble and case.trouble.kind == "uninitialised"):
        return True
    leaves = [clue for clue in case.swollen if clue.node.given and is_native(case)]
    return any(abs(case.evidence.value(clue.element)) >= _GARBAGE for clue in leaves)


def _are_the_users(sources: Sequence[Source]) -> bool:
    """Whether these are a few lines of the user's own, with operands that can be cast."""
    calls_layer = any((source.via or "")[:1].isupper() for source in sources)
    few = len({(source.file, source.line) for source in sources}) <= _MOST_LINES
    return few and not calls_layer and not any(is_installed(source.file) for source in sources)


def _wider_modules(case: Case, narrow: DType, dtype: DType) -> Iterator[Proposal]:
    """Widen the module in which the fault was born; failing that, the whole model."""
    node = case.origin.node
    source, path = users(node.source), places.module_path(case.recording, node)
    module = case.evidence.whole(node).attrs.get("module")
    autocast = _uses_autocast(case)
    if path and module and not _leaves_too_large(case, autocast):
        if autocast and dtype == FLOAT32:
            how = "call it inside `with torch.autocast(device_type, enabled=False)`"
            text = f"Turn autocast off for {path}: {how}, with its input as .float()."
        else:
            cast = cast_to(dtype.name, "torch")
            how = f"call {cast} on it and on its float inputs, and cast its output back to {narrow}"
            text = f"Run {path} in {dtype}: {how}."
        yield Proposal(text, source, changes=(Recast(dtype.name, module=module),))
    if narrow == FLOAT16:
        why = "which has the range of float32"
        if autocast:
            text = f"Pass dtype=torch.bfloat16 to autocast, {why}."
            yield Proposal(text, source, changes=(Setting("autocast", "dtype", "bfloat16"),))
        else:
            text = f"Keep the model and its inputs in bfloat16, {why}: model.to(torch.bfloat16)."
            yield Proposal(text, source, changes=(Converted("bfloat16"),))
    if dtype == FLOAT32 and autocast:
        text = "Turn autocast off: pass it enabled=False."
        yield Proposal(text, source, changes=(Setting("autocast", "enabled", False),))
    elif dtype == FLOAT32:
        text = "Keep the model and its inputs in float32: model.float()."
        yield Proposal(text, source, changes=(Converted("float32"),))


def _wider_layers(case: Case, narrow: DType) -> Iterator[Proposal]:
    """Give the Flax layer in which the fault was born another dtype; failing that, all in JAX."""
    source = users(case.origin.node.source)
    if places.stock_module(case.recording, case.origin.node):
        yield from (replace(x, changes_maths=False) for x in switched(case, "dtype", "float32"))
    what = f"the {narrow} weights and inputs, and each layer's dtype,"
    if narrow == FLOAT16:
        text = f"Change {what} to bfloat16, which has the range of float32."
        yield Proposal(text, source, changes=(Converted("bfloat16"),))
    yield Proposal(f"Change {what} to float32.", source, changes=(Converted("float32"),))


def _leaves_too_large(case: Case, autocast: bool) -> bool:
    """Whether the value that overflowed is the module's result, so that it would overflow anew."""
    if Cause.OVERFLOW not in case.origin.causes:
        return False
    inside, *onward = case.origin.ancestry()
    for clue in onward:
        if clue.node.scope != inside.node.scope:
            # Autocast casts for a product, and leaves the float32 of any other reader alone.
            return not autocast
        if not math.isinf(case.evidence.value(clue.element)):
            return False
    return False


def _sources(case: Case, clues: Sequence[Clue]) -> list[Source]:
    """The lines that compute the clues, the origin's first."""
    computed = [
        clue.node for clue in (case.origin, *clues) if clue.node.op not in ("input", "shared")
    ]
    return list(dict.fromkeys(node.source for node in computed if node.source is not None))


def _is_narrower(node: Node, case: Case, size: int) -> bool:
    written = case.recording.written
    dtypes = [node.dtype, *(written[arg].dtype for arg in node.args)]
    return any(is_float(dtype) and dtype.itemsize < size for dtype in dtypes)


def _state_to_widen(
    case: Case, roots: Sequence[Clue], nodes: Sequence[Node], size: int
) -> list[Node]:
    """State whose new value lay on the way to the origin: rounding it again would undo the fix."""
    written, ids = case.recording.written, {node.id for node in nodes}
    path = {clue.node.id for clue in roots}
    updated = [(written[target], written[value]) for target, value in written.updates.items()]
    stored = {value.source for _, value in updated if case.recording.resolve(value.id) in path}
    found = []
    for variable, value in updated:
        # An optimizer's parameters share its line with its state, but were made elsewhere.
        own = not naming.optimizer(value.source) or variable.source == value.source
        if value.id in ids and value.source in stored and own:
            found.append(variable)
    return [each for each in found if is_float(each.dtype) and each.dtype.itemsize < size]


def _uses_autocast(case: Case) -> bool:
    """Whether PyTorch narrows operands unasked, and so would undo a cast to float32."""
    written = case.evidence.native.recording.written
    return case.dialect == "torch" and any(
        (node.op == "astype" or node.attrs.get("name") == "_to_copy")
        and node.phase == "forward"
        and bool(node.shape)
        and is_half(node.dtype)
        and (node.source is not None and node.source.via != "astype")
        and (written[node.args[0]].dtype == FLOAT32 and written[node.args[0]].source != node.source)
        for node in written.nodes
    )


def _narrowing_cast(case: Case, sources: Sequence[Source], dtype: str) -> str | None:
    """The dtype of a cast written on these lines that did the harm: wider operands cannot help."""
    for clue in case.clues:
        node = clue.node
        by_hand = node.source in sources and node.source and node.source.via in (None, "astype")
        cast = by_hand and node.op == "astype" and node.phase != "backward"
        if cast and node.dtype.name != dtype and any(each in PRECISION for each in clue.causes):
            return node.dtype.name
    return None


def _widening_text(case: Case, sources: Sequence[Source], state: Sequence[Node], dtype: str) -> str:
    optimizer = naming.optimizer(sources[0])
    if state and len(sources) == 1 and optimizer:
        return f'Pass state_dtype="{dtype}" to {optimizer}.'
    lines = naming.lines(sources)
    if not state:
        cast = f"cast the operands with {cast_to(dtype, case.dialect)}"
        if dtype == "float32" and _uses_autocast(case):
            cast += ", inside `with torch.autocast(device_type, enabled=False)`"
        if narrow := _narrowing_cast(case, sources, dtype):
            cast += f", and leave out the cast to {narrow}"
        return f"Compute {lines} in {dtype}: {cast}."
    names = list(dict.fromkeys(naming.quote(case.recording, node) or "the state" for node in state))
    return (
        f"Keep {listed(names, 3)} in {dtype}, and compute {lines} in it: "
        f"cast the other operands with {cast_to(dtype, case.dialect)}, and each other update back."
    )
