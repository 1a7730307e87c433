"""Convolutions and their gradients: found by structure, and equal to torch's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_running import (
    assert_matches_reference,
    assert_same_arrays,
    exported,
    random_array,
    traced,
)

from pullback import ops
from pullback.compiler.transforms.autodiff import gradients
from pullback.ir import named
from pullback.ir import primitives as p

n = named("n")
PLAIN_FORMS = {"Gather", "ScatterElements", "Col2Im", "MatMul"}


def with_two_orders(forward, differentiate):
    """y, its gradients, and the gradients of those along (u, v)."""

    def function(x, w, dy, u, v):
        y = forward(x, w)
        first = differentiate([y], [dy], [x, w])
        return [y, *first, *differentiate(first, [u, v], [x, w, dy])]

    return function


def autograd(outputs, cotangents, inputs):
    return torch.autograd.grad(
        outputs, inputs, cotangents, create_graph=True, materialize_grads=True
    )


def assert_matches_torch(ours, theirs, x_shapes, w_shape, dtype="float32", lengths=None, batch=n):
    """One file, with that `batch` and those `lengths`, runs on each of `x_shapes`."""
    file = None
    for x_shape in x_shapes:
        y_shape = theirs(torch.zeros(x_shape), torch.zeros(w_shape)).shape
        shapes = x_shape, w_shape, y_shape, x_shape, w_shape
        arrays = [random_array(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
        if file is None:
            image = (batch, x_shape[1], *(lengths or x_shape[2:]))
            (y,) = traced(ours, *arrays[:2], shapes=[image, w_shape]).outputs
            shapes = image, w_shape, y.shape, image, w_shape
            file = exported(traced(with_two_orders(ours, gradients), *arrays, shapes=shapes))
        tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
        expected = with_two_orders(theirs, autograd)(*tensors)
        assert_same_arrays(
            file(*arrays).values(), [y.detach().numpy().astype(dtype) for y in expected]
        )
    return file


def assert_has_dynamic_forms(file):
    """The two gradients of the weight are products, since no Conv may have a dynamic kernel."""
    counts = {name: file.operators[name] for name in ("Conv", "ConvTranspose", "MatMul", "Col2Im")}
    assert counts == {"Conv": 3, "ConvTranspose": 2, "MatMul": 2, "Col2Im": 0}


def random_convolution(seed):
    """Padding is asymmetric, and may be negative or wider than the kernel."""
    random = np.random.default_rng(seed)
    rank = 1 + seed % 3
    groups, inner, outer = random.integers(1, 4, 3).tolist()
    taps, strides, dilations = random.integers(1, [[5], [4], [3]], (3, rank)).tolist()
    paddings = [tuple(pair) for pair in random.integers(-2, 4, (rank, 2)).tolist()]
    slides = tuple(map(p.Slide, taps, strides, dilations, paddings))
    lengths = [max(s.span - sum(s.padding), 5) + int(random.integers(4)) for s in slides]
    positions, cells = "xyz"[:rank], "abc"[:rank]

    def ours(x, w):
        windows = x.reshape(x.shape[0], groups, inner, x.shape[2:]).apply(p.Window(slides))
        y = ops.einsum(
            f"ngi{positions}{cells},goi{cells}->ngo{positions}",
            windows,
            w.reshape(groups, outer, inner, taps),
        )
        return y.reshape(x.shape[0], groups * outer, y.shape[3:])

    def theirs(x, w):
        padded = F.pad(x, [width for pair in paddings[::-1] for width in pair])
        return getattr(F, f"conv{rank}d")(padded, w, None, strides, 0, dilations, groups)

    return ours, theirs, (groups * inner, *lengths), (groups * outer, inner, *taps)


@pytest.mark.parametrize("seed", range(60))
def test_random_convolutions_to_second_order(seed):
    ours, theirs, image, w_shape = random_convolution(seed)
    file = assert_matches_torch(ours, theirs, [(2, *image), (1, *image), (0, *image)], w_shape)
    assert_has_dynamic_forms(file)
    if seed < 24:
        file = assert_matches_torch(ours, theirs, [(2, *image)], w_shape, batch=2)
        assert (file.operators["Conv"], file.operators["ConvTranspose"]) == (5, 2)
        assert PLAIN_FORMS.isdisjoint(file.operators)


@pytest.mark.parametrize("seed", range(100, 112))
def test_named_image_sizes(seed):
    ours, theirs, (channels, *lengths), w_shape = random_convolution(seed)
    x_shapes = [(2, channels, *(length + extra for length in lengths)) for extra in range(3)]
    names = [named(name) for name in "dhw"[: len(lengths)]]
    file = assert_matches_torch(ours, theirs, x_shapes, w_shape, lengths=names)
    assert_has_dynamic_forms(file)


@pytest.mark.parametrize("seed", range(200, 212))
def test_float64_takes_the_plain_form(seed):
    ours, theirs, image, w_shape = random_convolution(seed)
    file = assert_matches_torch(ours, theirs, [(2, *image), (0, *image)], w_shape, "float64")
    assert {"Conv", "ConvTranspose"}.isdisjoint(file.operators)


@pytest.mark.parametrize("seed", range(30))
def test_random_transposed_convolutions_to_second_order(seed):
    random = np.random.default_rng(seed)
    rank = 1 + seed % 3
    groups, inner, outer = random.integers(1, 4, 3).tolist()
    taps, strides, dilations = random.integers(1, 4, (3, rank)).tolist()
    # torch admits an output padding up to the dilation, which ConvTranspose does not.
    extras = random.integers(np.maximum(strides, dilations)).tolist()
    options = None, strides, random.integers(3, size=rank).tolist(), extras, groups, dilations
    file = assert_matches_torch(
        lambda x, w: ops.conv_transpose(x, w, *options),
        lambda x, w: getattr(F, f"conv_transpose{rank}d")(x, w, *options),
        [(2, groups * inner, *random.integers(5, 8, rank).tolist())],
        (groups * inner, outer, *taps),
        batch=2 if seed % 2 else n,
    )
    assert PLAIN_FORMS.isdisjoint(file.operators) if seed % 2 else file.operators["MatMul"] == 2
    assert {"ScatterElements", "Col2Im"}.isdisjoint(file.operators)


def test_a_layer_and_its_gradients_need_no_other_movement():
    def layer(x, w, dy):
        y = ops.conv(x, w, stride=2, padding=1)
        return y, gradients([y], [dy], [x, w])

    arrays = random_array(2, 3, 8, 8), random_array(4, 3, 3, 3), random_array(2, 4, 4, 4)
    shapes = [(n, 3, 8, 8), (4, 3, 3, 3), (n, 4, 4, 4)]
    file = assert_matches_reference(layer, *arrays, shapes=shapes)
    counts = [file.operators[name] for name in ("Conv", "ConvTranspose", "MatMul", "Transpose")]
    assert counts == [1, 1, 1, 4]  # of x, dy and dw, and one of constant indices


def test_two_convolutions_of_one_input_are_both_found():
    def branches(x, a, b):
        y = ops.conv(x, a, padding=1) * ops.conv(x, b, padding=1)
        return gradients([y], [y], [x])

    filters = [random_array(2, 3, 3, 3, seed=seed) for seed in range(2)]
    file = assert_matches_reference(branches, random_array(2, 3, 5, 5), *filters)
    assert (file.operators["Conv"], file.operators["ConvTranspose"]) == (2, 2)


@pytest.mark.parametrize(
    ("equation", "w_shape", "is_convolution"),
    [
        ("ncxyab,ab->ncxy", (2, 3), True),  # one filter for all channels
        ("ncxyab,baoc->yonx", (3, 2, 4, 3), True),  # axes in any order
        ("ncxyab,pqcab->npqxy", (2, 2, 3, 2, 3), True),  # two axes of output channels
        ("ncxyab,noxy->nocab", (2, 4, 4, 6), True),  # per-example weight gradients
        ("ncxyab,cxyab->nxy", (3, 4, 6, 2, 3), False),  # a filter for each position
        ("ncxyab,cay->nxb", (3, 2, 6), False),  # taps on one axis, positions on the other
    ],
)
def test_a_contraction_written_by_hand(equation, w_shape, is_convolution):
    def function(x, w):
        windows = ops.window(x, (2, 3), stride=(2, 1), padding=1, fill=0.5)
        y = ops.einsum(equation, windows, w)
        return y, gradients([y], [ops.sin(y)], [x, w])

    file = assert_matches_reference(function, random_array(2, 3, 7, 6), random_array(*w_shape))
    assert PLAIN_FORMS.isdisjoint(file.operators) == is_convolution


def test_a_named_number_of_groups_takes_the_plain_form():
    def per_example_filters(x, w):
        y = ops.einsum("ncxa,noca->nox", ops.window(x, [3]), w)
        return y, gradients([y], [y], [x, w])

    arrays = random_array(2, 3, 7), random_array(2, 4, 3, 3)
    assert_matches_reference(per_example_filters, *arrays, shapes=[(n, 3, 7), (n, 4, 3, 3)])


def test_four_spatial_axes_take_the_plain_form():
    def function(x, w):
        y = ops.conv(x, w, stride=2, padding=1)
        return y, gradients([y], [y], [x, w])

    assert_matches_reference(function, random_array(2, 2, 3, 4, 3, 4), random_array(3, *[2] * 5))
