"""An optimizer's setting that is NaN or Inf, and the scheduler that set it."""

from __future__ import annotations

import gc
import math
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from graphloupe.ir import provenance
from graphloupe.ir.user_code import is_installed
from graphloupe.record.source import Source


def bad_setting(optimizer: Any) -> tuple[str, float] | None:
    """A setting that is not finite. A rate from NumPy is a subclass of `float`."""
    settings = (each for group in optimizer.param_groups for each in group.items())
    numbers = ((name, value) for name, value in settings if isinstance(value, float))
    return next(((name, float(value)) for name, value in numbers if not math.isfinite(value)), None)


def scheduler_of(optimizer: Any) -> Any:
    """The scheduler of an optimizer; None if it has none, or several."""
    # An optimizer does not know its scheduler, which the loop may keep out of the step's reach.
    schedulers = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
    found = [each for each in schedulers if vars(each).get("optimizer") is optimizer]
    return found[0] if len(found) == 1 else None


def schedule_source(scheduler: Any) -> Source | None:
    """The first line of the user's own function that gives a scheduler its rates, if any does."""
    for function in (*vars(scheduler).get("lr_lambdas", ()), type(scheduler).get_lr):
        code = getattr(function, "__code__", None)
        if code is not None and not is_installed(code.co_filename):
            line = code.co_firstlineno
            return provenance.source_at(code.co_filename, line, None, None, None, None)
    return None
