"""A watched step on one of several ranks.

Such a step cannot be undone and run again by itself, since it holds collectives, and its weights
may be sharded. So it is monitored instead: a bad call is stopped before its update.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphloupe.frameworks.torch import nests
from graphloupe.frameworks.torch.monitor import interception
from graphloupe.frameworks.torch.monitor.actions import RandomState
from graphloupe.frameworks.torch.monitor.loop import Loop
from graphloupe.monitor.supervisor import Supervisor
from graphloupe.record.errors import NonFiniteError


class Together:
    """Modules are intercepted only during a call. The loop's own updates are watched after it."""

    def __init__(self, step: Callable[..., Any], supervisor: Supervisor) -> None:
        self._step = step
        self.loop = Loop(supervisor, ())
        weakref.finalize(self, self.loop.close)

    def call(self, number: int, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        loop, outer, random = self.loop, interception.now.observer, RandomState.now()
        loop.begin_step(number)
        if loop.closed:
            return self._step(*args, **named)
        try:
            interception.observe(loop)
            result = self._step(*args, **named)
            if not loop.closed:
                interception.quietly(loop.end_step, nests.leaves(result))
            loop.speak()
        except NonFiniteError:
            random.restore()
            raise
        finally:
            interception.observe(outer)
        return result
