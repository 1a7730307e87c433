"""conv2d and Conv2d against torch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from compilations import compilations, torch_operators
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db

import pullback as pb

conv2d = pb.nn.functional.conv2d
(CONV2D,) = (info for info in op_db if info.name == "nn.functional.conv2d")
FORMATS = [torch.contiguous_format, torch.channels_last]

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


def normal(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=dtype, generator=generator, requires_grad=True)


def assert_matches_torch(*tensors, **options):
    """The oracle is in float64 and row-major, which keeps it clear of oneDNN."""
    ours = [x for x in tensors if x is not None]
    theirs = [x.detach().double().contiguous().requires_grad_() for x in ours]
    actual, expected = conv2d(*tensors, **options), F.conv2d(*theirs, **options)
    assert actual.dtype == ours[0].dtype
    dy = normal(*expected.shape, dtype=actual.dtype)
    for found, wanted in zip(
        (actual, *torch.autograd.grad(actual, ours, dy)),
        (expected, *torch.autograd.grad(expected, theirs, dy.double())),
        strict=True,
    ):
        largest = wanted.abs().max().item() if wanted.numel() else 0
        tolerance = 1e-4 if found.dtype == torch.float32 else 1e-12
        assert_close(found.double(), wanted, rtol=0, atol=tolerance * largest)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_torchs_own_samples(dtype):
    samples = list(CONV2D.sample_inputs("cpu", dtype, requires_grad=True))
    assert samples
    for sample in samples:
        assert_matches_torch(sample.input, *sample.args, **sample.kwargs)


def test_torchs_own_bad_samples():
    for bad in CONV2D.error_inputs("cpu"):
        sample = bad.sample_input
        with pytest.raises(pb.PullbackError):
            conv2d(sample.input, *sample.args, **sample.kwargs)


def test_the_stride_remainder_gets_no_gradient():
    x = torch.ones(1, 9, 32, 32, requires_grad=True)
    conv2d(x, torch.ones(3, 9, 5, 5), stride=3, padding=1).sum().backward()
    assert x.grad[0, 0, 0, 26:].tolist() == [6, 6, 3, 3, 3, 0]


@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
def test_a_new_batch_size_compiles_nothing(memory_format):
    weight, bias = normal(18, 5, 3, 3), normal(18)

    def check(batch):
        x = torch.empty(batch, 5, 7, 6, memory_format=memory_format).copy_(normal(batch, 5, 7, 6))
        assert_matches_torch(x, weight, bias, padding=1)

    check(4)
    with compilations() as compiled:
        for batch in (0, 1, 33):
            check(batch)
    assert not compiled


@pytest.mark.parametrize("taps", [1, 3])
def test_the_memory_format_is_the_one_that_torch_picks(taps):
    for formats in itertools.product(FORMATS, FORMATS):
        x = normal(2, 3, 5, 5).detach().to(memory_format=formats[0])
        weight = normal(4, 3, taps, taps).detach().to(memory_format=formats[1])
        for input in (x, x[0], torch.cat([x, x], 1)[:, :3]):
            actual, expected = conv2d(input, weight), F.conv2d(input, weight)
            assert actual.stride() == expected.stride()
            assert_close(actual, expected)


def test_first_and_second_derivatives():
    tensors = [normal(*shape, dtype=torch.float64) for shape in ((2, 4, 5, 4), (2, 2, 3, 2), (2,))]

    def convolve(*tensors):
        return conv2d(*tensors, stride=(2, 1), padding=1, dilation=(1, 2), groups=2)

    assert torch.autograd.gradcheck(convolve, tensors)
    assert torch.autograd.gradgradcheck(convolve, tensors)


def test_torch_only_allocates():
    tensors, dy = (normal(4, 5, 7, 6), normal(18, 5, 3, 3), normal(18)), normal(4, 18, 7, 6)
    used = torch_operators(lambda: torch.autograd.grad(conv2d(*tensors, padding=1), tensors, dy))
    assert not used


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
def test_the_layer_loads_and_equals_torchs(padding_mode):
    options = {"padding": "same", "padding_mode": padding_mode, "groups": 2, "dtype": torch.float64}
    ours, theirs = (nn.Conv2d(4, 6, (2, 3), **options) for nn in (pb.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    x = normal(2, 4, 5, 6, dtype=torch.float64)
    assert_close(ours(x), theirs(x))
    assert_close(
        *(
            torch.autograd.grad(layer(x).square().sum(), (x, *layer.parameters()))
            for layer in (ours, theirs)
        )
    )


def test_bad_operands():
    with pytest.raises(pb.ShapeError, match=r"conv2d: expected an input \[N, C, H, W\]"):
        conv2d(normal(2, 3, 5), normal(4, 3, 3))
    with pytest.raises(pb.DTypeError, match="expected torch tensors, got ndarray"):
        conv2d(normal(1, 1, 3, 3).detach().numpy(), normal(1, 1, 3, 3))
