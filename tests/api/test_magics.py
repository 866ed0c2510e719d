"""The magics, in an IPython shell with no browser."""

import contextlib
import json
from pathlib import Path

import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import graphloupe as gl
from graphloupe.backends import cpu
from graphloupe.ir import events
from graphloupe.views import widget
from tests.support.tools import require

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore::graphloupe.NonFiniteWarning")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a cell, and gives its result or raises its error."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setattr(events, "latest", events.Latest())
    monkeypatch.setattr(events.failed, "listeners", events.failed.listeners)
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))

    def run_cell(cell):
        outcome = shell.run_cell(cell, store_history=True)
        outcome.raise_error()
        return outcome.result

    run_cell("""\
%load_ext graphloupe
import graphloupe as gl
x = gl.tensor("x", (2,))
f = gl.function([x], gl.log(x), device="numpy")
g = gl.function([x], gl.sqrt(x), device="numpy", watch="raise")""")
    yield run_cell
    for opened in list(widget._OPEN):
        opened.close()
    shell.restore_sys_module_state()
    shell.builtin_trap.deactivate()
    InteractiveShell.clear_instance()


@pytest.mark.parametrize("line", ["f([1, -1])", "f, [1, -1]", "f(x=[1, -1])", "f(*[[1, -1]])"])
def test_arguments_give_values_without_a_call(run, line):
    assert run(f"%explore {line}")._server.answer_health()["states"]
    assert run(f"%why {line}").causes == ["domain"]
    assert run("f.calls") == 0


@pytest.mark.parametrize("line", ["f", "f.recording", "gl.exp(x)", "{'a': f}['a']  # this one"])
def test_explore_takes_any_expression(run, line):
    assert repr(run(f"%explore {line}")).startswith("<Explorer of")


def test_why_explains_the_latest_failure(run, capsys):
    assert run("%why") is None
    assert "No watched call has failed" in capsys.readouterr().out
    run("f([0, 1])")
    with pytest.raises(gl.NonFiniteError):
        run("g([-1, 1])")
    assert run("%why").origin.op == "sqrt"
    assert run("%why f").origin.op == "log"
    assert run("%why f([1, 2])") is None
    assert "is finite" in capsys.readouterr().out


def test_why_does_not_call_a_function_finite_that_was_never_called(run, capsys):
    assert run("%why f") is None
    printed = capsys.readouterr().out
    assert "has not been called" in printed and "finite" not in printed


def test_bare_why_takes_a_later_failure_that_did_not_warn(run):
    run("h = gl.function([x], 1 / x, device='numpy'); f([0, 1]); h([0, 1]); f([-1, 1])")
    diagnosis = run("%why")
    assert (diagnosis.origin.op, diagnosis.call, diagnosis.causes) == ("log", 2, ["domain"])


def test_bare_why_says_whose_failure_it_is_and_what_ran_since(run, capsys):
    run("f([0, 1]); g([1, 1])")
    assert run("%why").origin.op == "log"
    assert "call 1 of f. Later calls, the last of them to g," in capsys.readouterr().out


def test_bare_why_goes_back_to_the_call_that_spoilt_the_state(run, capsys):
    run("s = gl.shared(0.0); h = gl.function([x], x, {s: s + gl.log(x).sum()}, device='numpy')")
    run("h([-1, 1]); f([0, 1]); h([1, 1])")
    assert run("%why").causes == ["domain"]
    assert "is call 2 of h.\nIt follows from call 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    "again", ["train = build(2)", "train = build(2); train([0, 1])", "del train"]
)
def test_bare_why_does_not_explain_a_function_that_was_replaced(run, capsys, again):
    run("build = lambda shift: gl.function([x], gl.log(x + shift), device='numpy')")
    run("train = build(0); train([0, 1])")
    run(again)
    assert run("%why") is None
    assert "an earlier train, which has since been replaced" in capsys.readouterr().out


@pytest.mark.parametrize("magic", ["why", "explore"])
@pytest.mark.parametrize(
    "line", ["f(h([1, 2]))", "h([1, 2]).sum()", "[h([1, 2])]", "h.on_device([1, 2])", "loop()"]
)
def test_no_expression_makes_a_real_call(run, magic, line):
    run("""\
s = gl.shared(0.0)
h = gl.function([x], -x, {s: s + x.sum()}, device="numpy")
def loop():
    return h([1, 2])""")
    with contextlib.suppress(UsageError):
        run(f"%{magic} {line}")
    assert run("h.calls, float(s.get_value())") == (0, 0)
    assert run("h([1, 2]); h.calls, float(s.get_value())") == (1, 3)


def test_a_function_among_the_arguments_gives_its_result(run):
    run("negate = gl.function([x], -x, device='numpy')")
    assert run("%why f(negate([-1, 2]))").origin.operands == (-2,)


TORCH_STEP = """\
import functools, torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def plain(x):
    optimizer.zero_grad()
    loss = (model(x) + x.log()).sum()
    loss.backward()
    optimizer.step()
    return loss
step = gl.watch(plain, device="numpy")
good, bad = torch.ones(1, 2), -torch.ones(1, 2)
before = model.weight.detach().clone()"""
UNTRAINED = "torch.equal(model.weight, before) and model.weight.grad is None and not step.calls"


def test_a_watched_step_is_looked_at_and_never_run(run):
    pytest.importorskip("torch")
    run(TORCH_STEP)
    for line in ("step(bad)", "step, bad", "gl.watch(plain, device='numpy')(bad)"):
        assert run(f"%why {line}").causes == ["domain"]
    assert run("%why step(good)") is None
    assert repr(run("%explore step(good)")).startswith("<Explorer of")
    assert run("%explore gl.explain(step, bad)").tab == "why"
    for line in ("f(step(good))", "step(good).item()", "functools.partial(step, good)()"):
        with pytest.raises(UsageError, match="would really run plain"):
            run(f"%why {line}")
    for magic in ("why", "explore"):
        with pytest.raises(UsageError, match="so it was not run"):
            run(f"%{magic} plain(good)")
    assert run(UNTRAINED)


def test_why_says_when_a_steps_cause_is_unknown_and_shows_no_older_failure(run, capsys):
    pytest.importorskip("torch")
    run(TORCH_STEP)
    run("""\
f([0, 1])
fails = iter([True, False, False]).__next__
fetching = gl.watch(lambda: plain(bad) if fails() else good.sum(), name="fetching")""")
    with pytest.raises(gl.NonFiniteError):
        run("fetching()")
    for line in ("%why", "%why fetching"):
        capsys.readouterr()
        assert run(line) is None
        printed = capsys.readouterr().out
        assert "cause is unknown" in printed and "Every output" not in printed
    run("fetching = gl.watch(plain)\n%why")
    assert "an earlier fetching" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("magic", "line"), [("watch", "f([1, 1])"), ("explore", "f = gl.function([x], x)")]
)
def test_a_cell_may_await(run, capsys, magic, line):
    source = run(f"%%{magic}\nimport asyncio\nawait asyncio.sleep(0)\n{line}\ngl.exp(x).source")
    assert capsys.readouterr().out.count("<Explorer of f>") == 1
    assert (source.line, source.expression) == (5, "gl.exp(x)")
    with pytest.raises(ZeroDivisionError):
        run(f"%%{magic}\nawait asyncio.sleep(0)\n1 / 0")
    assert not events.calling.listeners and not events.compiled.listeners


@pytest.mark.slow
def test_the_first_notebook_runs_on_with_its_fix_applied_by_hand(run, capsys):
    require(cpu.missing() is None, cpu.missing())
    notebook = json.loads((ROOT / "notebooks" / "01_float16_cnn.ipynb").read_text("utf-8"))
    code = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    start, network, compiling, training, why, details = code[:6]
    for cell in (start, network, compiling, training):
        run(cell)
    assert "lost-constant" in run(why).causes
    run(compiling.replace("lr=0.005", 'lr=0.005, state_dtype="float32"'))
    run(training.replace("steps=80", "steps=2"))
    capsys.readouterr()
    assert run(why) is None
    run(details)
    assert "been replaced" in (printed := capsys.readouterr().out) and "none has failed" in printed


def test_cell_explore_shows_each_new_function_with_its_own_lines(run, capsys):
    source = run("""\
%%explore
one = gl.function([x], gl.exp(x), device="numpy")

two = gl.function([x], gl.tanh(x), device="numpy")
two.recording.final.nodes[-1].source""")
    assert "<Explorer of one>\n<Explorer of two>" in capsys.readouterr().out
    assert (source.cell, source.line, source.expression) == (2, 4, "gl.tanh(x)")
    run("three = gl.function([x], x, device='numpy')")
    assert "Explorer" not in capsys.readouterr().out


def test_watch_shows_each_function_once_and_lets_errors_through(run, capsys):
    with pytest.raises(gl.NonFiniteError):
        run("%%watch\nfor value in (3, 2, -1):\n    f([1, 1])\n    g([value, 1])")
    assert capsys.readouterr().out.count("<Explorer of") == 2
    assert run("value") == -1
    assert not events.calling.listeners
    run("%%watch\npass")
    assert "called no graphloupe function" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%explore", "needs something"),
        ("%explore f(", "needs a Python expression"),
        ("%explore nothing", "'nothing' is not defined"),
        ("%explore 3", "cannot explore"),
        ("%why x", "needs a compiled function"),
        ("%%watch f\nf([1, 1])", "takes no arguments"),
        ("%%explore f\npass", "takes no arguments"),
        ("%%readlog\nOnce upon a time", "Theano"),
    ],
)
def test_usage_errors(run, cell, words):
    with pytest.raises(UsageError, match=words):
        run(cell)


@pytest.mark.parametrize("magic", ["%explore", "%%explore", "%%watch", "%why", "%%readlog"])
def test_help(run, magic):
    assert f"{magic}" in run(f"get_ipython().object_inspect_text({magic!r})").partition("Usage:")[2]


def test_rerunning_a_cell_closes_its_old_explorers(run):
    kept = run("kept = gl.explore(f)\nkept")
    made = [run("gl.explore(f)") for _ in range(20)]
    assert [each.comm is not None for each in (kept, *made)] == [True, *[False] * 19, True]
    assert run("len(f.runner.called.listeners)") == 1


def test_watch_monitors_whatever_trains_in_its_cell_and_only_there(run, capsys):
    pytest.importorskip("torch")
    run(TORCH_STEP + "\ncall = torch.nn.Module.__call__")
    with pytest.raises(gl.NonFiniteError, match="on call 2"):
        run("%%watch\nfor batch in (good, bad):\n    plain(batch)")
    assert capsys.readouterr().out.count("<Explorer of") == 1
    assert run("%why").causes == ["domain"]
    assert run("torch.nn.Module.__call__ is call and bool(plain(bad).isnan())")


def test_a_monitor_that_is_open_serves_watch_why_and_explore(run, capsys):
    pytest.importorskip("torch")
    run(TORCH_STEP + "\nmonitor = gl.monitor(model, action='skip')")
    assert run("%explore monitor").tab == "model"
    capsys.readouterr()
    with pytest.warns(gl.NonFiniteWarning):
        run("%%watch\nplain(bad)")
    assert capsys.readouterr().out.count("<Explorer of") == 1
    assert run("%why monitor").causes == ["domain"]
    assert not run("monitor.closed")
    run("monitor.close()")
