"""Faults planted in real kernels, which the checking simulator must find."""

import dataclasses
import re

import numpy as np
import pytest
from differences import program_for, types_of

import pullback as pb
from pullback import ops
from pullback.backends.cuda.sim import SimulatedBackend, backend, kernels

RNG = np.random.default_rng(0)
PRODUCT = (ops.matmul, RNG.random((40, 70)), RNG.random((70, 33)))
LONG_SUM = (lambda x: x.sum(1), RNG.random((3, 5000)))
SCATTER = (lambda x, i: ops.scatter_add(x, i, 4), RNG.random(1000), RNG.integers(0, 4, 1000))
MAP = (ops.exp, RNG.random(1000))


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
        (PRODUCT, r"(float|double) (\w+_tiles\w*)\[\d+", r"\1 \2[99", r"overruns: it uses index"),
    ],
)
def test_a_planted_fault_is_reported(monkeypatch, subject, pattern, fault, report):
    function, *arrays = subject

    def run(target):
        return program_for(function, types_of(arrays), target)(*arrays)[0]

    def sabotaged(codes, is_checked):
        faulty = [dataclasses.replace(x, source=re.sub(pattern, fault, x.source)) for x in codes]
        return dict(zip(codes, kernels.compile_kernels(faulty, is_checked).values(), strict=True))

    with monkeypatch.context() as patch:
        patch.setattr(backend, "compile_kernels", sabotaged)
        with pytest.raises(pb.VerificationError, match=report):
            run("cuda-sim:check")
    # The sound kernel is clean, and a launch that was given up leaves nothing behind.
    for target in ("cuda-sim:check", "cuda-sim"):
        np.testing.assert_allclose(run(target), run("reference"), rtol=1e-12)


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
