"""Products on tensor cores, under the checking simulator.

Factors are small integers wherever rounding is not the subject, so results must be exact.
"""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision

import pullback as pb
from pullback import ir, ops
from pullback.backends import KernelBackend
from pullback.backends.cuda.language import NVIDIA, TURING
from pullback.backends.cuda.sim import SimulatedBackend
from pullback.backends.gpu import sequence, threads
from pullback.backends.gpu.schedule import products, staging, tensor_cores
from pullback.backends.gpu.schedule.tiles import Tile
from pullback.compiler import driver
from pullback.ir.kernels import Buffer, Load, MapReduce, Plan, Store, scalars
from pullback.ir.sizes import Name
from pullback.ir.stage import Options
from pullback.ir.types import BFLOAT16, FLOAT16, FLOAT32

N = ir.named("n")
TF32 = Options(tf32_matmul=True, tf32_convolution=True)


class Forgetful(SimulatedBackend):
    """It keeps no stages, since tests here change how they are scheduled."""

    recall = KernelBackend.recall


def compiled(function, dtype, *shapes, options=TF32, gpu=NVIDIA):
    types = {f"x{i}": ir.TensorType(shape, dtype) for i, shape in enumerate(shapes)}
    with mock.patch.object(driver, "backend_for", return_value=Forgetful(True, gpu)):
        graph = ir.trace(function, types)
        return driver.compile_graph(graph, typical_sizes={"n": 64}, options=options)


def integers(shape, dtype=FLOAT32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def products_of(program):
    """The source and the counts of each kernel that has used tensor cores."""
    return {x.source: n for x, n in program.executable.narrow.counts.items() if n.mmas}


def product(a, b):
    return a.widened() @ b.widened()


@pytest.mark.parametrize(
    ("dtype", "equation", "tile"),
    [
        (BFLOAT16, "bmk,bkn->bmn", (128, 256, 32, 4, 4, 1)),
        pytest.param(BFLOAT16, "bkm,bnk->bnm", (128, 128, 32, 4, 3, 2), marks=pytest.mark.slow),
        pytest.param(FLOAT16, "mbk,nbk->mbn", (32, 64, 64, 4, 2, 8), marks=pytest.mark.slow),
        (FLOAT16, "kbm,kbn->nmb", (128, 16, 32, 1, 4, 1)),
        pytest.param(FLOAT32, "bmk,bkn->bmn", (128, 128, 16, 2, 4, 1), marks=pytest.mark.slow),
        (FLOAT32, "bkm,bnk->bmn", (16, 128, 32, 8, 3, 4)),
    ],
    ids=str,
)
def test_any_tile_is_exact_and_has_no_bank_conflict(monkeypatch, dtype, equation, tile):
    monkeypatch.setattr(
        tensor_cores, "choose_tile", lambda _, mma, __: tensor_cores.WarpTiles(mma, *tile)
    )
    labels = equation.partition("->")[0].split(",")

    def shapes(k):
        return [tuple({"b": 2, "m": 136, "n": 72, "k": k}[x] for x in side) for side in labels]

    def function(a, b, _):
        return ops.relu(ops.einsum(equation, a.widened(), b.widened()))

    # With 8·n terms every row is aligned, and with n none is known to be.
    for unit, lengths in (8, (0, 1, 25)), (1, (1, 75)):
        program = compiled(function, dtype, *shapes(unit * N), (N,))
        for n in lengths:
            a, b = (integers(shape, dtype) for shape in shapes(unit * n))
            # A term past the end must be zero, and not the last one times zero.
            a.flat[-1:] = np.inf
            expected = np.maximum(np.einsum(equation, a.astype(float), b.astype(float)), 0)
            np.testing.assert_array_equal(program(a, b, np.zeros(n, dtype))[0], expected)
        ((_, counts),) = products_of(program).items()
        assert counts.shared_accesses > 0 == counts.bank_conflicts


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_a_plain_product_is_copied_asynchronously_and_every_access_coalesces(dtype):
    program = compiled(lambda a, b, c: a @ b + c, dtype, (N, 96), (96, 80), (80,))
    a, b, c = (integers(shape, dtype) // 2 for shape in [(70, 96), (96, 80), (80,)])
    a, b, c = (x.astype(dtype) for x in (a, b, c))
    np.testing.assert_array_equal(program(a, b, c)[0], a.astype(float) @ b.astype(float) + c)
    ((source, counts),) = products_of(program).items()
    kernel = source.partition("__global__")[2]
    assert "copy_async(" in kernel and "load_matrices(" in kernel
    assert (counts.uncoalesced_loads, counts.uncoalesced_stores) == (0, 0)
    assert f"{counts.mmas:,} mmas" in program.explain()


@pytest.mark.parametrize("target", ["cuda-sim", "cuda-sim:check"])
def test_arguments_may_be_aligned_to_their_elements_alone(target):
    def shifted(x):
        copy = np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
        copy[...] = x
        return copy

    types = {name: ir.TensorType((32, 32), FLOAT32) for name in "wab"}
    graph = ir.trace(lambda w, a, b: w - a @ b, types)
    program = driver.compile_graph(graph, target, updates={0: 0}, options=TF32)
    w, a, b = (shifted(integers((32, 32)) + i) for i in range(3))
    expected = w - a @ b
    program(w, a, b)
    np.testing.assert_array_equal(w, expected)
    assert products_of(program)


@pytest.mark.parametrize("skip", [8, 3], ids=["aligned", "unaligned"])
def test_a_loop_multiplies_views(skip):
    def recur(h, xs):
        """Each slice has 16·16 + `skip` elements, which decides where the next one starts."""
        return ops.scan(lambda h, x: (ops.sign(h @ x[:256].reshape(16, 16)), ()), h, xs)[0]

    program = compiled(recur, FLOAT32, (16, 16), (3, 256 + skip))
    h, xs = integers((16, 16)), integers((3, 256 + skip))
    (got,) = program(h, xs)
    for x in xs:
        h = np.sign(h @ x[:256].reshape(16, 16))
    np.testing.assert_array_equal(got, h)
    assert products_of(program)


def with_gradients(function):
    def both(cotangent, *inputs):
        y, pull = pb.vjp(function, *inputs)
        return y, *pull(cotangent)

    return both


def assert_like_torch(ours, theirs, dtype, *arrays):
    leaves = [torch.tensor(x.astype(float), requires_grad=True) for x in arrays]
    y = theirs(*leaves)
    cotangent = integers(tuple(y.shape), dtype)
    expected = y, *torch.autograd.grad(y, leaves, torch.tensor(cotangent.astype(float)))
    program = compiled(with_gradients(ours), dtype, *(x.shape for x in (cotangent, *arrays)))
    for got, exact in zip(program(cotangent, *arrays), expected, strict=True):
        np.testing.assert_array_equal(got, exact.detach().numpy().astype(dtype))
    assert all(counts.bank_conflicts == 0 for counts in products_of(program).values())
    return program


@pytest.fixture(params=[False, True], ids=["hooks", "packed"])
def is_packed(request, monkeypatch):
    """At these sizes, a copy is worth its launch only if that is free."""
    monkeypatch.setattr(tensor_cores, "pass_time", lambda *_: 0 if request.param else 1e9)
    return request.param


@pytest.mark.parametrize(
    ("dtype", "channels", "stride"),
    [(BFLOAT16, 16, 1), pytest.param(FLOAT32, 9, 2, marks=pytest.mark.slow)],
)
def test_a_convolution_and_its_gradients(is_packed, dtype, channels, stride):
    program = assert_like_torch(
        lambda x, w: ops.conv(x, w, stride=stride, padding=1),
        lambda x, w: torch.conv2d(x, w, stride=stride, padding=1),
        dtype,
        integers((2, channels, 7, 6), dtype),
        integers((24, channels, 3, 3), dtype),
    )
    assert len(products_of(program)) >= 3
    assert ("packing" in program.explain()) == is_packed


@pytest.mark.slow
def test_a_deformable_convolution_and_its_gradients(is_packed):
    program = assert_like_torch(
        lambda *inputs: ops.deform_conv2d(*inputs, padding=1),
        lambda *inputs: torchvision.ops.deform_conv2d(*inputs, padding=1),
        FLOAT32,
        integers((2, 8, 5, 6)),
        integers((2, 18, 5, 6)) + np.float32(0.5),
        integers((16, 8, 3, 3)),
    )
    assert len(products_of(program)) == 3
    columns, temporaries = 2 * 5 * 6 * 9 * 8, program.executable.launches.arena.offsets
    assert not any("packed" in x.name and x.count == columns for x in temporaries)


@pytest.mark.parametrize("equation", ["mk,nk->mn", "km,kn->mn"])
def test_odd_and_named_sizes_are_padded(monkeypatch, equation):
    for name in "_SCALAR_LOAD", "_WIDE_LOAD":
        monkeypatch.setattr(tensor_cores, name, 1000)

    def function(a, b, bias):
        """Past the ends, neither hook gives zero by itself."""
        a, b = ((1 / x.widened()).astype(BFLOAT16).widened() for x in (a, b))
        return ops.einsum(equation, a, b) + bias

    def shapes(k):
        return [(37, k), (21, k)] if equation[0] == "m" else [(k, 37), (k, 21)]

    program = compiled(function, BFLOAT16, *shapes(N), (21,))
    assert program.explain().count("packing") == 2
    for k in (0, 1, 67):
        a, b = (2.0 ** (integers(shape) // 2) for shape in shapes(k))
        bias, expected = integers((21,), BFLOAT16), np.einsum(equation, 1 / a, 1 / b)
        (got,) = program(a.astype(BFLOAT16), b.astype(BFLOAT16), bias)
        np.testing.assert_array_equal(got, expected + bias.astype(FLOAT32))


def test_bfloat16_times_float32_keeps_every_bit_and_every_infinity(is_packed):
    program = compiled(
        lambda a, b: a.astype(BFLOAT16).widened() @ b, FLOAT32, (8, 8), (8, 64), options=Options()
    )
    a, b = np.zeros((8, 8), FLOAT32), np.zeros((8, 64), FLOAT32)
    a[:, 3] = [1, -0.5, 0, np.inf, -np.inf, np.nan, 2**-20, -1]
    b[3] = np.random.default_rng(0).normal(size=64)
    b[3, :7] = [1, 0, np.inf, -np.inf, np.nan, 3.4e38, -1e30]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(program(a, b)[0], np.outer(a[:, 3], b[3]))
    assert products_of(program)


def test_tf32_rounds_to_the_nearest_and_away_from_zero():
    step = 2.0**-10
    x = np.float32(1 + step * np.array([0, 0.25, 0.5, 0.75, 1.5, 2.5, 2.4999, 7]))
    rounded = 1 + step * np.array([0, 0, 1, 1, 2, 3, 2, 7])
    program = compiled(ops.matmul, FLOAT32, (8, 8), (8, 8))
    np.testing.assert_array_equal(program(np.diag(x), np.diag(-x))[0], np.diag(-(rounded**2)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (Options(), []),
        (Options(tf32_matmul=True), ["matmul"]),
        (Options(tf32_convolution=True), ["conv"]),
        (dataclasses.replace(TF32, precision="exact"), []),
    ],
)
def test_tf32_needs_its_own_switch(options, expected):
    cases = {
        "matmul": (ops.matmul, (8, 8), (8, 8)),
        "conv": (ops.conv, (1, 8, 12), (8, 8, 3)),
    }
    texts = {x: compiled(f, FLOAT32, *s, options=options).explain() for x, (f, *s) in cases.items()}
    assert [name for name, text in texts.items() if "in tf32" in text] == expected


def test_which_products_stay_off_tensor_cores():
    def uses_them(function, dtype, columns=8, gpu=NVIDIA):
        program = compiled(function, dtype, (8, 8), (8, columns), options=Options(), gpu=gpu)
        return "tensor cores" in program.explain()

    assert uses_them(product, BFLOAT16)
    assert not uses_them(product, BFLOAT16, gpu=TURING)
    assert not uses_them(product, BFLOAT16, columns=7)
    assert not uses_them(lambda a, b: (a.widened() / 3) @ b.widened(), FLOAT16)
    assert not uses_them(lambda a, b: product(a, b.astype(FLOAT16)), BFLOAT16)


@pytest.mark.parametrize("dtype", [FLOAT32, np.dtype("float64")], ids=str)
def test_a_mask_does_not_make_a_product_narrow(dtype):
    def running_sums(x):
        one, zero = (ir.as_tensor(value, dtype) for value in (1, 0))
        return ops.where(ir.iota(8)[:, None] >= ir.iota(8), one, zero) @ x

    program, x = compiled(running_sums, dtype, (8, 8), options=Options()), integers((8, 8), dtype)
    np.testing.assert_array_equal(program(x)[0], x.cumsum(0))
    assert not products_of(program)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_the_hardware_casts_as_numpy_does(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = halves.astype(FLOAT32)
        ties = (exact / 2 + np.roll(exact, 1) / 2).astype(FLOAT32)
        x = np.concatenate([ties, np.nextafter(ties, 0), exact, np.float32([65520, 3.4e38, 1e-45])])
        expected = x.astype(dtype).astype(FLOAT32)
    types = {"x": ir.TensorType(x.shape, FLOAT32)}
    program = driver.compile_graph(ir.trace(lambda x: x.astype(dtype).widened(), types), "cuda-sim")
    (code,) = program.executable.launches.codes
    assert f"{dtype}_from_float32(" in code.source.partition("__global__")[2]
    np.testing.assert_array_equal(program(x)[0], expected)


@pytest.mark.parametrize(
    ("dtype", "gpu"),
    [
        (BFLOAT16, NVIDIA),
        (FLOAT32, NVIDIA),
        (np.dtype("float64"), NVIDIA),
        (FLOAT16, dataclasses.replace(TURING, threads=64, warp=1)),
    ],
    ids=["in-registers", "tf32", "fma", "without-tensor-cores"],
)
def test_one_product_feeds_the_next(monkeypatch, dtype, gpu):
    """(s − the maximum of each row of s) · k, where s = q · kᵀ, as attention has them."""
    wide, depth = ir.types.widened(dtype), Name("%depth", 48)
    query, key = Name("%query", 50), Name("%key", 32)
    q, k, y = Buffer("q", dtype, 50 * 48), Buffer("k", dtype, 32 * 48), Buffer("y", wide, 50 * 48)

    def schedule(_, context):
        context, mma = context.with_threads(min(gpu.threads, 128)), context.mma(dtype)
        queries, keys = Tile("queries", dtype, 64, 48), Tile("keys", dtype, 32, 48)
        body = []
        for tile, buffer, axis in (queries, own[0], query), (keys, own[1], key):
            value = Load(buffer, axis.size * 48 + depth.size, ())
            feed = staging.Feed(tile, value, [axis], [depth], context)
            body += [*feed.start(0, 0), *feed.finish(0, 0)]
        s = products.accumulators("s", mma, dtype, 64, 32, context)
        out = products.accumulators("out", mma, dtype, 64, 48, context)
        top = Load(threads.Registers("top", wide, s.row.extent), s.row.size, ())
        handing, left = s.as_left("p", scalars.apply("subtract", s.own, top))
        row, column = out.position
        body += [
            *staging.commit(context),
            *staging.wait(context),
            threads.Barrier(),
            *(x.update(scalars.literal(0, wide)) for x in (s, out)),
            *s.add_product(queries, keys.T),
            s.each(threads.assign(top.buffer, top.index, s.own)),
            s.each(threads.assign(top.buffer, top.index, s.own, "maximum")),
            *s.across_rows(top.buffer, "maximum"),
            *handing,
            *out.add_product(left, keys),
            out.each(threads.when([49 - row], threads.assign(own[2], row * 48 + column, out.own))),
        ]
        assert isinstance(left, threads.Registers) == (dtype == BFLOAT16)
        return [threads.ThreadProgram("chain", 1, tuple(body), "", threads=context.threads)]

    kernel = MapReduce((), (Store(y, 0, scalars.apply("add", Load(q, 0, ()), Load(k, 0, ()))),))
    own = sequence.canonicalize(kernel).kernel.buffers
    monkeypatch.setattr(sequence, "schedule", schedule)
    stage = SimulatedBackend(True, gpu).compile(Plan((q, k, y), {}, (kernel,), {}))
    arrays = [np.sign(integers((n, 48))).astype(dtype) for n in (50, 32)]
    got = np.empty((50, 48), wide)
    stage.run([x.ctypes.data for x in (*arrays, got)], [])
    queries, keys = (x.astype(float) for x in arrays)
    scores = queries @ keys.T
    np.testing.assert_array_equal(got, (scores - scores.max(1, keepdims=True)) @ keys)
