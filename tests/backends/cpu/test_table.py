"""The table of a stage's launches, and the runner that interprets it."""

import itertools

import numpy as np
import pytest

from pullback.backends import backend_for
from pullback.ir import sizes
from pullback.ir.kernels import Buffer, Guard, Load, MapReduce, Plan, Store, scalars
from pullback.ir.sizes import Name
from pullback.ir.types import INT64


def run(plan, arrays, values=()):
    backend_for("cpu").compile(plan).run([x.ctypes.data for x in arrays], values)


def test_it_computes_sizes_as_python_does():
    m, n = sizes.named("m"), sizes.named("n")
    lengths = [
        m * n * n + 3 * m + 1,
        sizes.maximum((m - 7 * n) // 3 + 20, 0),
        sizes.minimum(m * m, n + 4),
        m // (n + 1) + sizes.ceil_divide(n, m + 1),
    ]
    # Temporaries of these lengths are live together, so a wrong offset or count spoils a sum.
    total, fills, sums = Buffer("total", INT64, len(lengths)), [], []
    for number, length in enumerate(lengths):
        i, temporary = Name("%i", 5000 * length), Buffer("t", INT64, 5000 * length)
        fills.append(
            MapReduce((i,), (Store(temporary, i.size, scalars.literal(number + 1, INT64)),))
        )
        sums.append(MapReduce((i,), (Store(total, number, Load(temporary, i.size, ()), "add"),)))
    stage = backend_for("cpu").compile(Plan((total,), {}, (*fills, *sums), {"m": 4, "n": 4}))
    for values in itertools.product((0, 1, 5), (0, 2, 11)):
        stage.run([(found := np.empty(len(lengths), INT64)).ctypes.data], values)
        named = dict(zip("mn", values, strict=True))
        expected = [5000 * (i + 1) * sizes.evaluate(x, named) for i, x in enumerate(lengths)]
        assert found.tolist() == expected


def test_a_kernel_takes_any_number_of_buffers():
    *inputs, y = (Buffer(f"x{i}", INT64, 1 if i < 150 else 150) for i in range(151))
    kernel = MapReduce((), tuple(Store(y, i, Load(x, 0, ())) for i, x in enumerate(inputs)))
    given, found = np.arange(150).reshape(150, 1) * 3, np.empty(150, INT64)
    run(Plan((*inputs, y), {}, (kernel,), {}), [*given, found])
    np.testing.assert_array_equal(found, given.ravel())


@pytest.mark.parametrize(("verdicts", "expected"), [((-1, -1), 7), ((0, -1), 0), ((-1, 3), 0)])
def test_it_leaves_at_a_guard_that_fails(verdicts, expected):
    a, b, y = (Buffer(name, INT64, 1) for name in "aby")
    kernel = MapReduce((), (Store(y, 0, scalars.literal(7, INT64)),))
    arrays = np.array([*verdicts, 0]).reshape(3, 1)
    run(Plan((a, b, y), {}, (Guard([a, b]), kernel), {}), arrays)
    assert arrays[2] == expected
