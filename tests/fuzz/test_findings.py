"""The smallest case of each kind of fault that random graphs have found."""

import dataclasses

import numpy as np
import pytest
import scipy.special
import torch
from onnx_running import exported, traced

import pullback as pb
from pullback import ops
from pullback.backends.cpu import machine
from pullback.backends.cpu.guard_pages import GuardPageBackend
from pullback.compiler import driver
from pullback.ir import named
from pullback.ir import primitives as p

rng = np.random.default_rng(0)


def test_a_product_has_the_same_bits_in_every_kernel():
    def shares(x, scale):
        return ops.softmax(x * scale, 1)

    # Fused into `x * scale - max`, the product's rounding error alone would overflow exp.
    x, scale = rng.uniform(1e12, 2e12, (5, 40)).astype("float32"), np.float32([0.3])
    expected = torch.softmax(torch.from_numpy(x * scale), 1)
    np.testing.assert_array_equal(pb.compile(shares)(x, scale), expected)


@pytest.mark.parametrize("rows", [3, 30])
@pytest.mark.parametrize("columns", [3, 9])
def test_two_gathers_whose_rows_lie_across_each_other(rows, columns):
    def both_ways(table, picks):
        found = ops.gather(table.T, picks)
        return ops.maximum(found, found.transpose(0, 2, 1))

    arrays = rng.standard_normal((columns, rows)), rng.integers(rows, size=(4, columns))
    found = arrays[0].T[arrays[1]]
    expected = np.maximum(found, found.transpose(0, 2, 1))
    np.testing.assert_array_equal(pb.compile(both_ways, "cpu:check")(*arrays), expected)


def test_gathered_values_scattered_to_a_constant_row_leave_the_others_zero():
    def spread(table, pick):
        values = ops.gather(table, pick)
        return values.apply(p.ScatterAdd(2, 3), ops.full(values.shape, 1, "int64"))

    table, expected = rng.standard_normal((4, 5, 9)), np.zeros((5, 9, 3))
    expected[..., 1] = table[2]
    np.testing.assert_array_equal(pb.compile(spread, "cpu:check")(table, np.array(2)), expected)


@pytest.mark.parametrize("narrow", ["int8", "uint16", "int32"])
@pytest.mark.parametrize("wide", ["int32", "int64"])
def test_narrowed_integers_whose_last_vector_has_one_lane(wide, narrow):
    x = np.arange(17, dtype=wide)
    found = pb.compile(lambda x: (x * x).astype(narrow), "cpu:check")(x)
    np.testing.assert_array_equal(found, (x * x).astype(narrow))


def test_strided_loads_whose_masks_are_partly_constant(monkeypatch):
    def corners(x):
        return x.apply(p.Window((p.Slide(1, 2, 1, (1, 3)), p.Slide(1, 3, 1, (2, 0)))))

    wide = dataclasses.replace(machine.this_machine(), vector_bytes=64, registers=32)
    monkeypatch.setattr(driver, "backend_for", lambda target: GuardPageBackend(wide))
    x, y = rng.standard_normal((2, 17, 9))
    found = pb.compile(lambda x, y: corners(x) * corners(y), "fenced:64")(x, y)
    np.testing.assert_array_equal(found[..., 0, 0], np.pad(x * y, [(1, 3), (2, 0)])[::2, ::3])


@pytest.mark.parametrize("target", ["cpu:check", pytest.param("cuda-sim", marks=pytest.mark.slow)])
@pytest.mark.parametrize("far", [-(2**63), 2**63 - 1])
def test_a_constant_row_whose_address_overflows(far, target):
    def moved(x):
        rows = ops.full((x.shape[0],), far, "int64")
        return x.apply(p.ScatterAdd(0, x.shape[0]), rows), x.apply(p.Gather(0), rows)

    found = pb.compile(moved, target, dynamic_axes={"x": {0: "n"}})(np.ones((5, 8)))
    np.testing.assert_array_equal(found, np.zeros((2, 5, 8)))


@pytest.mark.parametrize("inner", [8, 256])
def test_a_prepared_weight_stays_whole_among_strips(inner, monkeypatch):
    def gated(x, w, a, b):
        gate = ops.softmax(w, 0)
        return ((x * gate) @ a) @ b + (x @ a @ b) * gate

    small = dataclasses.replace(machine.this_machine(), cache_bytes=1 << 14)
    monkeypatch.setattr(driver, "backend_for", lambda target: GuardPageBackend(small))
    shapes = (1024, 64), (1024, 64), (64, inner), (inner, 64)
    x, w, a, b = arrays = list(map(rng.standard_normal, shapes))
    (found,) = driver.compile_graph(traced(gated, *arrays), frozen=[1])(*arrays)
    gate = scipy.special.softmax(w, 0)
    np.testing.assert_allclose(found, (x * gate) @ a @ b + (x @ a @ b) * gate, atol=1e-12)


def test_a_view_of_an_interleaved_scalar():
    woven = pb.compile(lambda x: (x + 1).apply(p.Interleave((), ())).reshape(1))
    assert woven(np.array(2.0)).tolist() == [3]


def test_a_product_of_a_window_over_no_axes():
    square = pb.compile(lambda x: x.apply(p.Window(())).apply(p.Contract("", "", ""), x))
    assert square(np.array(3.0)) == 9


def test_a_sum_over_an_empty_axis_and_a_named_one():
    total = pb.compile(lambda x: ops.sum(x) + 1, dynamic_axes={"x": {1: "n"}})
    assert total(np.ones((0, 5))) == 1


def test_an_exported_broadcast_to_an_empty_axis_and_a_named_one():
    x = np.ones((3, 1))
    graph = traced(
        lambda x: -(x.broadcast_to((x.shape[0], 0)).reshape(0)), x, shapes=[(named("n"), 1)]
    )
    (y,) = exported(graph)(x).values()
    assert y.shape == (0,)


def test_the_exported_erf_in_float64_is_right_to_its_last_bits():
    x = np.linspace(-7, 7, 1001)
    (y,) = exported(traced(ops.erf, x))(x).values()
    np.testing.assert_allclose(y, scipy.special.erf(x), rtol=0, atol=1.5e-15)
