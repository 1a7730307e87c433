"""Faults planted in real kernels, which the checking simulator must find."""

import dataclasses
import re
from unittest import mock

import numpy as np
import pytest
from differences import program_for, types_of

import pullback as pb
from pullback import ops
from pullback.backends.cuda.language import NVIDIA
from pullback.backends.cuda.sim import SimulatedBackend, backend, kernels
from pullback.backends.gpu import Code
from pullback.ir.types import BFLOAT16

RNG = np.random.default_rng(0)
PRODUCT = (ops.matmul, RNG.random((40, 70)), RNG.random((70, 33)))
LONG_SUM = (lambda x: x.sum(1), RNG.random((3, 5000)))
SCATTER = (lambda x, i: ops.scatter_add(x, i, 4), RNG.random(1000), RNG.integers(0, 4, 1000))
MAP = (ops.exp, RNG.random(1000))
HALVES = (ops.matmul, *(RNG.integers(-2, 3, x).astype(BFLOAT16) for x in [(40, 320), (320, 32)]))


def run(subject, target):
    function, *arrays = subject
    program = program_for(function, types_of(arrays), target)
    return program(*arrays)[0].astype(float), program


def run_with_fault(subject, pattern, fault):
    def sabotaged(codes, is_checked):
        faulty = [dataclasses.replace(x, source=re.sub(pattern, fault, x.source)) for x in codes]
        assert faulty != codes
        return dict(zip(codes, kernels.compile_kernels(faulty, is_checked).values(), strict=True))

    with mock.patch.object(backend, "compile_kernels", sabotaged):
        return run(subject, "cuda-sim:check")


@pytest.mark.parametrize(
    ("subject", "pattern", "fault", "report"),
    [
        (PRODUCT, r"__syncthreads\(\);", "", r"races: it \w+ shared_bytes.* another thread"),
        (LONG_SUM, r"__syncthreads\(\);", "", r"races: it \w+ shared_bytes.* another thread"),
        (LONG_SUM, r"__syncthreads", "if (threadIdx.x) __syncthreads", "the same barrier"),
        (LONG_SUM, r"= shuffle_down", "= threadIdx.x == 5 ? 0 : shuffle_down", "the same barrier"),
        (SCATTER, r"atomicAdd\(at, value\)", "*at += value", r"races: it reads .* thread writes"),
        (MAP, r"blockIdx\.x", "0", r"thread 0 of block 1 races: it writes .*\[0\].* another block"),
        (MAP, r"\b999\b", "1000", r"overruns: it reads x0.*\[1000\], but there are 1000 elements"),
        (PRODUCT, r"\[\d+\]( = \*\(double \(\*\))\[\d+", r"[99]\1[99", r"overruns: it uses index"),
        (PRODUCT, r"shared_memory \+ ", r"\g<0>64 + ", r"overruns: it \w+ shared_bytes"),
        (
            HALVES,
            r"wait_for_copies<\d>\(\);",
            "",
            r"reads shared_bytes.* before the copy .* waited",
        ),
        (HALVES, r"wait_for_copies<2>", "wait_for_copies<3>", r"before the copy .* waited"),
        (HALVES, r"  commit_copies\(\);", "", r"before the copy .* waited"),
        (HALVES, r"(<2>\(\);\s*)__syncthreads\(\);", r"\1", r"before the copy|races"),
        (
            HALVES,
            r"(wait_for_copies<2>\(\);)\s*(__syncthreads\(\);)",
            r"\2\1",
            r"before the copy|races",
        ),
        (HALVES, r'"l"\(from\)', '"l"((char*)from + 2)', r"reads 16 bytes at a misaligned address"),
        (HALVES, r"in_shared\(row\)", r"\g<0> + 8", r"reads 16 bytes at a misaligned address"),
        (HALVES, r"\*\(int2\*\)to", "*(int2*)(to + 4)", r"writes 8 bytes at a misaligned address"),
        (HALVES, r"  mma_bfloat16\(", r"  if (threadIdx.x != 7) \g<0>", "instruction of the warp"),
    ],
)
def test_a_planted_fault_is_reported(subject, pattern, fault, report):
    with pytest.raises(pb.VerificationError, match=report):
        run_with_fault(subject, pattern, fault)
    # The sound kernel is clean, and a launch that was given up leaves nothing behind.
    for target in ("cuda-sim:check", "cuda-sim"):
        np.testing.assert_allclose(
            run(subject, target)[0], run(subject, "reference")[0], rtol=1e-12
        )


@pytest.mark.parametrize(
    ("pattern", "fault"),
    [
        ("%4,%5,%6,%7", "%4,%6,%5,%7"),
        (r"\.trans\.", "."),
        (r"\.bf16\.bf16\.", ".f16.f16."),
        (r"in_shared\(row\)", "__shfl_xor_sync(0, (char*)row - shared_memory, 1)"),
    ],
    ids=["registers", "transposition", "type", "lanes"],
)
def test_a_wrong_fragment_gives_a_wrong_product(pattern, fault):
    assert (run_with_fault(HALVES, pattern, fault)[0] != run(HALVES, "reference")[0]).mean() > 0.5


@pytest.mark.parametrize("mma", NVIDIA.mmas, ids=lambda mma: mma.name)
def test_the_fragments_are_those_of_cutlass(mma):
    """Its traits give an element's place in a column-major matrix, by a stride for each digit.

    The lane has the digits (4, 8), and the element binary ones. The simulator, whose layouts are
    the PTX manual's, agrees with the same tables wherever a product comes out right.
    """
    halves = (32, 1, 16, 8, 128), (16, 1, 8, 64)
    left, right = ((16, 1, 8, 64), (8, 1, 32)) if mma.name == "tf32" else halves
    layouts = (mma.left, 16, left), (mma.right, 8, right), (mma.sums, 16, (32, 1, 16, 8))
    for fragment, rows, strides in layouts:
        assert fragment.count == 1 << len(strides) - 2
        for lane, element in np.ndindex(32, fragment.count):
            digits = [lane % 4, lane // 4, *(element >> i & 1 for i in range(len(strides) - 2))]
            assert fragment.at(lane, element) == divmod(np.dot(digits, strides), rows)[::-1]


@pytest.mark.parametrize(
    ("stride", "conflicts", "uncoalesced"),
    [(0, 0, 0), (1, 0, 0), (2, 1, 0), (32, 31, 1), (33, 0, 1)],
)
def test_bank_conflicts_and_uncoalesced_loads_are_counted(stride, conflicts, uncoalesced):
    source = f"""extern "C" void strided(float* x, float* y) {{
      y[threadIdx.x] = x[threadIdx.x * {stride}] + ((float*)shared_memory)[threadIdx.x * {stride}];
    }}"""
    (kernel,) = kernels.compile_kernels([Code("strided", source, 32, 8192)], True).values()
    arrays = [np.zeros(2048, np.float32) for _ in "xy"]
    starts = [x.ctypes.data + -x.ctypes.data % 32 for x in arrays]
    kernel.launch(1, starts, [kernels.Region(b"", start, 8000, 4) for start in starts])
    counts = kernel.counts
    assert (counts.shared_accesses, counts.loads, counts.stores) == (1, 1, 1)
    assert (counts.bank_conflicts, counts.uncoalesced_loads) == (conflicts, uncoalesced)


def test_a_result_that_overlaps_an_input_is_reported():
    x = np.ones(10)
    program = program_for(ops.exp, types_of([x[1:]]), "cuda-sim:check")
    with pytest.raises(pb.VerificationError, match="is written, but overlaps x0"):
        program.launch([x.ctypes.data, x[1:].ctypes.data], {})


def test_it_runs_the_source_and_the_launches_that_a_gpu_gets():
    def launches(target):
        stage = program_for(PRODUCT[0], types_of(PRODUCT[1:]), target).executable
        return [(x.code, x.blocks, list(map(str, x.buffers))) for x in stage.launches.launches]

    assert launches("cuda-sim") == launches("cuda:sm_80") == launches("cuda:sm_90")


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(backend, "toolchain", kernels.toolchain.__wrapped__)
    with pytest.raises(pb.UnsupportedError, match=r"expected g\+\+"):
        SimulatedBackend()
