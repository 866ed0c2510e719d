"""`graphloupe run`, in real processes."""

import signal
import subprocess
import sys

import pytest

TRAINING = """\
import sys
assert "torch" not in sys.modules
import torch
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for value in (1.0, -1.0, 1.0):
    model(torch.tensor([value])).log().backward()
    optimizer.step()
    optimizer.zero_grad()
print("weight", round(model.weight.item(), 2))
"""


def start(folder, text, *arguments):
    (folder / "train.py").write_text(text)
    command = [sys.executable, "-m", "graphloupe", "run", *arguments]
    return subprocess.Popen(command, cwd=folder, text=True, stdout=-1, stderr=-1)


def run(folder, text, *arguments):
    with start(folder, text, *arguments) as process:
        return (*process.communicate(timeout=200), process.returncode)


@pytest.fixture(autouse=True)
def needs_torch():
    pytest.importorskip("torch")


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_the_script_gets_its_own_arguments_and_gives_its_own_status(tmp_path, target):
    text = "import sys; print(__name__, sys.argv[1:]); sys.exit(7)"
    own = ["--action", "mine", "-m", "--", "-h"]
    assert run(tmp_path, text, *target, *own) == (f"__main__ {own}\n", "", 7)


def test_an_error_shows_the_scripts_frames_alone(tmp_path):
    _, errors, status = run(tmp_path, "1 / 0", "train.py")
    assert status == 1 and errors.count("File ") == 1 and "ZeroDivisionError" in errors


def test_a_script_that_trains_nothing_is_not_passed_in_silence(tmp_path):
    _, errors, status = run(tmp_path, "pass", "train.py")
    assert status == 0 and "nothing was checked" in errors


def test_a_missing_script_is_refused(tmp_path):
    _, errors, status = run(tmp_path, "", "other.py")
    assert status == 2 and "no file other.py" in errors


@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, -2), (signal.SIGTERM, 5)])
def test_signals_reach_the_script(tmp_path, number, status):
    text = (
        "import signal, sys, time\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))\n"
        "print(flush=True); time.sleep(60)"
    )
    with start(tmp_path, text, "train.py") as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == status


@pytest.mark.slow
def test_a_failure_is_explained_reported_and_exits_with_1(tmp_path):
    printed, errors, status = run(tmp_path, TRAINING, "train.py")
    assert (printed, status) == ("", 1)
    assert "train.py, line 8" in errors and "on call 2" in errors and "Traceback" not in errors
    assert (tmp_path / "graphloupe-reports" / "call-2.html").exists()


@pytest.mark.slow
def test_skipping_lets_the_script_finish(tmp_path):
    printed, errors, status = run(
        tmp_path, TRAINING, "--action", "skip", "--report", "out", "train.py"
    )
    assert (printed, status) == ("weight 0.79\n", 0)
    assert "dropped" in errors and (tmp_path / "out" / "call-2.html").exists()


@pytest.mark.slow
def test_a_last_update_by_hand_that_spoils_the_model_is_told(tmp_path):
    text = TRAINING.replace("-1.0, ", "") + "model.weight.data.mul_(0).div_(0)\n"
    _, errors, status = run(tmp_path, text, "train.py")
    assert status == 0 and "the model is not finite" in errors and "train.py, line 12" in errors
