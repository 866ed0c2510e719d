"""A watched PyTorch step under bad conditions: little memory or time, no repeat, Ctrl-C."""

import copy
import gc
import itertools
import math
import signal
import sys
import time
import warnings

import pytest

import graphloupe as gl
from graphloupe.ir import progress
from tests.support.torch_calls import torch

nn = torch.nn
GOOD, BAD = torch.ones(3, 2), torch.tensor([[1.0, 1], [0, 0], [1, 1]])


class Unit(nn.Module):
    def forward(self, x):
        return x / x.sum(1, keepdim=True)


class Run:
    """From the step's run number `start` on, `trouble` strikes after the faulty layer."""

    def __init__(self, trouble=lambda: None, start=2):
        torch.manual_seed(0)
        self.model = nn.ModuleDict({"unit": Unit(), "head": nn.Linear(2, 1)})
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.trouble, self.start, self.count = trouble, start, itertools.count(1).__next__

    def step(self, x):
        h = self.model["unit"](x)
        if self.count() >= self.start:
            self.trouble()
        loss = self.model["head"](h).sum()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def state(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()["state"]])


def failure(step, *args):
    with pytest.raises(gl.NonFiniteError) as caught:
        step(*args)
    return caught.value


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def exhaust_memory(*_):
    torch.ones(1 << 60, dtype=torch.uint8)


def test_memory_that_runs_out_in_the_second_run_still_leaves_the_op_and_its_module():
    run = Run(exhaust_memory)
    before, error = run.state(), failure(gl.watch(run.step), BAD)
    assert error.diagnosis.origin.source.expression == "x / x.sum(1, keepdim=True)"
    assert "in unit" in error.diagnosis.headline
    assert "The evidence ends at ones, in the forward pass, where memory ran out." in str(error)
    assert not any(fix.verified for fix in error.diagnosis.fixes)
    assert_identical(run.state(), before)


def test_memory_that_runs_out_for_values_still_leaves_the_op_and_its_module(monkeypatch):
    from graphloupe.frameworks.torch.trace.recipes import OpCall

    error = failure(gl.watch(Run().step), BAD)
    monkeypatch.setattr(OpCall, "run", exhaust_memory)
    assert error.diagnosis.origin.node.label == "div"
    assert "unit" in error.diagnosis.headline and "memory ran out" in str(error)


def test_time_that_is_up_still_leaves_the_op_and_its_module(monkeypatch):
    late, real = [0.0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + late[0])
    run = Run(lambda: late.insert(0, late[0] + 100))
    before, error = run.state(), failure(gl.watch(run.step, timeout=50), BAD)
    assert error.diagnosis.origin.source.expression == "x / x.sum(1, keepdim=True)"
    assert "time was up after 50 s" in str(error) and "in unit" in error.diagnosis.headline
    assert_identical(run.state(), before)


def test_a_run_that_ends_early_does_not_blame_a_mask():
    count = itertools.count(1).__next__

    def fn(x):
        masked = x.masked_fill(x > 0, -math.inf) * 2
        if count() > 1:
            exhaust_memory()
        return masked.exp() / 0

    error = failure(gl.watch(fn), GOOD)
    assert error.diagnosis is None and "finite as far as it got" in str(error)


def test_memory_that_runs_out_once_before_the_fault_does_not_end_the_search():
    count = itertools.count(1).__next__

    def fn(x):
        if count() == 2:
            exhaust_memory()
        return Unit()(x)

    assert failure(gl.watch(fn), BAD).diagnosis.causes == ["division-by-zero"]


def test_memory_that_runs_out_while_a_value_is_searched_leaves_the_op(monkeypatch):
    error = failure(gl.watch(Run().step), BAD)
    monkeypatch.setattr(torch.Tensor, "nonzero", exhaust_memory)
    assert "in unit" in error.diagnosis.headline and "memory ran out" in str(error)


def test_a_look_that_ends_early_is_not_called_finite():
    with pytest.raises(gl.UnavailableError, match="memory ran out"):
        gl.explain(gl.watch(Run(exhaust_memory, start=1).step), GOOD)


@pytest.mark.parametrize("timeout", [0, -1, "long", math.nan])
def test_a_timeout_must_be_a_positive_number(timeout):
    with pytest.raises(gl.OptionError, match="timeout cannot be"):
        gl.watch(abs, timeout=timeout)


@pytest.mark.parametrize("start", [3, 4], ids=["while tracing", "while trying a fix"])
def test_ctrl_c_leaves_the_model_and_its_code_as_they_were(start):
    run = Run(lambda: signal.raise_signal(signal.SIGINT), start)
    step, code = gl.watch(run.step), Unit.forward.__code__
    step(GOOD)
    before = run.state()
    with pytest.raises(KeyboardInterrupt):
        failure(step, BAD).diagnosis  # noqa: B018
    assert_identical(run.state(), before)
    assert Unit.forward.__code__ is code and torch.is_grad_enabled()
    run.trouble = lambda: None
    assert step(GOOD).isfinite()


def test_progress_shows_only_once_it_takes_long(monkeypatch, capsys):
    monkeypatch.delenv("GRAPHLOUPE_PROGRESS", raising=False)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1000)
    failure(gl.watch(Run().step), BAD)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e-9)
    failure(gl.watch(Run().step), BAD)
    assert "Tracing step: " in capsys.readouterr().err


def test_progress_shows_in_each_phase_of_a_diagnosis_once_three_seconds_have_passed(
    monkeypatch, capsys
):
    import tqdm.std

    monkeypatch.delenv("GRAPHLOUPE_PROGRESS", raising=False)
    clock = itertools.count().__next__
    for second, shown in ((0, False), (1, True)):
        error = failure(gl.watch(Run().step, timeout=1e9), BAD)
        capsys.readouterr()
        with monkeypatch.context() as patch:
            for holder, name in ((tqdm.std, "time"), (time, "monotonic")):
                patch.setattr(holder, name, lambda second=second: 1e7 + second * clock())
            assert error.diagnosis.fixes[0].verified
        text = capsys.readouterr().err
        assert ("Diagnosing step: following the values" in text) == shown
        assert ("Trying a fix on step: " in text) == shown
        assert not text.rpartition("s)")[2].strip()


def assert_untried(error, why):
    """The cause stands, and its fix is neither called verified nor called a failure."""
    diagnosis = error.diagnosis
    assert diagnosis.causes == ["division-by-zero"] and "in unit" in diagnosis.headline
    assert not any(fix.verified for fix in diagnosis.fixes) and "none worked" not in str(error)
    assert f"could not be tried: {why}" in str(error)


def test_memory_that_runs_out_in_a_trial_leaves_the_cause_and_an_untried_fix():
    run = Run(exhaust_memory, start=3)
    before, error = run.state(), failure(gl.watch(run.step), BAD)
    assert_untried(error, "memory ran out")
    assert_identical(run.state(), before)


def test_time_that_is_up_in_a_trial_leaves_the_cause_and_an_untried_fix(monkeypatch):
    late, real = [0.0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + late[0])
    run = Run(lambda: late.insert(0, late[0] + 100), start=3)
    before, error = run.state(), failure(gl.watch(run.step, timeout=50), BAD)
    assert_untried(error, "time was up after 50 s")
    assert_identical(run.state(), before)


def test_time_that_is_up_among_the_values_still_leaves_the_op_and_its_module(monkeypatch):
    error, clock = failure(gl.watch(Run().step, timeout=50), BAD), itertools.count(0, 20).__next__
    monkeypatch.setattr(time, "monotonic", clock)
    assert error.diagnosis.origin.node.label == "div" and not error.diagnosis.causes
    assert "in unit" in error.diagnosis.headline and "time was up after 50 s" in str(error)


@pytest.mark.parametrize("where", ["measure", "copied", "Snapshot"])
def test_memory_that_runs_out_anywhere_in_our_own_work_loses_nothing(where, monkeypatch):
    from graphloupe.frameworks.torch.trace import dataflow, rehearsal, values

    holder = {"measure": values, "copied": dataflow, "Snapshot": rehearsal}[where]
    real, named = getattr(holder, where), 0
    for at in range(1, 60, 1 if where == "Snapshot" else 5):
        run, count = Run(), itertools.count(1).__next__
        step = gl.watch(run.step)
        step(GOOD)
        before = run.state()

        def scarce(*args, at=at, count=count, **options):
            return exhaust_memory() if count() == at else real(*args, **options)

        with monkeypatch.context() as patch:
            patch.setattr(holder, where, scarce)
            text = str(error := failure(step, BAD))
        assert_identical(run.state(), before)
        assert "RuntimeError" not in text and "alloc_cpu" not in text
        if error.diagnosis is None:
            assert "memory ran out" in text
        else:
            named += 1
            assert "in unit" in error.diagnosis.headline
        if count() <= at:
            break
    assert named


def hooks():
    """All that an examination changes for a while."""
    from torch.nn.modules import module
    from torch.optim import optimizer

    return [
        (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        (torch.is_grad_enabled(), str(torch._C._dispatch_tls_local_exclude_set())),
        (len(module._global_forward_hooks), len(module._global_forward_pre_hooks)),
        (len(optimizer._global_optimizer_pre_hooks), len(optimizer._global_optimizer_post_hooks)),
        (nn.Module.__call__, torch.autograd.backward, torch.autograd.grad, Unit.forward.__code__),
        (sys.stdout, sys.getprofile(), signal.getsignal(signal.SIGINT), gc.get_threshold()),
        (len(warnings.filters), torch._dynamo.eval_frame._stance.stance, "next" in globals()),
    ]


def interrupted(place):
    """Press Ctrl-C as this block begins or ends, and give the first of each kind of block."""
    run, source, seen, turns = Run(), iter([GOOD, BAD]), {}, itertools.count(1).__next__
    step = gl.watch(lambda: run.step(next(source)))
    step()
    before, world, armed = run.state(), hooks(), False

    def press(frame, _event, _argument):
        nonlocal armed
        armed |= frame.f_code.co_name == "_fail"
        if armed and frame.f_code.co_name in ("__enter__", "__exit__"):
            seen.setdefault((frame.f_back.f_code, frame.f_back.f_lasti), turn := turns())
            if turn == place:
                signal.raise_signal(signal.SIGINT)

    tracer = sys.gettrace()
    with pytest.raises(KeyboardInterrupt if place else gl.NonFiniteError):
        try:
            sys.settrace(press)
            step()
        except gl.NonFiniteError as error:
            str(error)
            raise
        finally:
            sys.settrace(tracer)
    assert hooks() == world, place
    assert_identical(run.state(), before)
    return list(seen.values())


@pytest.mark.slow
def test_ctrl_c_as_any_block_begins_or_ends_leaves_no_hook_behind():
    interrupted(None)
    places = interrupted(None)
    assert len(places) > 50
    for place in places:
        interrupted(place)


def test_a_trial_takes_back_what_only_the_mended_call_writes():
    run, hidden = Run(), iter([torch.zeros(2)] * 9).__next__
    total = hidden()

    def step(x):
        loss = run.step(x)
        if loss.isfinite():
            hidden().add_(1)
        return loss

    assert failure(gl.watch(step), BAD).diagnosis.fixes[0].verified
    assert total.tolist() == [0, 0]


def test_a_fix_that_works_is_not_traced(monkeypatch):
    from graphloupe.frameworks.torch.trace.traced_run import TracedRun

    error = failure(gl.watch(Run().step), BAD)
    monkeypatch.setattr(TracedRun, "trace", exhaust_memory)
    assert error.diagnosis.fixes[0].verified


def test_a_fix_that_spoils_something_else_is_not_verified():
    run, spare = Run(), torch.zeros(())

    def step(x):
        loss = run.step(x)
        if loss.isfinite():
            spare.log_()
        return loss

    fixes = failure(gl.watch(step), BAD).diagnosis.fixes
    assert fixes and all("log" in fix.text for fix in fixes if fix.verified)


def test_garbage_that_does_not_repeat_is_traced_to_the_memory_that_nothing_wrote():
    garbage = itertools.chain([math.nan, 0.0], itertools.repeat(None)).__next__

    class Padded(nn.Module):
        def forward(self, x):
            out = torch.empty(3)
            if (left := garbage()) is not None:
                out.numpy()[:] = left  # This stands for what the allocator left there.
            out[:2] = x
            return out.sin()

    model = nn.Sequential(Padded())
    text = str(failure(gl.watch(model), torch.ones(2)))
    assert "cause is unknown" in text and "sin in 0 reads memory that nothing has written" in text
    assert "out = torch.empty(3)" in text


def test_a_diagnosis_asked_for_later_has_the_calls_state_and_autocast(capsys):
    layer = nn.Linear(2, 2)

    def fn(x):
        print("ran")
        return layer(x)

    step = gl.watch(fn)
    with torch.autocast("cpu", torch.float16):
        step(torch.ones(1, 2))
        error = failure(step, torch.tensor([[1e5, 1.0]]))
    nn.init.constant_(layer.weight, math.nan)
    assert error.diagnosis.causes == ["overflow"]
    assert any(fix.verified for fix in error.diagnosis.fixes)
    assert layer.weight.isnan().all() and not torch.is_autocast_enabled("cpu")
    assert capsys.readouterr().out == "ran\n" * 3  # Twice for the bad call, and not for its fixes.


def test_a_large_copy_is_used_again_once_its_failure_has_been_explained(monkeypatch):
    from graphloupe.frameworks.torch.monitor import copies
    from graphloupe.frameworks.torch.trace import rehearsal

    monkeypatch.setattr(rehearsal, "MEMORY_BUDGET", 0)
    step = gl.watch(Run().step)
    step(GOOD), step(GOOD)
    error = failure(step, BAD)
    made, real = [], copies._buffer_for
    monkeypatch.setattr(copies, "_buffer_for", lambda memory: made.append(memory) or real(memory))
    step(GOOD)
    assert not [each for each in made if each.shape == (1, 2)]
    assert error.diagnosis.causes == ["division-by-zero"]
    assert any(fix.verified for fix in error.diagnosis.fixes)
    trace = step.recording.subject.snapshot()
    with pytest.raises(gl.UnavailableError, match="has changed since this call"):
        trace.value(next(node.id for node in trace.graph if node.name == "head.weight"))


def test_a_nan_that_passes_through_python_is_followed():
    def fn(x):
        scale = x.sum().sqrt().item()
        return x * scale

    diagnosis = failure(gl.watch(fn), -torch.ones(2)).diagnosis
    assert (diagnosis.causes, diagnosis.origin.source.expression) == (["domain"], "x.sum().sqrt()")
    diagnosis = failure(gl.watch(lambda x, rate: x - rate * x), GOOD, math.nan).diagnosis
    assert (diagnosis.causes, diagnosis.origin.node.name) == (["bad-input"], "rate")


def test_a_nan_written_through_numpy_is_never_called_finite():
    kept = torch.zeros(2)
    view = kept.numpy()

    def fn(x):
        view[0] = math.nan
        return x + kept.numel()

    assert "kept" in gl.explain(gl.watch(fn), GOOD).headline
    assert kept.isfinite().all()


def test_an_element_of_a_watched_call_is_traced_by_name_or_id():
    step = gl.watch(Run().step)
    failure(step, BAD)
    [quotient] = (
        node for node in step.recording.graph() if node.scope == "unit" and node.label == "div"
    )
    assert gl.trace_element(step, quotient.id, (1, 0)).causes == ["division-by-zero"]
    assert gl.trace_element(step, "loss", ()).origin.index == (1, 0)
    with pytest.raises(gl.NodeError, match="loss"):
        gl.trace_element(step, "los", ())
    assert "addmm" in str(gl.pprint(step)) and "foreign" not in str(gl.pprint(step))


@pytest.mark.slow
def test_a_step_that_fails_only_when_compiled_is_blamed_on_the_rewrite():
    angle = torch.compile(lambda u: torch.acos((u * u).sum(-1)))
    u, calls = torch.tensor([[0.5, 0.8662], [1.0, 0.0]]).half(), torch.zeros(())

    def fn(u):
        calls.add_(1)
        return angle(u)

    step = gl.watch(fn)
    assert failure(step, u).diagnosis.causes == ["rewrite"]
    assert gl.explain(step, u).causes == ["rewrite"]
    assert gl.explain(step, u / 2) is None
    assert calls == 0

    batches = iter([2 * u, *[u / 2] * 9])
    assert failure(gl.watch(lambda: angle(next(batches)))).diagnosis.causes == ["domain"]
