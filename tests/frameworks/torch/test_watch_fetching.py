"""Keeping what a step fetches changes nothing in a healthy call, whatever the batch is made of."""

import collections
import copy
import dataclasses
import itertools
import pickle
import queue
import sys
import threading
import warnings

import pytest

import graphloupe as gl
from graphloupe.frameworks.common import fetching
from tests.frameworks.torch.test_watch_intake import (
    BAD_CALL,
    Trainer,
    a_queue,
    assert_blames_the_division,
    batches,
    failure,
    library_class,
)
from tests.support.torch_calls import torch


class Store(collections.abc.MutableMapping):
    """A shallow copy of it shares its items."""

    def __init__(self, **items):
        self.store = items

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, item):
        self.store[key] = item

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Output(collections.OrderedDict):
    update = None


class Pair(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object


def circular(x):
    batch = {"x": x}
    batch["all"] = batch
    return batch


KINDS = {
    "store": (lambda x: Store(x=x), lambda batch: batch["x"]),
    "output": (lambda x: Output(x=x), lambda batch: batch["x"]),
    "user dict": (lambda x: collections.UserDict(x=x), lambda batch: batch["x"]),
    "pair": (lambda x: Pair(x, 1), lambda batch: batch[0]),
    "record": (Record, lambda batch: batch.x),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_of_any_kind_reaches_the_step_untouched_and_is_given_again(kind):
    (wrap, unwrap), trainer, data = KINDS[kind], Trainer(), [(x + 1, y) for x, y in batches()]
    source, given = ((wrap(x), y, id(x)) for x, y in data), []

    def step():
        batch, y, identity = next(source)
        given.append(id(unwrap(batch)) == identity)
        return trainer.train(unwrap(batch).sub_(1), y)

    assert_blames_the_division(failure(step))
    assert given == [True] * BAD_CALL


class Unique(dict):
    def __copy__(self):
        raise TypeError


@pytest.mark.parametrize("wrap", [circular, lambda x: Unique(x=x)])
def test_a_batch_that_is_hard_to_copy_still_reaches_the_step(wrap):
    source = (wrap(torch.tensor(float(at))) for at in range(3))
    step = gl.watch(lambda: next(source)["x"] + 1)
    assert [step().item() for _ in range(3)] == [1, 2, 3]


def test_the_copies_of_a_long_call_are_bounded(monkeypatch):
    monkeypatch.setattr(fetching, "_MOST_BYTES", 3 * 400)
    source, copies = (torch.ones(100) for _ in itertools.count()), []
    clone = torch.Tensor.clone

    def noted(tensor):
        copies.append(tensor.shape)
        return clone(tensor)

    monkeypatch.setattr(torch.Tensor, "clone", noted)
    step = gl.watch(lambda: torch.ones(()) * sum(next(source).numel() for _ in range(50)))
    assert step() == 5000
    assert len(copies) == 3


def test_a_copy_of_an_environment_is_its_own():
    def advance(self, action):
        self.time += 1
        return torch.tensor(float(self.time))

    kind = library_class("Environment", time=0, reset=lambda self: None, step=advance)
    environment = kind()

    def step():
        copy.copy(environment).step(0)
        assert b"graphloupe" not in pickle.dumps(vars(environment))
        return environment.step(0) + torch.zeros(())

    watched = gl.watch(step)
    assert [watched().item() for _ in range(3)] == [1, 2, 3]
    assert vars(kind)["step"] is advance


def test_a_fetch_in_an_inner_watch_is_kept_for_the_outer_one():
    data, trainer = batches(), Trainer()
    source = iter(data)
    fetch = gl.watch(lambda: [each * torch.ones(()) for each in next(source)])
    error = failure(lambda: trainer.train(*fetch()))
    assert error.diagnosis.causes == ["division-by-zero"]
    assert next(source) is data[BAD_CALL]


def test_the_copying_is_not_compiled():
    def graphs_of(wrap):
        graphs, source = [], (torch.ones(3) for _ in itertools.count())
        torch.compiler.reset()

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        def step():
            return next(source).sin()

        wrap(step)()
        return len(graphs)

    assert graphs_of(gl.watch) == graphs_of(lambda step: step)


@pytest.mark.parametrize("default", [None, "cpu"])
def test_a_device_block_in_a_step_ends_with_the_block(default, monkeypatch):
    # After `set_default_device(None)`, PyTorch 2.6's `get_default_device` fails for good.
    monkeypatch.setattr(torch, "_GLOBAL_DEVICE_CONTEXT", threading.local())
    layer = torch.nn.Linear(2, 2)

    def step():
        x = torch.ones(2)
        with torch.device("meta"):
            y = layer(x)
        return y, torch.ones(1).device.type

    torch.set_default_device(default)
    try:
        assert gl.watch(step)()[1] == torch.ones(1).device.type == "cpu"
    finally:
        torch.set_default_device(None)


def test_attention_keeps_its_fast_path_when_forward_is_called():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1).eval(), torch.randn(1, 3, 8)
    padding = torch.tensor([[False, False, True]])

    def step(x, src_key_padding_mask):
        return model.forward(x, src_key_padding_mask=src_key_padding_mask)

    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        expected = step(x, padding)
        for each in (step, model.forward):
            assert torch.equal(gl.watch(each)(x, src_key_padding_mask=padding), expected)


@pytest.mark.parametrize("name", ["__enter__", "__exit__", "raise_mode", "_push_exit_callback"])
def test_ctrl_c_as_a_block_begins_or_ends_leaves_nothing_in_place(name):
    def traces():
        modes = torch.overrides._get_current_function_mode_stack()
        return torch.nn.Module.__call__, queue.Queue.get, "next" in globals(), modes

    def interrupted_at(turn):
        source, waiting, calls = iter([torch.ones(2)]), a_queue([1]), itertools.count()
        step = gl.watch(lambda: torch.mul(next(source), waiting.get()), every=10**6)

        def interrupt(frame, event, _):
            is_ours = frame.f_globals["__name__"].startswith(("contextlib", "graphloupe"))
            is_due = event == "call" and is_ours and frame.f_code.co_name == name
            if is_due and next(calls) == turn:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            step()
        except KeyboardInterrupt as error:
            return error
        finally:
            sys.setprofile(None)

    before = traces()
    for turn in itertools.count():
        if (kept_as_a_notebook_does := interrupted_at(turn)) is None:
            break
        assert traces() == before and torch.is_grad_enabled(), turn
        del kept_as_a_notebook_does
    assert turn
