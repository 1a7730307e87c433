"""Casts to and from the 16-bit floats give torch's bits, with and without hardware for them."""

import platform
import re

import numpy as np
import pytest
import torch
from plans import plan_of

import pullback as pb
from pullback import ops
from pullback.backends.cpu import machine
from pullback.backends.cpu.codegen.functions import kernel_module
from pullback.backends.cpu.schedule import Context, schedule
from pullback.ir import TensorType
from pullback.ir.types import BFLOAT16, FLOAT16

WITHOUT_F16C = ["cpu:x86-64"] if platform.machine() == "x86_64" else []
SLOW = [pytest.param(target, marks=pytest.mark.slow) for target in ("cuda-sim", "cpu:wasm32")]
TARGETS = ["reference", "cpu", *WITHOUT_F16C, *SLOW]


def all_values(dtype):
    return torch.arange(1 << 16).to(torch.int16).view(getattr(torch, dtype.name))


def around_ties(dtype):
    """Each value, each midpoint between two, the float32 on either side, and any other bits."""
    values = all_values(dtype).double().nan_to_num(0, 0, 0).unique()
    beyond = 2 * values[-1:] - values[-2:-1]
    values = torch.cat([-beyond, values, beyond])
    ties = ((values[1:] + values[:-1]) / 2).float().view(torch.int32)
    anything = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, 50001, np.int32)
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32)
    bits = torch.cat([ties - 1, ties, ties + 1, torch.tensor(anything), nans])
    return torch.cat([bits.view(torch.float32), all_values(dtype).float()])


def assert_same_bits(found, expected):
    assert found.dtype == expected.dtype and torch.equal(found.isnan(), expected.isnan())
    found, expected = (x.masked_fill(x.isnan(), 0).view(torch.uint8) for x in (found, expected))
    assert torch.equal(found, expected)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_every_value_widens_and_every_tie_rounds_to_even(target, dtype):
    narrow, wide = all_values(dtype), around_ties(dtype)
    # Rounded straight to 16 bits, these would not go to the even neighbour.
    doubles = wide.double() * (1 + 2.0**-40)
    integers = torch.arange(-70000, 70000)
    other = FLOAT16 if dtype == BFLOAT16 else BFLOAT16

    def casts(narrow, *wider):
        widened = [narrow.astype(x) for x in ("float32", "float64", other)]
        return [*widened, *(x.astype(dtype) for x in wider)]

    found = pb.compile(casts, target=target)(narrow, wide, doubles, integers)
    for y, x in zip(found, [narrow] * 3 + [wide, doubles, integers], strict=True):
        assert_same_bits(y, x.float().to(y.dtype))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_numpy_arrays_pass_in_and_out_with_any_strides(dtype):
    x = np.linspace(-3, 3, 77).reshape(7, 11).astype(dtype)[::-1].T
    doubled, whole, signs = pb.compile(lambda x: (x + x, x.astype("int32"), x.astype(bool)))(x)
    assert doubled.dtype == dtype and (doubled.astype("f") == 2 * x.astype("f")).all()
    assert (whole == x.astype("f").astype("int32")).all() and (signs == (x.astype("f") != 0)).all()


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_only_a_rounding_that_changes_nothing_is_left_out(dtype):
    def chain(x, y):
        exact = ops.where(y > 0, -ops.relu(x.widened()), 0.5)
        choices = exact, ops.where(y > 0, exact, 0.1), ops.where(y > 0, exact, y)
        return [z.astype(dtype).widened() for z in choices]

    x, y = np.linspace(-3, 3, 50).astype(dtype), np.sin(np.arange(50, dtype="f"))
    found, expected = (pb.compile(chain, target=t)(x, y) for t in ("cpu", "reference"))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", ["SSE", "AVX2", "AVX512", "NEON"])
def test_no_processor_needs_a_helper_of_libgcc(name):
    def casts(h, d, i):
        wide = h.astype("float64") * d + (h * h + h).astype("int64").astype("float64")
        return wide.astype(FLOAT16) + i.astype(FLOAT16), wide.astype(BFLOAT16)

    processor = getattr(machine, name)
    for shape in (), (37,):
        plan = plan_of(casts, *(TensorType(shape, np.dtype(x)) for x in ("f2", "f8", "i8")))
        (kernel,) = (x for step in plan.steps for x in schedule(step, Context(processor, {})))
        assembly = kernel_module("casts", kernel, [], processor).listings()["s"]
        assert not re.findall(r"(?:call|bl|jmp)\w*\s.*__.*", assembly)
        assert (name == "SSE") != bool(re.search(r"cvtps2ph|fcvtn?\s+(h|v\d+\.4h)", assembly))
