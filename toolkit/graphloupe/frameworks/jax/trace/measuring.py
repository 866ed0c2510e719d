"""The few numbers that are kept of each value while a call is walked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphloupe.frameworks.jax.trace.sites import numpy_name
from graphloupe.frameworks.jax.trace.steps import Ran, Variable
from graphloupe.frameworks.jax.trace.values import is_on_host, value_of
from graphloupe.frameworks.jax.translate.rules import SHRINKING
from graphloupe.record.values import Stats


class Measures:
    """What one walk has seen of the steps that it has run."""

    def __init__(self) -> None:
        self.stats: dict[Variable, Stats] = {}
        self.flushed: set[Ran] = set()
        """The steps that made 0 of finite operands that are not 0, where XLA has no subnormals."""
        self._latest: Ran | None = None

    def note(self, step: Ran, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """Measure a step that has just run."""
        for variable, array in zip(step.results, results, strict=True):
            if variable.repeats is None:
                stats = self.stats[variable] = value_of(array).stats()
                if self._has_new_zeros(step, stats) and _has_vanished(operands, array):
                    self.flushed.add(step)
        self._latest = step

    def _has_new_zeros(self, step: Ran, result: Stats) -> bool:
        """Whether a step that can shrink numbers has zeros that no one factor accounts for."""
        if step.primitive not in SHRINKING or not result.zeros:
            return False
        factors = {"mul": step.operands, "div": step.operands[:1], "square": step.operands}
        known = (self.stats.get(each.original) for each in factors.get(step.primitive, ()))
        return bool(result.nan) or not any(
            each and each.zeros * result.size == result.zeros * each.size for each in known
        )

    def ending(self, reason: str) -> str:
        """Where the evidence ends, for a walk that stopped early."""
        if (step := self._latest) is None:
            return f"The evidence ends before the call's first op, as {reason}"
        within = f" in {step.site.scope}" if step.site.scope else ""
        line = f" ({step.site.source.place})" if step.site.source else ""
        return f"The evidence ends at {numpy_name(step.primitive)}{within}{line}, where {reason}"


def _has_vanished(operands: Sequence[Any], result: Any) -> bool:
    if result.dtype.kind in "iubc" or not is_on_host(result):
        return False
    vanished = np.asarray(result) == 0
    for operand in map(np.asarray, operands):
        vanished = vanished & (operand != 0) & np.isfinite(operand)
    return bool(vanished.any())
