"""What ONNX's node tests leave out: dynamic axes, functions, gradients and refusals."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx_models import model_of
from onnx_running import assert_same_arrays, random_array

import pullback as pb
from pullback.compiler.driver import compile_graph
from pullback.compiler.frontends.onnx.importer import import_model
from pullback.compiler.frontends.onnx.reading import read
from pullback.ir import Graph
from pullback.onnx.gradient import differentiate


def runner(inputs, outputs, values):
    graph = Graph(tuple(x.node for x in inputs.values()), tuple(y.node for y in outputs.values()))
    program = compile_graph(graph, "reference")
    return lambda **feed: program(*(np.asarray((values | feed)[name]) for name in inputs))


def imported(model):
    """One graph for all sizes."""
    found = import_model(read(model))
    return runner(found.leaves, found.outputs, found.values)


def gradient_of(model, *wrt):
    found = differentiate(read(model), wrt)
    outputs = found.backward.outputs
    added = {name: y for name, y in outputs.items() if name not in found.forward.outputs}
    return runner(found.backward.leaves, added, found.forward.values)


INTEGERS = {"zero": [0], "one": [1], "two": [2], "last": [-1], "end": [2**63 - 1], "first": 0}
# Each computes y from x[n, 4, m]. `s` is its shape, `n` and `m` are vectors of one size.
DYNAMIC = {
    "heads": "t = Concat<axis=0>(n, two, last, m)  y = Reshape(x, t)",
    "copied size": "t = Concat<axis=0>(zero, last)  y = Reshape(x, t)",
    "quotient": "k = Mul(m, two) h = Div(k, two) t = Concat<axis=0>(last, h) y = Reshape(x, t)",
    "product": "t = ReduceProd(s)  y = Reshape(x, t)",
    "expand": """ones = ConstantOfShape<value=int64[1] {1}>(three)  keep = Mul(ones, last)
        same = Equal(s, keep)  t = Where(same, ones, s)  y = Expand(column, t)""",
    "table": "rows = Slice(table, zero, m)  y = Add(x, rows)",
    "from the end": "k = Neg(n)  y = Slice(x, k, end, two)",
    "backwards": "k = Neg(end)  back = Neg(two)  y = Slice(x, last, k, two, back)",
    "last row": "y = Gather<axis=2>(x, last)",
    "range": """k = Gather(s, first)  unit = Constant<value_int=1>()  r = Range(first, k, unit)
        y = Gather(x, r)""",
    "size as a value": "k = Cast<to=1>(m)  root = Sqrt(k)  y = Div(x, root)",
    "through floats": """f = Cast<to=1>(m)  g = Add(f, f)  h = Floor(g)  k = Cast<to=7>(h)
        t = Concat<axis=0>(n, two, k)  y = Reshape(x, t)""",
    "split": "a, y = Split<axis=2, num_outputs=2>(x)",
    "tile": "y = Tile(x, s)",
    "reflect": 't = Concat<axis=0>(one, two)  y = Pad<mode="reflect">(x, t, , two)',
    "same": 'y = Conv<auto_pad="SAME_LOWER", strides=[2]>(x, filters)',
    "transposed": 'y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2]>(x, filters)',
    "max pool": "y = MaxPool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1>(x)",
    "average pool": 'y = AveragePool<kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER">(x)',
    "resize": 'y = Resize<mode="linear">(x, , scales)',
    "diagonals": """t = Einsum<equation="aib,ajc->bicj">(x, x)
        y = Einsum<equation="bibj->jb">(t)""",
    "pool's indices": "a, y = MaxPool<kernel_shape=[3], strides=[2], pads=[1, 1]>(x)",
    "same with ceil": """y = AveragePool<kernel_shape=[2], strides=[3], auto_pad="SAME_UPPER",
        ceil_mode=1>(x)""",
    "einsum": 'y = Einsum<equation="...ab,...cb">(x, x)',
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_axes_stay_dynamic(name):
    model = model_of(
        f"""(float[batch, 4, "sequence length"] x) => (y) {{
            s = Shape(x)  n = Gather(s, zero)  m = Shape<start=2>(x)
            {DYNAMIC[name]}
        }}""",
        **INTEGERS,
        three=[3],
        table=random_array(9),
        column=random_array(4, 1),
        filters=random_array(4, 4, 3),
        scales=np.array([1, 1, 1.5], "float32"),
    )
    run, peer = imported(model), onnxruntime.InferenceSession(model.SerializeToString())
    for x in (random_array(2, 4, 6), random_array(1, 4, 3), random_array(5, 4, 9)):
        assert_same_arrays(run(x=x), peer.run(None, {"x": x}))


def test_a_size_that_the_model_cannot_take_stops_the_run():
    text = "(float[m] x) => (y) { m = Shape(x)  rows = Slice(table, zero, m)  y = Add(x, rows) }"
    with pytest.raises(pb.ShapeError, match=r"min\(9, m\) to equal m, got 9, with m = 10"):
        imported(model_of(text, zero=[0], table=random_array(9)))(x=random_array(10))


def test_an_index_out_of_range_stops_the_run():
    run = imported(model_of("(float[3] x, int64[n] i) => (y) { y = Gather(x, i) }"))
    for bad in (3, -4):
        with pytest.raises(pb.OutOfRangeError, match=rf"Gather.*\[-3, 3\), got {bad}"):
            run(x=random_array(3), i=[0, bad])


def test_local_functions_nest_and_take_attributes_and_optional_inputs():
    model = model_of(
        """(float[n] x) => (y, z) { y = local.Twice<slope=0.5>(x)  z = local.Leak(x, top) }
        <domain: "local", opset_import: ["": 20]>
        Leak <alpha: float = 0.25> (x, top) => (y) {
            t = LeakyRelu<alpha: float = @alpha>(x)  y = Clip(t, , top)
        }
        <domain: "local", opset_import: ["": 20, "local": 1]>
        Twice <slope> (x) => (y) { t = local.Leak<alpha: float = @slope>(x)  y = local.Leak(t) }
        """,
        top=np.float32(1),
    )
    got = imported(model)(x=np.array([-8, 2], "float32"))
    np.testing.assert_array_equal(got, [[-1, 2], [-2, 1]])


def test_a_functions_subgraphs_see_its_attributes_and_lack_its_absent_inputs():
    model = model_of(
        """(float[2] x) => (y) { y = local.F<slope=0.5>(x, yes) }
        <domain: "local", opset_import: ["": 20]>
        F <slope> (x, c, top) => (y) {
            y = If(c) <
                then_branch = a () => (t) {
                    s = LeakyRelu<alpha: float = @slope>(x)  t = Clip(s, , top)
                },
                else_branch = b () => (e) { e = Neg(x) }
            >
        }""",
        yes=True,
    )
    np.testing.assert_array_equal(imported(model)(x=np.float32([-8, 2])), [[-4, 2]])


def test_a_branch_that_is_not_taken_neither_fails_nor_spoils_the_gradient():
    model = model_of("""(float[2] x, int64 i, bool c) => (y) {
        y = If(c) <
            then_branch = a () => (t) { root = Sqrt(x)  t = Gather(root, i) },
            else_branch = b () => (e) { e = ReduceSum<keepdims=0>(x) }
        >
    }""")
    run, seed = gradient_of(model, "x"), np.float32(1)
    np.testing.assert_array_equal(run(x=np.float32([1, 4]), i=1, c=True, y_grad=seed), [[0, 0.25]])
    np.testing.assert_array_equal(run(x=np.float32([-1, 0]), i=5, c=False, y_grad=seed), [[1, 1]])
    with pytest.raises(pb.OutOfRangeError):
        run(x=np.float32([1, 4]), i=5, c=True, y_grad=seed)


def test_the_gradient_operator_nests_and_is_taken_at_its_inputs():
    model = model_of("""(double x, double z, double at) => (slope, curve, elsewhere) {
        h = Sin(x)  cube = Mul(h, h)  y = Mul(cube, z)
        slope = ai.onnx.preview.training.Gradient<xs=["x"], zs=["z"], y="y">(x, z)
        curve = ai.onnx.preview.training.Gradient<xs=["x"], zs=["z"], y="slope">(x, z)
        elsewhere = ai.onnx.preview.training.Gradient<xs=["h"], zs=["z"], y="y">(at, z)
    }""")
    got = imported(model)(x=0.3, z=5.0, at=7.0)
    np.testing.assert_allclose(got, [5 * np.sin(0.6), 10 * np.cos(0.6), 70], rtol=1e-14)


def test_the_gradient_operator_sees_the_forward_passs_dropout_mask():
    model = model_of(
        """(float[200] x) => (y, other, slope) {
            y = Dropout(x, half, yes)  other = Dropout(x, half, yes)
            slope = ai.onnx.preview.training.Gradient<xs=["x"], y="y">(x)
        }""",
        half=np.float32(0.5),
        yes=True,
    )
    y, other, slope = imported(model)(x=np.ones(200, "float32"), random_key=3)
    np.testing.assert_array_equal(slope, y)
    assert set(y) == {0, 2} and 60 < np.count_nonzero(y != other) < 140


def test_random_operators_follow_their_laws():
    model = model_of("""(float[n] p) => (u, z, b) {
        u = RandomUniform<shape=[4000], low=1.0, high=3.0, dtype=11>()
        z = RandomNormalLike<mean=5.0, scale=2.0, seed=1.0>(p)  b = Bernoulli<dtype=9>(p)
    }""")
    u, z, b = imported(model)(p=np.full(4000, 0.2, "float32"), random_key=0)
    assert (u.dtype, z.dtype, b.dtype) == ("float64", "float32", "bool")
    got = u.min(), u.mean(), u.max(), z.mean(), z.std(), 5 * b.mean()
    np.testing.assert_allclose(got, [1, 2, 3, 5, 2, 1], atol=0.1)


@pytest.mark.parametrize(
    ("node", "peer"),
    [
        ("Relu", torch.relu),
        ("Elu", torch.nn.functional.elu),
        ("Selu", torch.selu),
        ("Celu", torch.celu),
        ("Softplus", torch.nn.functional.softplus),
        ("Mish", torch.nn.functional.mish),
        ("HardSwish", torch.nn.functional.hardswish),
        ("Asinh", torch.asinh),
        ("ReduceL2<keepdims=0>", torch.linalg.vector_norm),
        ("ReduceProd<keepdims=0>", torch.prod),
    ],
)
def test_gradients_at_zero_and_far_out(node, peer):
    run = gradient_of(model_of(f"(float[3] x) => (y) {{ y = {node}(x) }}"), "x")
    for values in ([0, 0, 0], [-200, 0, 200], [1e-4, -1, 1e10]):
        x = torch.tensor(values, dtype=torch.float64, requires_grad=True)
        (y := peer(x)).sum().backward()
        (got,) = run(x=np.float32(values), y_grad=np.ones(y.shape, "float32"))
        np.testing.assert_allclose(got, x.grad, rtol=1e-5, atol=1e-30)


def test_attention_with_a_row_that_sees_nothing_has_finite_gradients():
    signature = "(double[1, 1, 3, 4] q, double[1, 1, 3, 4] v, bool[3, 3] mask) => (y)"
    model = model_of(signature + "{ y = Attention(q, v, v, mask) }", opset=23)
    q, v = (torch.tensor(random_array(1, 1, 3, 4, dtype=float, seed=s)) for s in range(2))
    mask = torch.ones(3, 3).tril(-1).bool()
    feed = {"q": q.numpy(), "v": v.numpy(), "mask": mask.numpy(), "y_grad": np.ones(q.shape)}
    y = torch.nn.functional.scaled_dot_product_attention(
        q.requires_grad_(), v.requires_grad_(), v, mask
    )
    expected = torch.autograd.grad(y.sum(), (q, v))
    np.testing.assert_allclose(gradient_of(model, "q", "v")(**feed), expected, atol=1e-6)


@pytest.mark.parametrize(("node", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_with_rows_of_different_lengths(node, gates):
    model = model_of(
        f"""(float[4, n, 3] x, int32[n] lengths) => (y, h) {{
            y, h = {node}<hidden_size=2, direction="bidirectional">(x, w, r, b, lengths)
        }}""",
        w=random_array(2, 2 * gates, 3),
        r=random_array(2, 2 * gates, 2),
        b=random_array(2, 4 * gates),
    )
    feed = {"x": random_array(4, 3, 3), "lengths": np.int32([4, 1, 3])}
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    assert_same_arrays(imported(model)(**feed), peer.run(None, feed))


def test_one_error_lists_all_that_is_unsupported_with_its_place():
    model = model_of("""(float[2, 2] x) => (y) {
            [first] a = Unique<axis=0>(x)  b = Relu(a)  c = com.example.Odd(b)  d = local.F(x)
            e = Cast<to=17>(x)  y = Sum(c, d, e)
        }
        <domain: "local", opset_import: ["": 20]> F (x) => (y) {
            [inner] y = Unique<axis=0>(x)
        }""")
    with pytest.raises(pb.UnsupportedError) as info:
        import_model(read(model))
    assert str(info.value).splitlines()[1:] == [
        "  Unique",
        "      in node 'first' (Unique)",
        "      in node 'inner' (Unique), within node 'd' (F)",
        "  com.example.Odd",
        "      in node 'c' (Odd)",
        "  Cast with the element type FLOAT8E4M3FN",
        "      in node 'e' (Cast)",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{ a = Add(x, y)  y = Relu(a) }", "without a cycle, got [ay] → [ay] → [ay]"),
        ("{ y = Relu(nowhere) }", "'nowhere'"),
        ("{ y = Relu(x)  y = Neg(x) }", "one node to give 'y', got two"),
        ("{ y = Add(x) }", r"node 'y' \(Add\).*input size 1"),
        ("{ y = Transpose<perm=[0, 0]>(x) }", r"node 'y' \(Transpose\)"),
        ('{ y = Gelu<approximate="much">(x) }', "among none, tanh; got 'much'"),
        ('{ y = ai.onnx.preview.training.Gradient<xs=["x"], y="y">(x) }', "needs itself"),
        (
            '{ y = local.F(x) } <domain: "local", opset_import: ["local": 1]>'
            "F (x) => (y) { y = local.F(x) }",
            "needs itself",
        ),
    ],
)
def test_a_malformed_graph(body, message):
    with pytest.raises((pb.ArgumentError, pb.ShapeError), match=message):
        import_model(read(model_of(f"(float[2, 3] x) => (y) {body}")))
