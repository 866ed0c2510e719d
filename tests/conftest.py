import functools
import re
import signal
import sys
import threading

import pytest

from graphloupe.backends import cpu, cuda
from graphloupe.frameworks.common import authorship
from tests.support.tools import require

pytest_plugins = ["tests.support.cubins"]

DEVICES = ("numpy", "cpu", "cuda-sim", "cuda")


def pytest_configure():
    """Tests press Ctrl-C, which a shell tells its background jobs to ignore."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    """Run each test that takes `device` on every device, unless it names its own."""
    own = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "device" in metafunc.fixturenames and not any("device" in names for names in own):
        marks = {"cuda": [pytest.mark.gpu]}
        if getattr(metafunc.module, "SIMULATOR_IS_SLOW", False):
            marks["cuda-sim"] = [pytest.mark.slow]
        devices = [pytest.param(name, marks=marks.get(name, [])) for name in DEVICES]
        metafunc.parametrize("device", devices, indirect=True)


@pytest.fixture
def device(request):
    name = request.param
    if name == "cpu":
        require(cpu.missing() is None, cpu.missing())
    if name == "cuda-sim":
        found = cuda.availability(name)
        require(found.usable, found.reason)
    return name


@functools.cache
def _no_gpu():
    found = cuda.availability()
    return None if found.usable else f"no usable GPU: {found.reason}"


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` must run on a bare GPU machine, which lacks what the other modules import."""
    if config.getoption("markexpr") != "gpu" or not collection_path.match("test_*.py"):
        return None
    uses_gpu = r"def test_\w*\([^)]*\bdevice\b|mark\.gpu"
    return None if re.search(uses_gpu, collection_path.read_text("utf-8")) else True


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """With `-m gpu`, a module that needs some other package is skipped rather than an error."""
    report = yield
    pattern = r"No module named '(?!graphloupe|tests)(\w+)"
    missing = report.failed and re.search(pattern, str(report.longrepr))
    if missing and collector.config.getoption("markexpr") == "gpu":
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 0, f"Skipped: it needs {missing[1]}")
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _no_gpu():
        pytest.skip(_no_gpu())


@pytest.fixture(autouse=True)
def _distributions_check_their_arguments():
    """The first use of `torch.compile` turns these checks off for the whole process."""
    if torch := sys.modules.get("torch"):
        torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(autouse=True)
def _earlier_threads_are_no_company():
    """A watch rewinds less beside other threads, and a library's may outlive its test."""
    strays, company = set(threading.enumerate()), vars(authorship)["_company"]

    def without_strays():
        ids = {thread.ident for thread in threading.enumerate() if thread in strays}
        ids.discard(threading.main_thread().ident)
        return {id: target for id, target in company().items() if id not in ids}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(authorship, "_company", without_strays)
        yield
