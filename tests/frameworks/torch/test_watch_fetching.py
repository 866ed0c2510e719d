"""Keeping what a step fetches changes nothing in a healthy call, whatever the batch is made of."""

import collections
import copy
import dataclasses
import itertools
import pickle
import weakref

import pytest

import graphloupe as gl
from graphloupe.frameworks.common import fetching
from tests.frameworks.torch.test_watch_intake import (
    BAD_CALL,
    Trainer,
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
    "circular": (circular, lambda batch: batch["all"]["x"]),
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


def test_a_batch_that_cannot_be_copied_still_reaches_the_step():
    class Unique(dict):
        def __copy__(self):
            raise TypeError

    source = (Unique(x=torch.tensor(float(at))) for at in range(3))
    step = gl.watch(lambda: next(source)["x"] + 1)
    assert [step().item() for _ in range(3)] == [1, 2, 3]


def test_the_copies_of_a_long_call_are_bounded(monkeypatch):
    monkeypatch.setattr(fetching, "_MOST_BYTES", 3 * 400)
    source, copies = (torch.ones(100) for _ in itertools.count()), []
    clone = torch.Tensor.clone

    def noted(tensor):
        copies.append(weakref.ref(made := clone(tensor)))
        return made

    monkeypatch.setattr(torch.Tensor, "clone", noted)
    assert (
        gl.watch(lambda: torch.tensor(float(sum(len(next(source)) for _ in range(50)))))() == 5000
    )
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
