"""Running the user's call within limits of time and memory, with a line of progress."""

from __future__ import annotations

import gc
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from graphloupe.frameworks.common import interrupts
from graphloupe.frameworks.torch.trace.observer import Observer, eagerly
from graphloupe.ir import progress
from graphloupe.record.notation import counted

SECONDS_BETWEEN_REPORTS = 0.25
NO_MEMORY = "memory ran out"
_NEVER = 1 << 30


class Stopped(BaseException):
    """Ends a run early. It is no `Exception`, so that the user's code lets it through."""


class Limits:
    """Those of one run, whose clock starts now. It ends `by` a time, if that comes sooner."""

    def __init__(self, seconds: float | None, by: float = math.inf) -> None:
        self.seconds = math.inf if seconds is None else seconds
        self.reason = ""
        """Why the run ended early, if it did."""
        self._deadline = min(time.monotonic() + self.seconds, by)
        self._report_due = 0.0
        self._ops = 0

    def call(self, observer: Observer, function: Callable[[], Any]) -> Any:
        """The function's result, or None if it was stopped."""
        try:
            with memory_errors(), warnings.catch_warnings(), eagerly():
                warnings.simplefilter("ignore")  # The real run has given them.
                return observer.record(function)
        except Stopped as stop:
            self.reason = str(stop)
        except MemoryError:
            self.reason = NO_MEMORY
        gc.collect()  # The error's frames held the call's activations.
        return None

    def pulse(self) -> None:
        """To be called before each op."""
        interrupts.deliver()
        self._ops += 1
        if (now := time.monotonic()) > self._report_due:
            self._report_due = now + SECONDS_BETWEEN_REPORTS
            progress.report(counted(self._ops, "op"))
        if now > self._deadline:
            self.stop(f"time was up after {self.seconds:.3g} s")

    def stop(self, reason: str) -> None:
        if not is_distributed():  # A rank that stopped alone would leave the others waiting for it.
            raise Stopped(reason)


@contextmanager
def examining() -> Iterator[None]:
    """Surround work on a call, so that Ctrl-C leaves no hook behind and Python's heap is let be.

    A trace makes so many lasting objects that Python would search its whole heap for cycles again
    and again. Young objects are collected as ever.
    """
    thresholds = gc.get_threshold()
    with interrupts.kept_out_of_cleanup():
        try:
            gc.set_threshold(*thresholds[:2], _NEVER)
            yield
        finally:
            gc.set_threshold(*thresholds)


@contextmanager
def memory_errors() -> Iterator[None]:
    """Turn PyTorch's ways of saying that memory ran out into Python's own."""
    try:
        yield
    except RuntimeError as error:
        says_so = "can't allocate memory" in str(error) or "out of memory" in str(error)
        if says_so or isinstance(error, torch.OutOfMemoryError):
            raise MemoryError(NO_MEMORY) from None
        raise


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())
