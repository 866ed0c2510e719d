"""JAX fixes its number of devices as it starts, so these tests have a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.frameworks import framework

framework("jax")
framework("optax")


@pytest.mark.slow
def test_steps_on_four_devices():
    tests = Path(__file__).with_name("on_four_devices.py")
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(tests)]
    done = subprocess.run(command, env=os.environ | devices, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
