"""A Ctrl-C in our own work on a call never leaves autograd off, nor inference mode on."""

import contextlib
import inspect
import sys
import traceback

import pytest

import graphloupe as gl
from tests.support.torch_calls import torch


def is_ours(frame):
    """Whether we called this frame, through nothing but PyTorch's switches and `contextlib`."""
    while frame.f_globals["__name__"] in ("torch.autograd.grad_mode", "contextlib"):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("graphloupe")


def interrupted(way, pressed):
    """Press Ctrl-C at a new place where autograd is off or a block begins or ends, if any."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Rprop(model.parameters())

    def step(x):
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def press(frame, event, _):
        is_switch = frame.f_globals["__name__"] == "torch.autograd.grad_mode"
        is_block = is_switch or frame.f_code.co_name in ("__enter__", "__exit__")
        may_be_closing = frame.f_code.co_flags & inspect.CO_GENERATOR  # Python drops its errors.
        is_risky = (is_block or not torch.is_grad_enabled()) and not may_be_closing
        if event == "call" and is_risky and is_ours(frame):
            caller = frame.f_back.f_code, frame.f_back.f_lasti
            if (place := (frame.f_code, *caller)) not in pressed:
                pressed.add(place)
                raise KeyboardInterrupt

    call = gl.watch(step) if way == "watch" else step
    with gl.monitor(model) if way == "monitor" else contextlib.nullcontext():
        try:
            sys.setprofile(press)
            call(torch.eye(2))
            call(torch.eye(2))
        except KeyboardInterrupt as interrupt:
            return interrupt
        finally:
            sys.setprofile(None)


@pytest.mark.parametrize("way", ["watch", "monitor"])
def test_autograd_stays_on(way):
    pressed = set()
    with torch.enable_grad():  # So that a failure here spoils no other test.
        while kept_as_a_notebook_does := interrupted(way, pressed):
            is_on = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
            assert is_on, traceback.format_exception(kept_as_a_notebook_does)
    # The count of places varies, since newer Pythons give a comprehension no frame.
    assert {"euclidean_norms", "is_plain"} <= {code.co_name for code, *_ in pressed}
