"""NVRTC accepts the source. `make bench ARGS=--cubins` does this for every benchmark's kernels."""

import numpy as np
import pytest
from differences import program_for

import pullback as pb
from pullback import ir
from pullback.backends import backend_for
from pullback.backends.cuda import nvrtc
from pullback.compiler.driver import compile_graph
from pullback.conformance.operators import OPERATOR_CASES
from pullback.ir import primitives as p
from pullback.ir.stage import Options
from pullback.ir.types import BFLOAT16, FLOAT16, FLOAT32


def cubins_of(program):
    return list(program.executable.narrow.image.cubins.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"),
    [("conv", "cuda:sm_80"), ("conv", "cuda:sm_90"), ("embedding", "cuda:sm_90")],
)
def test_operators_assemble_without_spills(name, target):
    (case,) = (case for case in OPERATOR_CASES if case.name == name)
    program = compile_graph(case.graph("float32"), target, typical_sizes={"n": case.typical})
    cubins = cubins_of(program)
    assert len(cubins) > 2
    for cubin in cubins:
        assert cubin.image.startswith(b"\x7fELF")
        assert (cubin.spilled_bytes, 0 < cubin.registers <= 255) == (0, True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8", "bool"])
def test_every_scalar_function_and_reduction_assembles(dtype):
    def everything(x):
        results = [x.max(1)]
        for name, function in p.SCALAR_FUNCTIONS.items():
            if x.dtype.kind in function.accepts and name != "select":
                results.append(x.apply(p.Elementwise(name), *[x[::-1]] * (function.arity - 1)))
        return results

    program = program_for(everything, [ir.TensorType((5, 999), np.dtype(dtype))], "cuda:sm_80")
    assert {cubin.image[:4] for cubin in cubins_of(program)} == {b"\x7fELF"}


@pytest.mark.parametrize(
    ("dtype", "architecture"),
    [(BFLOAT16, "sm_80"), (FLOAT16, "sm_90"), (FLOAT32, "sm_80"), (BFLOAT16, "sm_75")],
    ids=str,
)
def test_a_product_assembles_for_tensor_cores_where_there_are_any(dtype, architecture):
    types = {name: ir.TensorType((64, 64), dtype) for name in "ab"}
    graph, options = ir.trace(lambda a, b: a @ b, types), Options(tf32_matmul=True)
    program = compile_graph(graph, f"cuda:{architecture}", options=options)
    assert ("on tensor cores" in program.explain()) == (architecture != "sm_75")
    assert {cubin.spilled_bytes for cubin in cubins_of(program)} == {0}


def test_spills_and_shared_memory_are_read_from_the_assembler():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) crowded(float* x, int n) {
      __shared__ float tile[1000];
      float held[64];
      for (int i = 0; i < 64; i++) held[i] = x[i * n];
      tile[n] = held[0];
      __syncthreads();
      for (int i = 0; i < 64; i++) x[i * n + 1] = held[i] * tile[i];
    }"""
    cubin = nvrtc.compile_cubin(source, "sm_80")
    assert (cubin.registers, cubin.shared_bytes, cubin.spilled_bytes > 0) == (32, 4000, True)


def test_an_unknown_architecture_is_refused():
    with pytest.raises(pb.UnsupportedError, match=r"architecture among .*sm_80.*; got sm_12"):
        backend_for("cuda:sm_12")
