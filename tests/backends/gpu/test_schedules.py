"""Each shape that a schedule can take, under the checking simulator and against numpy."""

import dataclasses
import functools
from unittest import mock

import numpy as np
import pytest
import torch
from marks import slowly

import pullback as pb
from pullback import ir, ops
from pullback.backends import KernelBackend
from pullback.backends.cuda import CudaBackend
from pullback.backends.cuda.language import NVIDIA
from pullback.backends.cuda.sim import SimulatedBackend
from pullback.backends.gpu import widths
from pullback.backends.gpu.schedule import tiling
from pullback.backends.gpu.schedule.tiling import BlockTile
from pullback.compiler import driver
from pullback.ir.kernels import Buffer, Load, Plan, Scatter, Store, scalars
from pullback.ir.sizes import Name

N = ir.named("n")
PLAIN = dataclasses.replace(NVIDIA, processors=1, threads=64, warp=1, atomics=())


class Forgetful(SimulatedBackend):
    """It keeps no stages, since tests here change how they are scheduled."""

    recall = KernelBackend.recall


def compiled(function, *inputs, gpu=NVIDIA, typical=32, dtype="float64"):
    """Each input is a shape, or a shape with its own dtype in front."""
    pairs = [x if isinstance(x[0], str) else (dtype, *x) for x in inputs]
    types = {f"x{i}": ir.TensorType(x[1:], np.dtype(x[0])) for i, x in enumerate(pairs)}
    with mock.patch.object(driver, "backend_for", return_value=Forgetful(True, gpu)):
        return driver.compile_graph(ir.trace(function, types), typical_sizes={"n": typical})


def uniform(*shape, dtype="float64"):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(dtype)


@pytest.fixture
def determinism():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("equation", "tile"),
    [
        ("bmk,bkn->bmn", BlockTile(16, 8, 8, 1)),
        ("bkm,bnk->bnm", BlockTile(16, 8, 2, 2)),
        *slowly(("mbk,nbk->mbn", BlockTile(16, 1, 4, 16))),
        ("kbm,kbn->nmb", BlockTile(8, 4, 8, 4)),
    ],
    ids=str,
)
def test_a_contraction_in_any_tile(monkeypatch, equation, tile):
    monkeypatch.setattr(tiling, "choose_tile", lambda *_: tile)
    labels = equation.partition("->")[0].split(",")

    def shapes(k):
        return [tuple({"b": 2, "m": 131, "n": 139, "k": k}[x] for x in side) for side in labels]

    gpu = NVIDIA if tile.side == 16 else PLAIN
    program = compiled(lambda a, b: ops.relu(ops.einsum(equation, a, b)), *shapes(N), gpu=gpu)
    assert str(tile) in program.explain()
    for k in (0, 1, 16, 75):
        a, b = (uniform(*shape) for shape in shapes(k))
        # A term past the end must be zero, and not the last one times zero.
        a.flat[-1:] = np.inf
        expected = np.maximum(np.einsum(equation, a, b), 0)
        np.testing.assert_allclose(program(a, b)[0], expected, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("equation", "rows", "columns"), [("mk,nk", 8, 1), ("km,kn", 1, 2), ("mk,kn", 2, 4)]
)
def test_a_contraction_has_no_bank_conflict(monkeypatch, dtype, equation, rows, columns):
    monkeypatch.setattr(tiling, "choose_tile", lambda *_: BlockTile(16, rows, columns, 1))
    function = functools.partial(ops.einsum, f"{equation}->mn")
    program, x = compiled(function, (40, 40), (40, 40), dtype=dtype), uniform(40, 40, dtype=dtype)
    np.testing.assert_allclose(program(x, x)[0], np.einsum(equation, x, x), atol=1e-5)
    (counts,) = program.executable.narrow.counts.values()
    assert counts.shared_accesses > 0 == counts.bank_conflicts


def test_a_weight_gradient_splits_its_sum_and_a_large_product_does_not():
    def schedule(m, k, n):
        return compiled(ops.matmul, (m, k), (k, n), dtype="float32").explain()

    assert "the sum in" in schedule(64, 100_000, 576)
    assert "tiles of 128×128, 8×8 in registers\n" in schedule(4096, 4096, 4096)


@pytest.mark.parametrize("gpu", [NVIDIA, PLAIN], ids=["shuffles", "shared-memory"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((37, 9), 1), ((3, 70001), 1), ((1500, 3), 0), ((700, 45), 0)]
)
def test_reductions_along_and_across_memory(gpu, shape, axis):
    program = compiled(lambda x: (x.sum(axis), x.max(axis), x * 2), shape, gpu=gpu)
    x = uniform(*shape)
    for got, expected in zip(program(x), (x.sum(axis), x.max(axis), x * 2), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-11)


def test_a_sum_far_longer_than_expected_stays_accurate():
    program = compiled(ops.sum, (N,), typical=2, dtype="float32")
    x = np.full(1_000_000, 0.1, np.float32)
    np.testing.assert_allclose(program(x)[0], x.sum(dtype=float), rtol=1e-5)


@pytest.mark.parametrize("gpu", [NVIDIA, PLAIN], ids=["wide", "narrow"])
def test_a_transposing_map_goes_through_shared_memory(gpu):
    program = compiled(
        lambda x, y: x.T + ops.pad(y, ((1, 0), (0, 2))), (N, 45), (44, N - 2), gpu=gpu
    )
    assert "transposing" in program.explain()
    x, y = uniform(70, 45), uniform(44, 68)
    np.testing.assert_array_equal(program(x, y)[0], x.T + np.pad(y, ((1, 0), (0, 2))))


@pytest.mark.parametrize("gpu", [NVIDIA, PLAIN], ids=["on-request", "without-atomics"])
def test_a_deterministic_scatter_uses_no_atomic_and_adds_in_order(determinism, gpu):
    inputs = (N, 5), ("int64", N)
    program = compiled(
        lambda x, i: ops.scatter_add(x, i, 40), *inputs, gpu=gpu, typical=999, dtype="float32"
    )
    x, rows = uniform(999, 5, dtype="float32"), np.random.default_rng(0).integers(0, 40, 999)
    expected = np.zeros((40, 5), np.float32)
    np.add.at(expected, rows, x)
    np.testing.assert_array_equal(program(x, rows)[0], expected)

    def uses_atomics():
        launches = program.executable.launches.call([999]).launches
        return any("atomic_add_float32((" in launch.code.source for launch, _ in launches)

    assert not uses_atomics()
    torch.use_deterministic_algorithms(False)
    assert uses_atomics() == bool(gpu.atomics)


def test_a_call_beyond_the_ceilings_gets_wide_indices(monkeypatch):
    monkeypatch.setattr(widths, "_MOST_ELEMENTS", 1000)
    program = compiled(lambda x: x.T * 2, (N, 7), typical=4)
    stage = program.executable
    assert stage.launches.ceilings == {"n": 128}
    for rows in (128, 129):
        x = uniform(rows, 7)
        np.testing.assert_array_equal(program(x)[0], x.T * 2)
        assert ("wide" in vars(stage)) == (rows > 128)


def test_an_index_beyond_32_bits_is_exact():
    step = (1 << 31) + 12345
    program = compiled(lambda x: (ir.iota(x.size * step) // 3)[::step], (N,))
    np.testing.assert_array_equal(program(uniform(5))[0], np.arange(5) * step // 3)


def test_too_many_blocks_are_refused():
    launches = dataclasses.replace(compiled(ops.exp, (N,)).executable.launches, ceilings={})
    with pytest.raises(pb.ShapeError, match="at most 2147483647 blocks"):
        launches.call([1 << 42])


@pytest.mark.parametrize("dtype", ["float64", "bool"])
def test_points_that_overwrite_one_element_must_agree(dtype):
    point = Name("%i", 600)
    table, values = Buffer("table", np.dtype(dtype), 9), Buffer("values", np.dtype(dtype), 600)
    rows = Buffer("rows", np.dtype("int64"), 600)
    row = scalars.as_index(Load(rows, point.size, ()))
    store = Store(table, row, Load(values, point.size, ()), when=scalars.in_range(row, 9))
    plan = Plan((table, values, rows), {}, (Scatter((point,), (store,), (point,)),), {})
    CudaBackend("sm_80").compile(plan)
    stage = SimulatedBackend(is_checked=True).compile(plan)

    picks = np.random.default_rng(0).integers(-2, 7, 600)
    arrays = np.ones(9, dtype), (picks % 3).astype(dtype), picks
    stage.run([x.ctypes.data for x in arrays], [])
    np.testing.assert_array_equal(arrays[0], np.array([0, 1, 2, 0, 1, 2, 0, 1, 1], dtype))
    arrays[1][::2] = 0
    with pytest.raises(pb.VerificationError, match="with a different value"):
        stage.run([x.ctypes.data for x in arrays], [])
