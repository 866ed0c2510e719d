"""A watched step that fetches its own data is diagnosed on the data of the call that failed."""

import collections
import copy
import math
import queue
import random

import numpy as np
import pytest

import graphloupe as gl
from tests.support.torch_calls import torch

nn, F = torch.nn, torch.nn.functional
BAD_CALL = 12


class Unit(nn.Module):
    def forward(self, x):
        return x / x.sum(1, keepdim=True)


def batches(count=40):
    """Sample 2 of one batch sums to 0. Every later batch fails too, but in another way."""
    generator, found = torch.Generator().manual_seed(0), []
    for number in range(1, count + 1):
        rows = 4 + number % 3
        x, y = (1 + torch.rand(rows, size, generator=generator) for size in (3, 1))
        if number == BAD_CALL:
            x[2] = 0
        if number > BAD_CALL:
            y[0] = math.nan
        found.append((x, y))
    return found


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        layers = {"unit": Unit(), "drop": nn.Dropout(0.2), "head": nn.Linear(3, 1)}
        self.model = nn.Sequential(collections.OrderedDict(layers))
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def train(self, x, y):
        self.optimizer.zero_grad()
        loss = F.mse_loss(self.model(x), y, reduction="sum") / len(x)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss


def failure(step, *args, call=BAD_CALL):
    step = gl.watch(step)
    for _ in range(call - 1):
        step(*args)
    with pytest.raises(gl.NonFiniteError) as caught:
        step(*args)
    return caught.value


def assert_blames_the_division(error):
    diagnosis = error.diagnosis
    assert diagnosis.origin.source.expression == "x / x.sum(1, keepdim=True)"
    assert (diagnosis.causes, diagnosis.origin.index[0]) == (["division-by-zero"], 2)
    assert "in unit" in diagnosis.headline and not diagnosis.others
    assert any(fix.verified for fix in diagnosis.fixes), str(error)
    assert "could not be found" not in str(error)


def library_class(name, **members):
    """A class that counts as an installed library's, so that its objects are not rewound."""
    return type(name, (), {"__module__": "queue", **members})


def noisy(data):
    for x, y in data:
        yield x * (1 + torch.rand(())), y


def a_queue(data):
    made = queue.Queue()
    for each in data:
        made.put(each)
    return made


def an_environment(data):
    answers = iter([(x.numpy(), y.numpy()) for x, y in data]).__next__
    return library_class("Environment", reset=lambda self: None, step=lambda self, _: answers())()


SEEN = {
    "iterator": (iter, lambda source: next(source)),
    "generator": (noisy, lambda source: next(source)),
    "loader": (lambda d: iter(torch.utils.data.DataLoader(d, None)), lambda source: next(source)),
    "deque": (collections.deque, lambda source: source.popleft()),
    "queue": (a_queue, lambda source: source.get()),
    "environment": (an_environment, lambda source: map(torch.from_numpy, source.step(0))),
}


@pytest.mark.parametrize("kind", SEEN)
def test_a_fetch_is_answered_again_and_no_batch_is_lost(kind):
    (make, fetch), data, trainer = SEEN[kind], batches(), Trainer()
    source = make(data)

    def step():
        x, y = fetch(source)
        return trainer.train(x, y)

    error = failure(step)
    assert_blames_the_division(error)
    name = "source[0][0]" if kind == "deque" else "x"
    assert f"row 2 of {name} is all 0" in error.diagnosis.headline
    assert not error.diagnosis.notes
    assert len(list(fetch(source))[1]) == len(data[BAD_CALL][1])
    assert torch.equal(list(fetch(source))[1][1:], data[BAD_CALL + 1][1][1:])
    assert "next" not in globals() and not {"get", "step"} & set(getattr(source, "__dict__", ()))


def test_the_last_batch_of_an_epoch_and_the_first_of_the_next():
    for start in (0, 5):
        data, trainer = batches(BAD_CALL), Trainer()
        first, data = data[-1 - start : -1] if start else [], data[-1:] if start else data
        source = iter(first or data)

        def step(trainer=trainer, data=data):
            nonlocal source
            try:
                batch = next(source)
            except StopIteration:
                source = iter(data)
                batch = next(source)
            return trainer.train(*batch)

        assert_blames_the_division(failure(step, call=start + 1 if start else BAD_CALL))


def test_a_batch_that_the_step_changes_in_place_is_given_again_as_it_came():
    source, trainer = iter([{"x": x + 1, "y": y} for x, y in batches()]), Trainer()

    def step():
        batch = next(source)
        batch["x"] -= 1
        return trainer.train(batch["x"], batch.pop("y"))

    assert_blames_the_division(failure(step))


def test_a_fault_in_preparing_a_fetched_batch_is_found():
    source, layer = (
        iter([torch.rand(3, 2) + 1, torch.ones(3, 2), torch.rand(3, 2)]),
        nn.Linear(2, 1),
    )

    def step():
        x = next(source)
        return layer((x - x.mean()) / x.std())

    diagnosis = failure(step, call=2).diagnosis
    assert diagnosis.origin.source.expression == "(x - x.mean()) / x.std()"


def test_dropout_repeats_after_a_fetch_that_drew_numbers():
    seen, source = [], noisy([(torch.zeros(64), None)] * 9)
    note = seen.append

    def step():
        kept = F.dropout(torch.ones(64) + next(source)[0])
        note(kept.tolist())
        return kept.log()

    diagnosis = failure(step, call=1).diagnosis
    assert seen[0][diagnosis.origin.index[0]] == 0
    assert seen[0].index(0) == diagnosis.origin.index[0]


def from_a_file(data, folder):
    path = folder / "batches.npy"
    with path.open("wb") as file:
        for x, y in data:
            np.save(file, torch.cat([x, y], 1).numpy())
    file = path.open("rb")
    return lambda: torch.from_numpy(np.load(file)).split(3, 1), file


def in_a_loop(data, _folder):
    source = iter(data)

    def fetch():
        for batch in source:
            return batch
        return None

    return fetch, None


def by_an_outside_counter(data, _folder):
    count = iter(range(len(data))).__next__
    return lambda: data[count()], None


def from_a_buffer_that_is_used_again(data, _folder):
    buffer, source = np.zeros((6, 4), np.float32), iter(data).__next__

    def fetch():
        rows = torch.cat(source(), 1).numpy()
        buffer[: len(rows)] = rows
        return torch.from_numpy(buffer[: len(rows)]).split(3, 1)

    return fetch, None


UNSEEN = [
    from_a_file,
    in_a_loop,
    by_an_outside_counter,
    from_a_buffer_that_is_used_again,
    lambda data, _folder: (iter(data).__next__, None),
]


@pytest.mark.parametrize("make", UNSEEN)
def test_other_data_is_fed_in_again_and_another_batchs_failure_is_not_passed_off(make, tmp_path):
    data, trainer = batches(), Trainer()
    (fetch, file), before = make(data, tmp_path), copy.deepcopy(data)

    def step():
        x, y = fetch()
        return trainer.train(x, y)

    error = failure(step)
    assert_blames_the_division(error)
    assert "the step took in other data, so it was given this call's" in str(error)
    torch.testing.assert_close(data, before, rtol=0, atol=0, equal_nan=True)
    if file:
        file.close()


def test_a_replay_buffer_beside_an_argument():
    trainer, memory, chance = Trainer(), collections.deque(), random.SystemRandom()

    def step(row):
        memory.append(row)
        if len(memory) < BAD_CALL - 2:
            return None
        x = torch.stack(
            [*chance.sample(list(memory)[:5], 2), memory[-1], chance.choice(list(memory)[:5])]
        )
        return trainer.train(x, torch.rand(4, 1))

    step = gl.watch(step)
    for _ in range(BAD_CALL + 5):
        step(1 + torch.rand(3))
    with pytest.raises(gl.NonFiniteError) as caught:
        step(torch.zeros(3))
    assert_blames_the_division(caught.value)


def test_a_number_from_outside_is_fed_in_again():
    layer, rewards = nn.Linear(2, 1), iter([1.0, 0.0, *range(1, 30)]).__next__

    def step():
        reward = rewards()
        return layer(torch.tensor([1.0, 2.0])).sum() / reward

    diagnosis = failure(step, call=2).diagnosis
    assert diagnosis.causes == ["division-by-zero"]


def test_a_second_run_that_goes_another_way_on_other_data_is_refused():
    layer = nn.Linear(2, 1)
    episodes = iter([[[1.0, 1.0], [-1.0, 1.0]], [[math.nan, 2.0]]]).__next__

    def step():
        return sum(layer(torch.tensor(row).log()) for row in episodes())

    error = failure(step, call=1)
    assert error.diagnosis is None and "went another way" in str(error)


def test_a_look_tries_its_fixes_on_its_own_batch():
    data, trainer = batches(), Trainer()
    source = iter(data[BAD_CALL - 1 :])
    diagnosis = gl.explain(gl.watch(lambda _: trainer.train(*next(source))), 0)
    assert any(fix.verified for fix in diagnosis.fixes)
    assert next(source)[0] is data[BAD_CALL][0]


@pytest.mark.parametrize("fetch", [lambda s: next(s), lambda s: s.__next__()], ids=["seen", "not"])
def test_a_healthy_run_keeps_its_bits_and_leaves_no_hook(fetch):
    def run(wrap):
        trainer, source = Trainer(), noisy(batches(BAD_CALL - 1))
        step = wrap(lambda: trainer.train(*fetch(source)))
        return [step().item() for _ in range(BAD_CALL - 1)]

    call = nn.Module.__call__
    assert run(gl.watch) == run(lambda step: step)
    assert nn.Module.__call__ is call and not torch._C._len_torch_function_stack()


def test_a_step_whose_data_is_given_soon_runs_with_no_mode():
    modes, trainer, (x, y) = [], Trainer(), batches(1)[0]
    source = iter([(x, y)] * 9)

    def train(x, y):
        modes.append(torch._C._len_torch_function_stack())
        return trainer.train(x, y)

    steps = [(train, x, y), (lambda: train(x, y),), (lambda: train(*next(source)),)]
    for step, *args in steps:
        step = gl.watch(step, every=100)
        for _ in range(4):
            step(*args)
        assert modes[-2:] == [0, 0]


def test_an_array_from_numpy_is_data_with_the_users_name_and_no_literal():
    def step(array):
        rows = torch.from_numpy(array)
        return Unit()(rows)

    error = failure(step, np.float32([[1, 1], [1, 1], [0, 0]]), call=1)
    assert "row 2 of rows is all 0" in error.diagnosis.headline
    assert any(fix.verified for fix in error.diagnosis.fixes)


def test_the_last_batch_in_a_deque():
    source, trainer = collections.deque(batches(BAD_CALL)), Trainer()
    assert_blames_the_division(failure(lambda: trainer.train(*source.popleft())))
    assert not source


def test_data_that_a_module_fetches_unseen_is_not_passed_off():
    class Fetching(nn.Module):
        fetch = iter([-torch.ones(2), *(torch.tensor([math.nan, n]) for n in range(9))]).__next__

        def forward(self):
            return self.fetch().log()

    error = failure(Fetching(), call=1)
    assert error.diagnosis is None and "each run takes in other data" in str(error)


@pytest.mark.parametrize("compiled", ["module", "function"])
def test_under_torch_compile_another_batchs_failure_is_not_passed_off(compiled):
    trainer, fetch, graphs = Trainer(), iter(batches()).__next__, []
    model = trainer.model
    target = model if compiled == "module" else lambda x: model(x)
    note = graphs.append
    trainer.model = torch.compile(target, backend=lambda graph, _: note(1) or graph, dynamic=True)
    trainer.model.parameters = model.parameters
    error = failure(lambda: trainer.train(*fetch()))
    if compiled == "module":
        assert_blames_the_division(error)
    else:
        assert error.diagnosis is None and "each run takes in other data" in str(error)
    assert len(graphs) == 1
