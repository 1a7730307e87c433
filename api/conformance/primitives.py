"""One table of small graphs that between them use every primitive and every scalar function."""

from __future__ import annotations

import numpy as np

from pullback import ir, ops
from pullback.conformance.cases import Case, Given, N, case, index
from pullback.ir import Tensor
from pullback.ir import primitives as p
from pullback.ir.primitives.pointwise import ScalarFunction


def _decayed(first: Tensor, xs: Tensor) -> Tensor:
    last, ys = ops.scan(lambda carry, x: (carry * 0.5 + ops.sin(x), carry * x), first, xs)
    return ops.add(ys, last)


def _scalar_case(name: str, definition: ScalarFunction) -> Case:
    kinds = {"f": "float32 float64", "i": "int32 int64", "u": "uint8", "b": "bool"}
    dtypes = " ".join(kinds[kind] for kind in definition.accepts)
    # Inside the function's domain, and clear of its poles.
    positive = {"divide": 1, "fmod": 1, "log": 0, "log1p": 0, "power": 0, "sqrt": 0}.get(name)
    inputs = [
        Given((N, 19), between=(0.5, 2) if i == positive else None) for i in range(definition.arity)
    ]
    if name == "select":
        inputs[0] = Given((N, 19), "bool")
    return case(name, p.Elementwise(name), *inputs, dtypes=dtypes)


SCALAR_CASES = [_scalar_case(*entry) for entry in p.SCALAR_FUNCTIONS.items()]


@ir.Composite
def _polar(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return ops.sqrt(x * x + y * y + 1), x * ops.sin(y)


@ir.Composite
def _cube(x: Tensor) -> Tensor:
    return x * x * x


@_cube.backward
def _(grad: Tensor, x: Tensor) -> Tensor:
    return 3 * grad * x * x


def _casts(x: Tensor) -> list[Tensor]:
    last = "float32" if x.dtype.kind == "i" else x.dtype
    return [abs(x).astype(dtype) for dtype in ("bool", "uint8", "int16", "uint64", last)]


def _gathered_products(x: Tensor, table: Tensor, index: Tensor) -> Tensor:
    return x.apply(p.Contract("nak", "nkr", "nar"), table.apply(p.Gather(0, has_runs=True), index))


def _scattered_products(x: Tensor, y: Tensor, index: Tensor) -> Tensor:
    products = x.apply(p.Contract("nak", "nar", "nkr"), y)
    return products.apply(p.ScatterAdd(0, 5, has_runs=True), index)


S = p.Slide
ALL = "float32 float64 int32"

STRUCTURE_CASES = [
    case("input", lambda x, unused: (x, x), (N, 3), (2,), dtypes="float32 bool"),
    case("const", lambda x: x * np.arange(6, dtype=x.dtype).reshape(2, 3), (2, 3), dtypes=ALL),
    case(
        "const-alone",
        lambda x: ops.as_tensor(np.array([-0.0, 7.5], x.dtype)),
        (1,),
        dtypes="float32 float64",
    ),
    case("size-value", lambda x: x * ((3 * N + 1) // 2), (N,), dtypes="float32 int64"),
    case("iota", lambda x: (x * ir.iota(N), ir.iota(2 * N + 1), ir.iota(0)), (N,)),
    case("cast", _casts, (N, 7), dtypes="float32 float64 int64"),
    case("cast-widening", p.Cast(np.dtype("float64")), (N, 7), dtypes="float32 int64"),
    case("cast-signed", lambda x: (x * 3).astype("int32"), (9,), dtypes="float32 uint8"),
    case("cast-from-bool", lambda x, on: x * on.astype(x.dtype), (9,), Given((9,), "bool")),
    # Linear, so a step that float32 can resolve is exact.
    case("cast-narrowing", p.Cast(np.dtype("float32")), (9,), dtypes="float64", step=1e3),
    case("reshape", p.Reshape((5, 2, 3)), (3, 10), dtypes="float32 uint8"),
    case("reshape-named", p.Reshape((3, 2 * N)), (N, 6)),
    case("reshape-scalar", p.Reshape(()), (1, 1)),
    case("reshape-transposed", lambda x: x.T.reshape(2, 3 * N), (N, 6)),
    case("transpose", p.Transpose((2, 0, 1)), (N, 7, 17), dtypes="float32 float64 bool"),
    case("transpose-ones", p.Transpose((3, 1, 0, 2)), (1, 5, 1, 3)),
    case("flip", p.Flip((0, 2)), (N, 3, 11), dtypes="float32 int16"),
    case("slice", p.Slice((1, 2), (1, 3), (2, 4)), (4, 13), dtypes=ALL),
    case("slice-outside", p.Slice((-1, -3), (2, 2), (N + 1, 9)), (N, 7)),
    case("slice-named-start", p.Slice((N // 2,), (1,), (N - N // 2,)), (N,)),
    case("slice-empty", p.Slice((0, 2), (1, 1), (3, 0)), (3, 4)),
    case("pad", p.Pad((1, 2), (1, 1), (N + 3, 12), 7), (N, 9), dtypes=ALL),
    case("pad-spread", p.Pad((0, 1), (2, 3), (2 * N, 17)), (N, 5)),
    case("pad-cropping", p.Pad((-1, -2), (1, 2), (2, 5)), (4, 6)),
    case("pad-nothing", p.Pad((1,), (1,), (3,), -1), (0,)),
    case("concat", p.Concat(1), (N, 3), (N, 1), (N, 0), (N, 9), dtypes="float32 bool"),
    case("concat-named", p.Concat(0), (N, 3), (2, 3), (N, 3)),
    case("concat-one", p.Concat(0), (3,)),
    case("interleave", p.Interleave((2, 2), (3, 5)), (2, 3), (2, 2), (1, 3), (1, 2)),
    case("interleave-named", p.Interleave((1, 3), (N, 2)), (N, 1), (N, 1), (N, 0)),
    case("broadcast", p.Broadcast((N, 3, 9)), (N, 1, 1), dtypes="float32 int8"),
    case("broadcast-to-named", lambda x, like: x.broadcast_to((N, 5)), (1, 5), (N,)),
    case("broadcast-to-empty", p.Broadcast((0, 2)), (1, 2)),
    case("sum-inner", p.Sum((1,)), (N, 37), dtypes=ALL),
    case("sum-outer", p.Sum((0,)), (N, 37), dtypes="float32 uint8"),
    case("sum-around", p.Sum((0, 2)), (N, 3, 11)),
    case("sum-all", p.Sum((0, 1)), (N, 1031)),
    case("sum-ones", p.Sum((0, 1)), (1, 1, 3)),
    case("sum-empty", p.Sum((1,)), (3, 0)),
    case("max-inner", p.Max((1,)), (N, 37), dtypes=ALL),
    case("max-outer", p.Max((0,)), (7, N, 9), dtypes="float32 uint8"),
    case("max-all", p.Max((0, 1)), (3, 131), dtypes="float32 int64"),
    case("window", p.Window((S(3),)), (N, 11), dtypes="float32 bool"),
    case("window-2d", p.Window((S(3, 2, 1, (1, 2)), S(2, 3, 2, (2, 0))), 5), (N, 2, 7, 9)),
    case("window-cropping", p.Window((S(2, 1, 1, (-1, -2)),)), (3, 9), dtypes="int32"),
    case("window-named", p.Window((S(3, 2, 1, (1, 1)),)), (2, N)),
    case("window-too-wide", p.Window((S(5),)), (2, 3)),
    case("unwindow", p.Unwindow((S(3),), (11,)), (N, 9, 3), dtypes=ALL),
    case(
        "unwindow-2d",
        p.Unwindow((S(3, 2, 1, (1, 2)), S(2, 3, 2, (2, 0))), (7, 9)),
        (N, 4, 3, 3, 2),
    ),
    case("unwindow-gaps", p.Unwindow((S(2, 4, 1, (0, -1)),), (12,)), (2, 3, 2)),
    case("unwindow-named", p.Unwindow((S(3, 1, 1, (1, 1)),), (N,)), (2, N, 3)),
    case("gather", p.Gather(0), (5, 9), index(N, 3), dtypes="float32 float64 bool"),
    case("gather-batched", p.Gather(1), (N, 5), index(N, 11, dtype="int32")),
    case("gather-unsigned", p.Gather(0), (N, 2), index(7, dtype="uint8", between=(0, 6))),
    case("gather-one", p.Gather(0), (5, 3), index(between=(0, 4))),
    case("gather-far", p.Gather(0), (5,), index(9, between=(-(2**62), 2**62))),
    case("scatter-add", p.ScatterAdd(0, 5), (N, 7, 9), index(N, 7), dtypes=ALL),
    case("scatter-add-batched", p.ScatterAdd(1, 5), (N, 33), index(N, 33, dtype="int8")),
    case("scatter-add-named", lambda x, i, like: ops.scatter_add(x, i, N), (9, 2), index(9), (N,)),
    case("gather-runs", _gathered_products, (N, 3, 5), (5, 5, 9), index(N)),
    case("scatter-add-runs", _scattered_products, (N, 3, 5), (N, 3, 9), index(N), dtypes=ALL),
    case("scatter-add-far", p.ScatterAdd(0, 5), (9,), index(9, between=(-(2**62), 2**62))),
    case(
        "scatter-max",
        lambda x, i: ops.maximum(ops.scatter_max(x, i, 5), -9),
        (N, 7, 9),
        index(N, 7),
        dtypes=ALL,
    ),
    case(
        "scatter-max-batched",
        p.ScatterMax(1, 5),
        Given((N, 33), "int64"),
        index(N, 33),
        dtypes="int64",
    ),
    case(
        "tally", p.Tally(5), Given((N, 300), "int64"), index(N, 300, dtype="int8"), dtypes="int64"
    ),
    case("tally-named", p.Tally(1), Given((N,), "uint8"), index(N), dtypes="uint8"),
    case("random", p.Random(), *[Given((N, 19), "uint64", (0, 2**63 - 1))] * 2, dtypes="uint64"),
    case("chacha20", p.ChaCha20(), *[Given((N, 3), "uint64", (0, 2**63 - 1))] * 6, dtypes="uint64"),
    case("contract-matrices", p.Contract("mk", "kn", "mn"), (N, 19), (19, 35), dtypes=ALL),
    case("contract-transposed", p.Contract("km", "nk", "nm"), (N, 13), (7, N)),
    case("contract-batched", p.Contract("bmk", "kbn", "mbn"), (N, 7, 3), (3, N, 9)),
    case("contract-two-sums", p.Contract("mij", "jni", "mn"), (5, 3, N), (N, 17, 3)),
    case("contract-vector", p.Contract("mk", "k", "m"), (11, 21), (21,)),
    case("contract-dot", p.Contract("k", "k", ""), (N,), (N,)),
    case("contract-outer", p.Contract("m", "n", "nm"), (5,), (9,)),
    case("contract-pointwise", p.Contract("ab", "ba", "ab"), (3, 5), (5, 3)),
    case("contract-ones", p.Contract("mk", "kn", "mn"), (1, 1), (1, 1)),
    case("contract-empty", p.Contract("mk", "kn", "mn"), (3, 0), (0, 4)),
    case("call", _polar, (N, 3), (N, 3)),
    case("call-one-output", lambda x: _polar(x, x * x)[1], (5,)),
    case("call-with-rule", lambda x: _cube(_cube(x) / 4), (N, 3)),
    case("scan-plain", _decayed, (3,), (N, 3)),
    case("check", lambda x: ops.check(x, ~(x > 9) | (x > 0), "never") * 2, (N, 3)),
]

CASES = SCALAR_CASES + STRUCTURE_CASES
