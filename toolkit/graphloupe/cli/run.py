"""`graphloupe run`: a script, run in this process as Python would run it, under a monitor."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from types import TracebackType

import graphloupe as gl

_FAILED, _BAD_INPUT = 1, 2


def run(options: argparse.Namespace) -> int:
    """The exit status. `SystemExit` and `KeyboardInterrupt` pass through, as they must."""
    command: list[str] = options.script[options.script[:1] == ["--"] :]
    try:
        if not command:
            raise gl.ArgumentError("run needs a script.", "Write: graphloupe run train.py")
        if not options.is_module and not os.path.exists(command[0]):
            raise gl.OptionError(f"there is no file {command[0]}.", "For a module, put -m first.")
        monitor = gl.monitor(action=options.action, every=options.every, report=options.report)
    except gl.Error as error:
        error.source = None
        _say(str(error))
        return _BAD_INPUT
    try:
        _execute(command, is_module=options.is_module)
    except gl.NonFiniteError as error:
        _say(str(error))
        return _FAILED
    except SystemExit as ending:
        _sum_up(monitor, options.action, succeeded=not ending.code)
        raise
    except Exception as error:
        traceback = _from_the_script(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        _sum_up(monitor, options.action, succeeded=False)
        return _FAILED
    _sum_up(monitor, options.action, succeeded=True)
    return 0


def _execute(command: list[str], *, is_module: bool) -> None:
    sys.argv = command
    if not sys.flags.safe_path:
        folder = os.path.dirname(os.path.realpath(command[0]))
        sys.path[0] = os.getcwd() if is_module else folder
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(command[0], run_name="__main__")


def _from_the_script(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    return traceback


def _sum_up(monitor: gl.Monitor, action: str, *, succeeded: bool) -> None:
    """Say what silence would hide: that nothing was watched, or a fault was caught or missed."""
    if succeeded and not monitor.calls and not monitor.closed:
        _say(
            "this process made no backward(), so nothing was checked. For several processes, "
            "write: torchrun … -m graphloupe run train.py. For JAX, use gl.watch(step)."
        )
    elif action == "raise" and monitor.failures:
        first = monitor.failures[0]
        _say(f"the script caught a failure on call {first.call}.\n{first}")
    elif succeeded and action != "off" and not monitor.failures and not monitor.closed:
        try:
            gl.explain(monitor)
        except gl.UnavailableError as error:
            error.source = None
            _say(str(error))


def _say(text: str) -> None:
    rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
    sys.stderr.write(f"graphloupe{rank}: {text}\n")  # One write, so that ranks do not interleave.
    sys.stderr.flush()
