"""What it costs to diagnose a real PyTorch model under `gl.watch`, in healthy steps of that model.

    python -m benchmarks.diagnosis_torch [--models gpt2 llama resnet narrow] [--faults forward ...]
                                         [--depth] [--device cuda] [--show] [--profile]

Each model has random weights, trains with AdamW, and has a small faulty layer halfway up. The
time runs from the end of the failing call to a diagnosis whose fixes have been tried. Memory is
the peak above that of the bare process, less the watch's one copy of the state. Each row has a
process of its own, and counts only if the diagnosis has the right line and a verified fix.
The narrow model computes next to nothing, so it shows what Python costs, as a card would.
"""

from __future__ import annotations

import argparse
import cProfile
import multiprocessing
import pstats
import queue
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import graphloupe as gl
from benchmarks.diagnosis_report import DEEP, SHALLOW, Row, print_depth, print_row

TOKENS, IMAGES = (2, 256), (8, 3, 224, 224)
LINES = {"forward": "# forward", "backward": "# backward", "update": "# update"}


class Faulty(torch.nn.Module):
    """Follows a layer. Once `keep` silences the last sample, it goes wrong in the chosen pass."""

    def __init__(self, layer: torch.nn.Module, fault: str) -> None:
        super().__init__()
        self.layer, self.fault = layer, fault
        self.gains = torch.nn.Parameter(torch.ones(2))  # The second never gets a gradient.
        self.register_buffer("keep", torch.ones(()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.layer(x) * self.gains[0]
        h = torch.cat([h[:-1], h[-1:] * self.keep])
        power = h.square().mean(-1, keepdim=True)
        if self.fault == "forward":
            return h * (power / power.mean(1, keepdim=True))  # forward
        if self.fault == "backward":
            return h + torch.sqrt(power)  # backward
        return h


def gpt2(fault: str, **sizes: int) -> tuple[Any, Faulty, dict[str, Any]]:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes))
    block = model.transformer.h[model.config.n_layer // 2]
    block.mlp = Faulty(block.mlp, fault)
    ids = torch.randint(model.config.vocab_size, TOKENS)
    return model, block.mlp, {"input_ids": ids, "labels": ids}


def narrow(fault: str) -> tuple[Any, Faulty, dict[str, Any]]:
    model, faulty, batch = gpt2(fault, n_embd=32, n_head=4, vocab_size=200)
    return model, faulty, {key: ids[:, :16].contiguous() for key, ids in batch.items()}


def llama(fault: str) -> tuple[Any, Faulty, dict[str, Any]]:
    config = transformers.LlamaConfig(
        vocab_size=16_000,
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=12,
        num_attention_heads=12,
        num_key_value_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    block = model.model.layers[6]
    block.mlp = Faulty(block.mlp, fault)
    ids = torch.randint(config.vocab_size, TOKENS)
    return model, block.mlp, {"input_ids": ids, "labels": ids}


def resnet(fault: str) -> tuple[Any, Faulty, dict[str, Any]]:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    layer = model.resnet.encoder.stages[2].layers[1].layer[1]
    layer.convolution = Faulty(layer.convolution, fault)
    batch = {"pixel_values": torch.randn(IMAGES), "labels": torch.arange(IMAGES[0])}
    return model, layer.convolution, batch


MODELS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (gpt2, llama, resnet, narrow)
}


class Meter:
    """Time and peak memory, on a card or of this process. The CPU's time is this process's own."""

    def __init__(self, device: str) -> None:
        self._on_card = device != "cpu"
        self._bare = 0
        self.reset()
        self._bare = self.peak()

    def now(self) -> float:
        if not self._on_card:
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def note_end(self) -> None:
        """Note that a step has ended. A queue is none of the state that the watch rolls back."""
        self._ends.put(self.now())

    def since_first_end(self) -> float:
        return self.now() - self._ends.get_nowait()

    def reset(self) -> None:
        self._ends: queue.SimpleQueue[float] = queue.SimpleQueue()
        if self._on_card:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> int:
        if self._on_card:
            return torch.cuda.max_memory_allocated() - self._bare
        kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        return int(kilobytes) * 1024 - self._bare


def measure(
    name: str, fault: str, device: str, sizes: dict[str, int], profile: bool = False
) -> Row:
    transformers.logging.set_verbosity_error()
    _warm_up()
    meter = Meter(device)
    torch.manual_seed(0)
    model, faulty, batch = MODELS[name](fault, **sizes)
    model.to(device)
    batch = {key: tensor.to(device) for key, tensor in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(batch: dict[str, Any]) -> Any:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()  # update
        optimizer.zero_grad()
        meter.note_end()
        return loss.detach()

    seconds = []
    for _ in range(3):  # The first step also makes the optimizer's state.
        start = meter.now()
        step(batch)
        seconds.append(meter.now() - start)
    healthy_bytes = meter.peak()
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    copy = sum(each.nbytes for each in (*model.parameters(), *model.buffers(), *moments))

    if fault == "update":
        optimizer.param_groups[0]["eps"] = 0.0
    else:
        faulty.keep.zero_()
    meter.reset()
    if profile:
        (profiler := cProfile.Profile()).enable()
    try:
        gl.watch(step)(batch)
    except gl.NonFiniteError as error:
        diagnosis, text = error.diagnosis, str(error)
    else:
        raise AssertionError("the step did not fail")
    spent, peak = meter.since_first_end(), meter.peak() - copy
    if profile:
        pstats.Stats(profiler).sort_stats("cumulative").print_stats("graphloupe", 60)
    origin = diagnosis.origin if diagnosis else None
    right = origin is not None and origin.source.text.endswith(LINES[fault])
    right = right and origin.phase == fault and any(fix.verified for fix in diagnosis.fixes)
    return Row(statistics.mean(seconds[1:]), spent, healthy_bytes, peak, right, text)


def _warm_up() -> None:
    """Load the code of diagnosis, which is no part of any one model's cost."""
    gl.explain(gl.watch(lambda x: torch.sqrt(x).sum()), -torch.ones(1))


def apart(*args: Any) -> Row:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS)[:3])
    parser.add_argument("--faults", nargs="*", choices=LINES, default=list(LINES))
    parser.add_argument("--depth", action="store_true", help="also compare two depths of GPT-2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--show", action="store_true", help="print each diagnosis")
    parser.add_argument("--profile", action="store_true", help="print where the time goes")
    options = parser.parse_args()
    print(f"torch {torch.__version__} on {options.device}, {torch.get_num_threads()} threads")
    for name in options.models:
        for fault in options.faults:
            row = apart(name, fault, options.device, {}, options.profile)
            print_row(f"{name} {fault}", row, show=options.show)
    for fault in options.faults if options.depth else ():
        sizes = {"n_embd": 128, "n_head": 4, "vocab_size": 1000}
        shallow, deep = (
            apart("gpt2", fault, options.device, {"n_layer": layers, **sizes})
            for layers in (SHALLOW, DEEP)
        )
        print_depth(fault, shallow, deep)


if __name__ == "__main__":
    main()
