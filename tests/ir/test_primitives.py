"""Every primitive's shape rule, and its derivative against finite differences."""

import numpy as np
import pytest
from differences import check_derivatives, run

from pullback import ir, ops
from pullback.compiler.transforms.autodiff import gradients
from pullback.conformance.primitives import CASES, SCALAR_CASES, STRUCTURE_CASES
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError

# stop_gradient disagrees with differences on purpose, and has a test of its own.
DIFFERENTIABLE = STRUCTURE_CASES + [
    case for case in SCALAR_CASES if "float64" in case.dtypes and case.name != "stop_gradient"
]


def concrete_primitives(base=ir.Primitive):
    for kind in base.__subclasses__():
        if kind.__module__.startswith(p.__name__) and not kind.__subclasses__():
            yield kind
        yield from concrete_primitives(kind)


def test_the_table_covers_every_primitive_and_scalar_function():
    used = set()
    for case in CASES:
        types = {f"x{i}": type for i, type in enumerate(case.types(case.dtypes[0]))}
        used |= {node.op for node in ir.trace(case.function, types).nodes}
    assert {type(op) for op in used} == set(concrete_primitives())
    assert {op.function for op in used if isinstance(op, p.Elementwise)} == set(p.SCALAR_FUNCTIONS)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_first_and_second_derivatives(case):
    first, *rest = (
        case.draw("float64", n) for n in ((5, 0, 1) if case in STRUCTURE_CASES else [3])
    )
    check_derivatives(case.function, first, case.types("float64"), step=case.step, others=rest)


def slopes(function, *values):
    def summed(*inputs):
        y = function(*inputs)
        return gradients([y], [ops.ones_like(y)], inputs)

    return [g.tolist() for g in run(summed, *(np.array(v, float) for v in values))]


@pytest.mark.parametrize(
    ("function", "inputs", "expected"),
    [
        (lambda x: x * ops.stop_gradient(x), [[3]], [[3]]),
        (ops.relu, [[-1, 0, 1]], [[0, 0, 1]]),
        (ops.abs, [[-2, 0, 2]], [[-1, 0, 1]]),
        (lambda x: ops.clip(x, 0, 1), [[-1, 0, 1, 2]], [[0, 1, 1, 0]]),
        (ops.maximum, [[1, 2, 3], [2, 2, 2]], [[0, 0.5, 1], [1, 0.5, 0]]),
        (ops.minimum, [[1, 2, 3], [2, 2, 2]], [[1, 0.5, 0], [0, 0.5, 1]]),
        (ops.max, [[4, 1, 4, 4, 4]], [[0.25, 0, 0.25, 0.25, 0.25]]),
        (ops.power, [[0, 0, 0], [0, 1, 2]], [[0, 1, 0], [0, 0, 0]]),
        (lambda x, y: ops.where(x > 0, x, y), [[1, -1], [np.nan, 2]], [[1, 0], [0, 1]]),
    ],
)
def test_conventions_where_differences_cannot_tell(function, inputs, expected):
    assert slopes(function, *inputs) == expected


def given(*shape, dtype="float32"):
    return ir.placeholder("x", shape, dtype)


@pytest.mark.parametrize(
    ("op", "inputs", "error"),
    [
        (p.Reshape((4,)), [given(2, 3)], ShapeError),
        (p.Transpose((0, 0)), [given(2, 2)], ShapeError),
        (p.Flip((2,)), [given(2, 2)], ShapeError),
        (p.Slice((0,), (0,), (1,)), [given(2)], ShapeError),
        (p.Pad((0,), (1,), (4,)), [given(2, 2)], ShapeError),
        (p.Concat(0), [given(2, 3), given(2, 4)], ShapeError),
        (p.Interleave((2,), (5,)), [given(2), given(3)], ShapeError),
        (p.Broadcast((4, 3)), [given(2, 3)], ShapeError),
        (p.Sum((1, 0)), [given(2, 3)], ShapeError),
        (p.Max((0,)), [given(2, dtype="bool")], DTypeError),
        (p.Window((p.Slide(1), p.Slide(1))), [given(3)], ShapeError),
        (p.Unwindow((p.Slide(2),), (5,)), [given(3, 2)], ShapeError),
        (p.Gather(0), [given(3), given(2)], DTypeError),
        (p.Gather(1), [given(3, 4), given(2, dtype="int64")], ShapeError),
        (p.ScatterAdd(0, 5), [given(3), given(2, dtype="int64")], ShapeError),
        (p.Tally(5), [given(3), given(3, dtype="int64")], DTypeError),
        (p.Tally(5), [given(3, dtype="int64"), given(2, dtype="int64")], ShapeError),
        (p.Tally(0), [given(3, dtype="int64"), given(3, dtype="int64")], ShapeError),
        (p.Contract("ab", "bc", "ac"), [given(2, 3), given(4, 5)], ShapeError),
        (p.Contract("ab", "bc", "a"), [given(2, 3), given(3, 5)], ShapeError),
        (p.Contract("a", "a", ""), [given(2), given(2, dtype="float64")], DTypeError),
        (p.Elementwise("add"), [given(2), given(1)], ShapeError),
        (p.Elementwise("exp"), [given(2, dtype="int32")], DTypeError),
        (p.Elementwise("select"), [given(2), given(2), given(2)], DTypeError),
        (p.Check("no", ArgumentError), [given(2), given(2)], ShapeError),
    ],
    ids=lambda value: value.name if isinstance(value, ir.Primitive) else "",
)
def test_inputs_that_do_not_fit_are_refused(op, inputs, error):
    with pytest.raises(error, match=f"^{op.name}: expected .*, got "):
        inputs[0].apply(op, *inputs[1:])
