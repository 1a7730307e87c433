"""Scan, Loop and recurrent layers at dynamic lengths, against onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from onnx_models import model_of
from onnx_running import assert_same_arrays, exported, random_array

import pullback as pb
from pullback.compiler.driver import compile_graph
from pullback.compiler.frontends.onnx.importer import import_model
from pullback.compiler.frontends.onnx.reading import read
from pullback.onnx.gradient import differentiate


def program_of(model):
    """One for all sizes."""
    run = compile_graph(model.graph, "reference")
    return lambda **feed: run(*(np.asarray((model.values | feed)[name]) for name in model.leaves))


def assert_like_onnxruntime(model, *feeds):
    """Both as imported, and as exported again."""
    found = import_model(read(model))
    run, file = program_of(found), exported(found.graph)
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    for feed in feeds:
        assert_same_arrays(run(**feed), expected := peer.run(None, feed))
        assert_same_arrays(file(*map((found.values | feed).get, found.leaves)).values(), expected)


@pytest.mark.parametrize(
    ("node", "gates", "option"),
    [("RNN", 1, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset=1"), ("LSTM", 4, "")],
)
def test_recurrent_layers(node, gates, option):
    model = model_of(
        f"""(float[time, n, 3] x, int32[n] lengths, float[2, n, 2] first) => (y, h) {{
            y, h = {node}<hidden_size=2, direction="bidirectional"{option}>(
                x, w, r, b, lengths, first)
        }}""",
        w=random_array(2, 2 * gates, 3),
        r=random_array(2, 2 * gates, 2),
        b=random_array(2, 4 * gates),
    )
    feeds = [
        {"x": random_array(time, len(n), 3), "lengths": n, "first": random_array(2, len(n), 2)}
        for time, n in [(4, np.int32([4, 0, 3])), (9, np.int32([2, 7]))]
    ]
    assert_like_onnxruntime(model, *feeds)
    with pytest.raises(pb.OutOfRangeError, match=r"sequence_lens: .*padded length.*got 10"):
        program_of(import_model(read(model)))(**feeds[1] | {"lengths": np.int32([1, 10])})


def test_a_scan_along_any_axis_and_in_either_direction():
    model = model_of("""(float[n, time] x, float[n] first) => (last, y) {
        last, y = Scan<num_scan_inputs=2, scan_input_axes=[1, -1], scan_input_directions=[0, 1],
            scan_output_axes=[1], scan_output_directions=[1], body = step (h, a, b) => (g, out) {
                t = Mul(h, a)  u = Add(t, b)  g = Tanh(u)  out = Sub(g, first)
            }>(first, x, x)
    }""")
    sizes = (3, 1), (2, 6)
    assert_like_onnxruntime(
        model, *({"x": random_array(*s), "first": random_array(s[0])} for s in sizes)
    )


def looping(body, limit="time", results="y", **constants):
    """Over `x[time, 2]`, from `s = w`. The body takes `i`, `c` and `s`."""
    text = f"""(float[time, 2] x) => ({results}) {{
        shape = Shape(x)  time = Gather(shape, zero)
        {results} = Loop({limit}, yes, w) <body = step (int64 i, bool c, float[k] s) => {body}>
    }}"""
    return model_of(text, w=np.float32([1, 2]), zero=0, yes=True, **constants)


ROWS = [{"x": abs(random_array(time, 2))} for time in (0, 1, 7)]


def test_a_loop_over_a_dynamic_axis():
    body = """(bool d, float[2] t, float[2] z) {
        d = Identity(yes)  row = Gather(x, i)  t = Add(s, row)  z = Sin(t)
    }"""
    assert_like_onnxruntime(looping(body, results="y, rows"), *ROWS)


def test_a_loop_that_its_data_ends_takes_no_harm_from_its_idle_steps():
    """They would read beyond x's end, and take the root of a negative number."""
    body = """(bool d, float[2] t) {
        row = Gather(x, i)  root = Sqrt(s)  t = Sub(root, row)
        least = ReduceMin<keepdims=0>(t)  d = Greater(least, nought)
    }"""
    model = looping(body, "many", many=50, nought=np.float32(0))
    x = np.float32([[0.75, 0], [0.25, 0], [1, 0]])
    assert_like_onnxruntime(model, {"x": x})
    *_, grad = program_of(differentiate(read(model), ["w"]).backward)(
        x=x, y_grad=np.float32([1, 1])
    )
    np.testing.assert_allclose(grad, [0.5 * 1 * 1, 2 ** (-7 / 8) / 8], rtol=1e-6)
    with pytest.raises(pb.OutOfRangeError):
        program_of(import_model(read(model)))(x=0 * x)


def test_a_loop_whose_state_grows_is_unrolled_if_its_length_is_known():
    body = (
        "(bool d, float[m] t) { d = Identity(c)  row = Gather(x, i)  t = Concat<axis=0>(s, row) }"
    )
    assert_like_onnxruntime(looping(body, "three", three=3), ROWS[2])
    with pytest.raises(
        pb.UnsupportedError, match=r"state changes from float32\[2\] to float32\[4\]"
    ):
        import_model(read(looping(body)))


def test_rows_whose_number_depends_on_data_are_refused():
    body = """(bool d, float[2] t, float[2] z) {
        t = Add(s, s)  z = Neg(t)  most = ReduceMax<keepdims=0>(x)  d = Cast<to=9>(most)
    }"""
    with pytest.raises(pb.UnsupportedError, match="whose condition may end it"):
        import_model(read(looping(body, results="y, rows")))


def test_each_step_draws_its_own_numbers():
    body = (
        "(bool d, float[2] t, float[2] z) { d = Identity(c)  t = Neg(s)  z = RandomNormalLike(s) }"
    )
    run = program_of(import_model(read(looping(body, results="y, rows"))))
    assert len(np.unique(run(**ROWS[2], random_key=0)[1])) == 14
