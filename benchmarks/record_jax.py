"""What `gl.record_jax` and `gl.record_onnx` cost, as a ratio to the plain compile.

    python -m benchmarks.record_jax [--layers 6] [--rounds 3] [--onnx model.onnx] [--bisect]

For JAX that is tracing, lowering and compiling a GPT-2 training step with `jax.jit`. For ONNX it is
making a session and running it once, on inputs of ones. The rivals take turns, and each figure is
a median of this process's own CPU time.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import graphloupe as gl

TARGET = 1.3
WIDTH, VOCABULARY = 256, 4096


def jax_rivals(layers: int) -> list[Callable[[], Any]]:
    import jax

    from benchmarks import jax_models

    step, args = jax_models.training(jax_models.gpt2(layers, WIDTH, VOCABULARY))

    def afresh(compile: Callable[[], Any]) -> Any:
        jax.clear_caches()
        return compile()

    return [
        lambda: afresh(lambda: jax.jit(step).lower(*args).compile()),
        lambda: afresh(lambda: gl.record_jax(step, *args)),
    ]


def onnx_rivals(path: str) -> list[Callable[[], Any]]:
    import onnxruntime

    def session() -> Any:
        return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def ones(declared: Any) -> Any:
        shape = [size if isinstance(size, int) else 8 for size in declared.shape]
        return np.ones(shape, "int64" if "int64" in declared.type else "float32")

    feeds = {each.name: ones(each) for each in session().get_inputs()}
    return [lambda: session().run(None, feeds), lambda: gl.record_onnx(path, **feeds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--onnx")
    parser.add_argument("--bisect", action="store_true")
    options = parser.parse_args()
    rivals = onnx_rivals(options.onnx) if options.onnx else jax_rivals(options.layers)
    seconds: list[list[float]] = [[], []]
    for _ in range(options.rounds):
        for rival, own in zip(rivals, seconds, strict=True):
            start = time.process_time()
            recording = rival()
            own.append(time.process_time() - start)
    plain, recorded = map(statistics.median, seconds)
    ratio = recorded / plain
    print("| Plain | Recorded | Ratio | Target | Passes | Rewrites |\n|---|---|---|---|---|---|")
    print(
        f"| {plain:.2f} s | {recorded:.2f} s | {ratio:.2f}× | ≤ {TARGET}×"
        f"{', missed' * (ratio > TARGET)} | {len(recording.passes)} | {len(recording.steps):,} |"
    )
    if options.bisect:
        start = time.process_time()
        print(f"gl.bisect gave {gl.bisect(recording)}, in {time.process_time() - start:.1f} s")


if __name__ == "__main__":
    main()
