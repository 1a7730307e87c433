"""Every other primitive against the reference backend, with fixed sizes and with named ones."""

import inspect

import numpy as np
import pytest
from marks import slowly
from onnx_running import assert_matches_reference, exported, random_array, traced

from pullback import ops
from pullback.compiler.transforms.autodiff import gradients
from pullback.ir import Composite, as_tensor, iota, named, sizes
from pullback.ir import primitives as p
from pullback.ir.types import DTYPES

n, m = named("n"), named("m")
NUMBERS = [dtype for dtype in DTYPES if dtype.kind != "b"]
SLIDES = (p.Slide(2, 2, 1, (1, 0)), p.Slide(3, 1, 2, (3, -1)))


def interleaved(x):
    weave = p.Interleave((2, 1, 3), x.shape)
    first, *rest = (x.apply(phase) for phase in weave.phases)
    return first.apply(weave, *rest)


def index_like(shape):
    """Runs from below 0 to beyond the rows, with repeats."""
    return (iota(sizes.product(shape)) * 5 % 9 - 2).reshape(shape)


# Each is a function of one tensor [n, 3, m].
MOVES = {
    "scan": lambda x: ops.scan(lambda h, row: (row, h), ops.ones(x.shape[1:], x.dtype), x, True),
    "reshape": lambda x: [x.reshape(x.size), x.reshape(x.shape[::-1]), x.reshape(3, -1)],
    "transpose": lambda x: [x.transpose(2, 0, 1), x[None].T, x[:, :1].transpose(1, 0, 2)],
    "flip": lambda x: [ops.flip(x), ops.flip(x, 1), ops.flip(x, [])],
    "broadcast": lambda x: x[:, :1, None].broadcast_to((x.shape[0], 2, *x.shape[::2])),
    "concat": lambda x: [ops.concat([x, x[::2]]), ops.concat([x[:, :0], x], 1)],
    "subscript": lambda x: [x[1:, ::2, :-2], x[::-2, 1], x[:, 3:]],
    "slice": lambda x: x.apply(p.Slice((-3, 1, 2), (2, 1, 3), (x.shape[0] + 1, 4, 2))),
    "pad": lambda x: x.apply(p.Pad((-1, 1, 2), (2, 1, 3), (x.shape[0], 5, 2 * x.shape[2]), 1)),
    "interleave": interleaved,
    "window": lambda x: [x.apply(p.Window(SLIDES, 1)), x.apply(p.Window(SLIDES[:1]))],
    "gather": lambda x: [
        ops.gather(x, index_like((2, 5))),
        ops.gather(x, index_like((x.shape[0], 4)).astype("int8"), batch=1),
        ops.gather(x, index_like(x.shape[:2]).astype("uint64"), batch=2),
        ops.gather(x, 1),
    ],
    "max": lambda x: [x.max(), x.max(0), x.max((0, 2), keepdims=True), x.max(1)],
    "leaves": lambda x: [iota(x.size), iota(3), x.shape[0] * 2, np.ones((2, 2), x.dtype), x, x],
    "chacha20": lambda x: (k := (x > 0).astype("uint64")).apply(p.ChaCha20(), *[k - 7] * 5),
    "random": lambda x: [ops.random_bits(x.size, x.shape), ops.random_uniform(7, x.shape)],
    "check": lambda x: ops.check(x, True, "never fails"),
    "call": Composite(lambda x: (x.T, x[1:])),
}
SUMS = {
    "sum": lambda x: [x.apply(p.Sum(axes)) for axes in [(0,), (1,), (0, 2), (0, 1, 2)]],
    "unwindow": lambda x: [
        x.apply(p.Window(slides)).apply(p.Unwindow(slides, x.shape[-len(slides) :]))
        for slides in (SLIDES, SLIDES[1:])
    ],
    "scatter_add": lambda x: [
        ops.scatter_add(x, index_like(x.shape[:1]), 4),
        ops.scatter_add(x, index_like(x.shape[:2]), x.shape[2], batch=1),
        ops.scatter_add(x, index_like(x.shape), 3, batch=2),
        ops.scatter_add(x, 1, 2),
    ],
    "scatter_max": lambda x: [
        ops.scatter_max(x, index_like(x.shape[:1]), 4),
        ops.scatter_max(x, index_like(x.shape), 3, batch=2),
    ],
    "tally": lambda x: (x > 0).astype("int32").apply(p.Tally(4), index_like(x.shape)),
    "cumsum": lambda x: [ops.cumsum(x, 0), ops.cumsum(x)],
    "sort": lambda x: [ops.sort(x), ops.sort(x, 1, descending=True)],
    "contract": lambda x: [
        x.apply(p.Contract(*labels.split(",")), x)
        for labels in [
            "abc,abc,",
            "abc,abc,ca",
            "abc,abc,bca",
            "abc,dbc,da",
            "abc,adc,adb",
            "abc,dec,abde",
            "abc,dec,bdcae",
            "abc,abd,dc",
        ]
    ],
}
CASES = MOVES | SUMS


def test_the_cases_cover_every_primitive():
    x = random_array(4, 3, 5)
    graphs = [traced(case, x, shapes=[(n, 3, m)]) for case in CASES.values()]
    covered = {type(node.op) for graph in graphs for node in graph.nodes}
    classes = [value for value in vars(p).values() if inspect.isclass(value)]
    assert covered == {c for c in classes if hasattr(c, "infer") and not c.__subclasses__()}


@pytest.mark.parametrize("name", [*(x for x in CASES if x != "chacha20"), *slowly("chacha20")])
def test_in_every_dtype(name):
    arrays = [random_array(4, 3, 5, dtype=d) for d in (DTYPES if name in MOVES else NUMBERS)]
    assert_matches_reference(lambda *tensors: list(map(CASES[name], tensors)), *arrays)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
@pytest.mark.parametrize("name", CASES)
def test_with_named_sizes(name, dtype):
    lengths = [(4, 5), (1, 1), (7, 2), (0, 6), (3, 0), (0, 0)]
    first, *rest = ([random_array(a, 3, b, dtype=dtype)] for a, b in lengths)
    assert_matches_reference(CASES[name], *first, shapes=[(n, 3, m)], also=rest)


@pytest.mark.parametrize("shape", [(0, 3, 5), (4, 3, 0), (1, 3, 1)])
@pytest.mark.parametrize("name", CASES)
def test_with_fixed_sizes_of_zero_and_one(name, shape):
    assert_matches_reference(CASES[name], random_array(*shape))


@pytest.mark.parametrize("name", sorted(set(CASES) - {"leaves", "random"}))
def test_gradients(name):
    def gradient(x):
        results = CASES[name](x)
        results = list(results) if isinstance(results, list | tuple) else [results]
        return gradients(results, [ops.sin(y) for y in results], [x])

    also = [[random_array(2, 3, 7)], [random_array(0, 3, 4)]]
    assert_matches_reference(gradient, random_array(4, 3, 5), shapes=[(n, 3, m)], also=also)


def test_size_expressions():
    def expressions(x):
        listed = [n * m - 2 * n + 1, (n - 5) // 3, (n - 4) // m, n % 4]
        return [as_tensor(size) for size in [*listed, sizes.minimum(n, m), sizes.maximum(n, 3)]]

    first, *rest = ([np.zeros(shape)] for shape in [(0, 0), (1, 2), (3, 0), (9, 4)])
    assert_matches_reference(expressions, *first, shapes=[(n, m)], also=rest)


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_of_movement(seed):
    def chain(x):
        random = np.random.default_rng(seed)
        for step in random.integers(4, size=6):
            wide = [size for size in x.shape if size != 1]
            if step == 0:
                x = x.reshape([wide[i] for i in random.permutation(len(wide))])
            elif step == 1:
                wide.insert(random.integers(len(wide) + 1), 1)
                x = x.reshape(wide)
            else:
                x = x.transpose(random.permutation(x.ndim).tolist())
        return x

    assert_matches_reference(chain, random_array(2, 1, 3, 3), shapes=[(n, 1, 3, 3)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_wins_a_maximum_wherever_it_stands(dtype):
    x = random_array(20, 20, dtype=dtype)
    x[np.arange(17), np.arange(17)] = np.nan
    x[17], x[18, :2] = -np.inf, [np.inf, -np.inf]
    assert_matches_reference(lambda x: [x.max(0), x.max(1), x.max()], x)


def test_an_index_out_of_range_reads_zero_even_beside_nan():
    table, index = np.array([np.nan, 2, np.inf], "float32"), np.array([-1, -3, 1, 3, 2**40])
    (picked,) = exported(traced(ops.gather, table, index))(table, index).values()
    np.testing.assert_array_equal(picked, [0, 0, 2, 0, 0])


def test_duplicate_indices_all_count_with_several_threads():
    values, index = np.ones((100_000, 8), "float32"), np.arange(100_000) % 4 - 1
    file = exported(traced(lambda v, i: ops.scatter_add(v, i, 2), values, index))
    assert "ScatterND" not in file.operators
    np.testing.assert_array_equal(file(values, index)["y0"], np.full((2, 8), 25_000))


@pytest.mark.parametrize("bad", [-1, 4])
def test_a_failed_check_stops_the_run_with_its_message(bad):
    table, index = random_array(4, 3), np.array([0, 3, 1])
    file = assert_matches_reference(
        lambda table, index: [ops.take(table, index), ops.take(table, 3 - index)],
        table,
        index,
        shapes=[(4, 3), (n,)],
        also=[(table, index[:0])],
    )
    with pytest.raises(Exception, match=r"take: expected an index in \[0, 4\)"):
        file(table, np.array([0, bad]))


def test_a_linear_layer_and_its_gradients_are_three_matrix_products():
    def layer(x, weight, grad):
        y = ops.linear(x, weight)
        return y, gradients([y], [grad], [x, weight])

    arrays = random_array(5, 3), random_array(4, 3), random_array(5, 4)
    file = assert_matches_reference(layer, *arrays, shapes=[(n, 3), (4, 3), (n, 4)])
    assert file.operators == {"MatMul": 3, "Transpose": 2}
