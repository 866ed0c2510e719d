"""What NVIDIA's compiler makes of the kernels: the number rules, wide loads, registers, caching."""

import importlib.util
import re

import numpy as np
import pytest

import graphloupe as gl
from graphloupe.backends.cuda.code import Code, headers
from graphloupe.backends.cuda.commands import Launch
from graphloupe.backends.cuda.kernels.translation import Translator
from graphloupe.backends.cuda.value import summary_codes
from graphloupe.backends.executor import plain_plan
from graphloupe.demo import network
from graphloupe.ir.dtypes import DTYPES
from tests.support.cubins import ARCHITECTURES, compiler, include_folder
from tests.support.tools import require


def source(function, *types):
    inputs = [gl.tensor(f"x{at}", *each) for at, each in enumerate(types)]
    [kernel] = gl.function(inputs, function(*inputs), device="cuda").kernels()
    return kernel.source


def ptx(function, *types):
    return compiler().compile(source(function, *types), 80).ptx


def test_no_two_headers_clash():
    """Any kernels may be compiled in one file, so any headers may meet."""
    includes = "".join(f'#include "{name}"\n' for name in headers())
    assert "nothing" in compiler().compile(includes + "__global__ void nothing() {}", 80).ptx


def test_every_kernel_of_the_float16_network_compiles_to_a_cubin_and_spills_nothing():
    train = network.trainer(network.build(), device="cuda")
    batch = (np.zeros((32, 3, 32, 32), "float16"), np.zeros(32, "int64"))
    plan = plain_plan(train.runner.compiled.plan(tuple(array.shape for array in batch)).graph)
    commands = [each for launch in plan.launches for each in Translator(80).commands(launch)]
    codes = [each.code for each in commands if isinstance(each, Launch)]
    cubins = compiler().cubins(codes, 80)
    assert len(cubins) > 30
    for name, path in cubins.items():
        assert path.read_bytes().startswith(b"\x7fELF")
        assert f".text.{name}\0".encode() in path.read_bytes()
    for kernel in train.kernels(*batch):
        assert kernel.nodes
        if "__global__" in kernel.source:
            assert (0 < kernel.registers <= 255, kernel.spills) == (True, 0), kernel.name
        else:
            assert "cuBLAS" in kernel.source


def test_nothing_is_contracted_flushed_approximated_or_widened():
    text = ptx(lambda x, y: gl.sqrt(x * y + x) / y * 0.1, ((64,),), ((64,),))
    arithmetic = set(
        re.findall(r"\b(?:add|mul|fma|mad|div|sqrt|rcp|rsqrt)\.[\w.]*f(?:32|64)", text)
    )
    assert arithmetic == {"add.rn.f32", "mul.rn.f32", "div.rn.f32", "sqrt.rn.f32"}


def test_aligned_operands_move_16_bytes_at_a_time_with_32_bit_indices():
    for dtype in ("float32", "float16", "float64"):
        text = ptx(lambda x, y: x * y, ((512, 1024), dtype), ((1024,), dtype))
        moves = set(re.findall(r"\b(ld|st)\.global(?:\.nc)?\.(?:v(\d)\.)?[a-z](\d+)", text))
        assert {kind for kind, _, _ in moves} == {"ld", "st"}
        assert {int(lanes or 1) * int(bits) for _, lanes, bits in moves} == {128}, dtype
    assert "uint64_t, i" not in source(lambda x: x + 1, ((2**29,),))


def test_a_tensor_beyond_32_bit_indices_gets_64_bit_ones():
    for function in (lambda x: x.T + 1, lambda x: x.sum(0), gl.argmax, lambda x: gl.cumsum(x, 1)):
        text = source(function, ((2**17, 2**16), "float16"))
        first_kernel = text.split("__global__")[1]
        assert "uint64_t" in first_kernel
        assert not re.search(r"uint32_t (i|row|axis\d|length)\b|\(uint32_t, i", first_kernel)
        assert compiler().compile(text, 80).usage


def test_reductions_use_shuffles_and_no_float_is_added_atomically():
    assert "shfl.sync.bfly" in ptx(gl.nn.softmax, ((64, 1000),))
    text = ptx(lambda x, i, v: x.at[i].add(v), ((9,),), ((999,), "int64"), ((999,),))
    assert set(re.findall(r"\b(?:atom|red)\.global\.([\w.]+)", text)) == {"max.u64"}


@pytest.mark.parametrize("architecture", [75, 80])
def test_half_conversions_are_the_instructions_of_nvidias_headers(architecture):
    def instructions(preamble, value, extra=()):
        text = f'{preamble}\nextern "C" __global__ void k(float* x) {{ x[1] = {value}; }}'
        found = compiler().compile(text, architecture, extra).ptx
        return sorted(re.findall(r"cvt\.(?:rn\.b?f16\.f32|f32\.f16)", found))

    headers = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>"
    value = "__half2float(__float2half_rn(*x)) + __bfloat162float(__float2bfloat16_rn(*x))"
    theirs = instructions(headers, value, [f"-I{include_folder('cuda_fp16.h')}"])
    ours = instructions('#include "prelude.h"', "gl_round_float16(*x) + gl_round_bfloat16(*x)")
    assert ours == theirs
    assert len(ours) == 2 + (architecture >= 80)


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(each, marks=[pytest.mark.slow] * (each != 80)) for each in ARCHITECTURES],
)
def test_the_summaries_compile_for_every_dtype(architecture):
    codes = [code for dtype in DTYPES for code in summary_codes(dtype).values()]
    usage = compiler().usage(codes, architecture)
    assert [usage[code.name].spills for code in codes] == [0] * len(codes)


def test_spills_are_counted():
    body = [
        "float a[96];",
        "for (int i = 0; i < 96; i++) a[i] = x[i];",
        "__syncthreads();",
        "for (int i = 0; i < 96; i++) x[i] = a[95 - i];",
    ]
    unrolled = [f"#pragma unroll\n{line}" if line.startswith("for") else line for line in body]
    roomy, cramped = (Code.of("k", ["float* x"], unrolled, threads=n) for n in (128, 1024))
    usage = compiler().compile(roomy.text + cramped.text, 80).usage
    assert (usage[roomy.name].registers > 96, usage[roomy.name].spills) == (True, 0)
    assert (usage[cramped.name].registers <= 64, usage[cramped.name].spills > 0) == (True, True)


def test_a_cubin_is_built_once_for_each_content_and_card(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHLOUPE_CACHE", str(tmp_path))
    built, compile = [], compiler().compile
    monkeypatch.setattr(
        compiler(), "compile", lambda *given: built.append(given) or compile(*given)
    )

    def code(node, value):
        return Code.of("k", ["float* x"], [f"float v{node} = {value}; *x = v{node}; // {node}"])

    [path] = compiler().cubins([code(1, 0.5), code(2, 0.5)], 80).values()
    assert list(compiler().cubins([code(3, 0.5)], 80).values()) == [path]
    assert compiler().usage([code(4, 0.5)], 80)
    assert len(built) == 1
    assert path not in compiler().cubins([code(1, 0.25)], 80).values()
    assert path not in compiler().cubins([code(1, 0.5)], 90).values()
    path.write_bytes(b"damaged")
    [mended] = compiler().cubins([code(1, 0.5)], 80).values()
    assert (mended.read_bytes()[:4], len(built)) == (b"\x7fELF", 4)


def test_a_card_newer_than_nvrtc_runs_cubins_of_its_generation(monkeypatch):
    monkeypatch.setattr(compiler(), "architectures", (75, 80, 86, 90))
    assert [compiler().target(card) for card in (70, 86, 89, 100)] == [None, 86, 86, None]


def test_nvrtc_is_the_copy_that_cupy_uses():
    require(importlib.util.find_spec("cupy"), "CuPy is not installed")
    assert compiler().version == importlib.import_module("cupy").cuda.nvrtc.getVersion()


def test_a_users_name_stays_a_comment():
    name = "*/ }\n#error out \\"
    text = source(lambda x: gl.exp(x).named(name) + 1, ((4,),))
    assert "error out" in text
    assert compiler().compile(text, 80).usage
