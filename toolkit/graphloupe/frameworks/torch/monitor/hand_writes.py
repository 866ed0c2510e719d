"""The lines that write to weights outside any optimizer. A monitor cannot check such an update."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.frameworks.torch.monitor.actions import Site, is_machinery
from graphloupe.ir import provenance
from graphloupe.record.source import Source

_MOST_TENSORS = 4096


class HandWrites:
    """Those since the latest call."""

    def __init__(self) -> None:
        self._sites: dict[int, Site] = {}
        """By the id of a tensor, and by that of its memory, which `.data` shares."""

    def note(self, target: Any) -> None:
        """The running line writes to this tensor, or to a list of them."""
        frames = provenance.frames_from(sys._getframe(1))
        site = next((each for each in frames if not is_machinery(each[0].co_filename)), None)
        if site is not None and len(self._sites) < _MOST_TENSORS:
            for tensor in filter(
                _has_memory, target if type(target) in (list, tuple) else [target]
            ):
                self._sites |= dict.fromkeys(_keys(tensor), site)

    def forget(self) -> None:
        self._sites.clear()

    def line_of(self, weights: Sequence[Any]) -> Source | None:
        """The line that wrote to the first of these that any line did."""
        keys = (key for each in filter(_has_memory, weights) for key in _keys(each))
        if (site := next(filter(None, map(self._sites.get, keys)), None)) is None:
            return None
        code, offset = site
        first, last, start, end = provenance.position_of(code, offset)
        line = first or code.co_firstlineno
        return provenance.source_at(code.co_filename, line, last, start, end, None)


def _has_memory(tensor: Any) -> bool:
    return is_plain(tensor) and not compat.is_transformed(tensor)


def _keys(tensor: Any) -> tuple[int, int]:
    return id(tensor), compat.storage_id(tensor)
