"""The tracing tensor against numpy, and what it refuses."""

import numpy as np
import pytest
from differences import program_for, run

from pullback import ir, ops
from pullback.ir.errors import (
    ArgumentError,
    DTypeError,
    OutOfRangeError,
    ShapeError,
    TracingError,
    UnsupportedError,
)

N = ir.named("n")
X = np.random.default_rng(0).uniform(0.5, 2, (4, 5, 3))

EXPRESSIONS = [
    "2 - x / 3 + 1 / x",
    "x ** 3 + x ** 0.5 + 2 ** x + x ** -1",
    "abs(-x) * np.arange(3.0)",
    "np.arange(3.0) - x",
    "((x > 1) & (x <= 1.5)) | ~(x != x[0]) | (x < 0.6) | (x >= 1.9) | (x == x[1])",
    "(x * 9 - 9).astype('int64') // 4 + (x * 9 - 9).astype('int64') % -3",
    "x.T",
    "x.transpose(1, -1, 0).reshape(-1, 4)",
    "x.sum((0, -1), keepdims=True) + x.mean(0) * x.max()",
    "(x > 1).sum(1)",
    "x @ x[0].T",
    "x[0, 0] @ x[:, :3]",
    "x[1, -2]",
    "x[..., None, 1:]",
    "x[::-1, 1::2]",
    "x[-3:9, 3:0:-2]",
    "x[3:1]",
    "x[:, -9:-1:3]",
    "sum(row for row in x)",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expressions_mean_what_they_do_in_numpy(expression):
    function = eval(f"lambda x: {expression}")
    np.testing.assert_allclose(run(function, X)[0], function(X), rtol=1e-13, strict=True)


@pytest.mark.parametrize("key", np.s_[1:, :-1, ::2, -2:, ::-1, 3:0:-2, 1:3], ids=str)
def test_slices_of_a_named_axis(key):
    program = program_for(lambda x: x[key], [ir.TensorType((N,), X.dtype)])
    for n in range(7):
        x = np.arange(n, dtype=X.dtype)
        np.testing.assert_array_equal(program(x)[0], x[key], strict=True)


@pytest.mark.parametrize(
    ("dtype", "other", "expected"),
    [
        ("float32", 0.1, "float32"),
        ("float64", 0.1, "float64"),
        ("int8", 1, "int8"),
        ("int64", 0.5, "float32"),
        ("bool", 2, "int64"),
        ("float32", np.ones(2, "int64"), "float32"),
        ("float32", np.ones(2, "float64"), "float64"),
        ("uint8", np.ones(2, "int8"), "int16"),
        ("float32", N, "float32"),
    ],
)
def test_promotion(dtype, other, expected):
    assert (ir.placeholder("x", [2], dtype) * other).dtype == expected


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("1 if x.sum() > 0 else 2", TracingError, "`where` in place of `if`"),
        ("float(x.sum())", TracingError, "has no data"),
        ("np.asarray(x)", TracingError, "has no data"),
        ("len(x)", TracingError, "size n is known only at call time"),
        ("x[N - 2]", TracingError, "from the start or the end"),
        ("x + np.ones(4)", ShapeError, r"add: cannot broadcast \[n, 3\] with \[4\]"),
        ("x + np.ones((2, 3))", ShapeError, "cannot broadcast"),
        ("x @ x", ShapeError, "matmul: expected"),
        ("x.reshape(2, -1)", ShapeError, "cannot infer"),
        ("x.sum(2)", OutOfRangeError, "axis 2 is out of range"),
        ("x.sum((1, -1))", ShapeError, "distinct axes"),
        ("x[:, 3]", OutOfRangeError, "index 3 is out of range for axis 1"),
        ("x[0, 0, 0]", OutOfRangeError, "too many indices"),
        ("x[x > 0]", DTypeError, "pullback.ops.take"),
        ("x + 'one'", DTypeError, "got str"),
        ("x.astype('complex64')", DTypeError, "got complex64"),
        ("x.astype('uint8') + 256", DTypeError, "does not fit"),
    ],
)
def test_tracing_errors(expression, error, message):
    with pytest.raises(error, match=message):
        eval(expression, {"x": ir.placeholder("x", [N, 3], "float32"), "np": np, "N": N})


def test_a_composite_takes_nested_arguments_and_reads_the_enclosing_trace():
    def outer(x, y):
        @ir.Composite
        def inner(pair, *, power=2):
            return {"sum": pair[0] + pair[1] ** power, "outside": ops.exp(y)}

        return inner((x, y), power=3)

    total, outside = run(outer, X, X + 1)
    np.testing.assert_allclose(total, X + (X + 1) ** 3)
    np.testing.assert_allclose(outside, np.exp(X + 1))


def test_a_composite_with_a_rule_cannot_read_the_enclosing_trace():
    x = ir.placeholder("x", [3], "float32")
    scaled = ir.Composite(lambda y: x * y)
    scaled.backward(lambda grad, y: grad * x)
    with pytest.raises(UnsupportedError, match="must be an argument"):
        scaled(-x)
    with pytest.raises(ArgumentError, match="too many positional arguments"):
        scaled(x, x)
