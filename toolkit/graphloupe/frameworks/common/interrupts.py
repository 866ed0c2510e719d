"""Putting state back in spite of Ctrl-C, since half a rollback is worse than a late stop."""

from __future__ import annotations

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_MOST_INTERRUPTS = 5
_CLEANUP = frozenset(("__enter__", "__exit__", "enter_context"))
_postponed: list[Callable[[], object]] = []
HALF_DONE = (
    "The rollback was interrupted again and again, and is only partly done. "
    "Restore the model and the optimizer from a checkpoint."
)


def finish(work: Callable[[], object], pending: KeyboardInterrupt | None = None) -> None:
    """Run `work` to its end, starting it again after each Ctrl-C, and then raise the first of them.

    Doing `work` twice must be the same as doing it once. `pending` is a Ctrl-C that has already
    come. A user who insists is let through, and told `HALF_DONE`.
    """
    for _ in range(_MOST_INTERRUPTS):
        try:
            work()
            break
        except KeyboardInterrupt as interrupt:
            pending = pending or interrupt
    else:
        assert pending is not None
        if not gave_up(pending):
            pending.add_note(HALF_DONE)
    if pending is not None:
        raise pending


@contextmanager
def followed_by(cleanup: Callable[[], object]) -> Iterator[None]:
    """End a block with work that is safe to repeat. A Ctrl-C does not cut it short."""
    try:
        try:
            yield
        finally:
            cleanup()
    except KeyboardInterrupt as interrupt:
        finish(cleanup, interrupt)


def gave_up(interrupt: KeyboardInterrupt) -> bool:
    """Whether this Ctrl-C left a rollback unfinished."""
    return HALF_DONE in getattr(interrupt, "__notes__", ())


def close_abandoned_blocks(interrupt: KeyboardInterrupt) -> None:
    """End each `with` block of ours that a Ctrl-C left open, by coming as it began or ended.

    Only the traceback still holds such a block's generator, and a notebook keeps the traceback.
    """
    for frame, _ in reversed(list(traceback.walk_tb(interrupt.__traceback__))):
        module = str(frame.f_globals.get("__name__"))
        if module == "contextlib" or module.startswith("graphloupe.frameworks."):
            with suppress(RuntimeError):  # It is still running.
                frame.clear()
                _ = frame.f_locals  # Reading it drops the copy that a debugger may have made.


@contextmanager
def kept_out_of_cleanup() -> Iterator[None]:
    """Hold back a Ctrl-C that comes while a `with` block begins or ends, and would leave it open.

    It is raised by the next `deliver()`, or on leaving. A second press is not held back.
    """
    outer = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not callable(outer) or not is_main or getattr(outer, "__module__", "") == __name__:
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        names = (each.f_code.co_name for each, _ in traceback.walk_stack(frame))
        if _postponed or _CLEANUP.isdisjoint(names):
            _postponed.clear()
            outer(number, frame)
        else:
            _postponed.append(lambda: outer(number, None))

    try:
        signal.signal(signal.SIGINT, handle)
        yield
    finally:
        signal.signal(signal.SIGINT, outer)
        deliver()


def deliver() -> None:
    """Raise the Ctrl-C that has been held back, if one has."""
    if _postponed and threading.current_thread() is threading.main_thread():
        _postponed.pop()()
