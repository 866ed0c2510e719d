"""What it costs to diagnose a jitted JAX training step under `gl.watch`, in healthy steps.

    python -m benchmarks.diagnosis_jax [--models gpt2 llama resnet] [--faults forward ...]
                                       [--depth] [--show]

Each model has random weights, trains with AdamW, donates its state, and has a small faulty layer
halfway up. The time is CPU time, from the failing call to a diagnosis whose fixes have been tried,
less that of the call. Memory is the peak above that of the bare process, less the watch's one copy
of the state. Each row has a process of its own, and counts only if the diagnosis has the right
line and a verified fix. It runs on Linux, on the CPU.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import re
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import graphloupe as gl
from benchmarks import jax_models
from benchmarks.diagnosis_report import DEEP, SHALLOW, Row, print_depth, print_row
from graphloupe.frameworks.jax.trace.spares import return_freed_memory

MODELS, FAULTS = ("gpt2", "llama", "resnet"), ("forward", "backward", "update")


def peak_bytes() -> int:
    """The process's peak memory since this was last asked."""
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    Path("/proc/self/clear_refs").write_text("5")
    return int(kilobytes) * 1024


def measure(name: str, fault: str, sizes: dict[str, int]) -> Row:
    gl.explain(gl.watch(lambda x: jnp.sqrt(x).sum()), -jnp.ones(1))  # Loads the code of diagnosis.
    bare = peak_bytes()
    model = getattr(jax_models, name)(**sizes)
    function = jax_models.training(model, "" if fault == "update" else fault)[0]
    healthy = jax.jit(function, donate_argnums=(0, 1))
    function, (params, state, batch, keep) = jax_models.training(model, fault)
    step = jax.jit(function, donate_argnums=(0, 1)) if fault == "update" else healthy
    start = time.process_time()
    step.lower(params, state, batch, keep).compile()
    compile = time.process_time() - start
    # The watch compiles its own check on its first call, which is as a rule long before a failure.
    params, state, _ = gl.watch(healthy)(params, state, batch, keep)
    gc.collect()
    return_freed_memory()
    peak_bytes()
    start = time.process_time()
    for _ in range(2):
        params, state, _ = jax.block_until_ready(healthy(params, state, batch, keep))
    seconds, healthy_bytes = (time.process_time() - start) / 2, peak_bytes() - bare
    copy = sum(each.nbytes for each in jax.tree.leaves((params, state)))

    start = time.process_time()
    try:
        gl.watch(step)(params, state, batch, keep if fault == "update" else keep.at[-1].set(0))
    except gl.NonFiniteError as error:
        diagnosis, text = error.diagnosis, str(error)
    else:
        raise AssertionError("the step did not fail")
    spent, peak = time.process_time() - start - seconds, peak_bytes() - bare - copy
    origin = diagnosis.origin if diagnosis else None
    right = origin is not None and origin.source.text.endswith(f"# {fault}")
    right = right and origin.phase == fault and any(fix.verified for fix in diagnosis.fixes)
    return Row(seconds, spent, healthy_bytes, peak, right, text, compile)


def apart(*args: Any) -> Row:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=FAULTS)
    parser.add_argument("--depth", action="store_true", help="also compare two depths of GPT-2")
    parser.add_argument("--show", action="store_true", help="print each diagnosis")
    options = parser.parse_args()
    for name in options.models:
        for fault in options.faults:
            row = apart(name, fault, {})
            print_row(f"{name} {fault}", row, show=options.show)
    for fault in options.faults if options.depth else ():
        shallow, deep = (
            apart("gpt2", fault, {"layers": layers, "width": 128, "vocabulary": 1000})
            for layers in (SHALLOW, DEEP)
        )
        print_depth(fault, shallow, deep)


if __name__ == "__main__":
    main()
