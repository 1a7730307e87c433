"""What only a real GPU can show."""

import pytest
import torch
from eager_training import Twins, assert_close
from small_models import MODELS, batch_of
from torch.nn import functional

import pullback as pb
from pullback.conformance import CHECKS

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs an NVIDIA GPU, and torch finds none"
)


@pytest.fixture
def tf32():
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, device="cuda", requires_grad=True)


@pytest.mark.parametrize("group", sorted({name.partition("/")[0] for name in CHECKS}))
def test_conformance(group):
    for name in (name for name in CHECKS if name.startswith(group)):
        CHECKS[name]("cuda")


@pytest.mark.parametrize("make", MODELS)
def test_a_step_matches_eager_torch(make):
    torch.manual_seed(0)
    model, draw = make()
    # The repeated size is replayed as a graph, on tensors that have moved.
    batches = [[x.cuda() for x in batch_of(draw, n)] for n in (4, 4, 4, 7, 4)]
    twins = Twins(model.cuda(), functional.cross_entropy, batches[0], target="cuda")
    for batch in batches:
        twins.check_step(*batch)


def test_a_layer_follows_its_tensors_to_the_gpu_and_its_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        x, weight = normal(8, 16, 32, 32), normal(24, 16, 3, 3)
        results = []
        for conv in (pb.nn.functional.conv2d, functional.conv2d):
            # Only the stream's order keeps the layer from reading its input too early.
            torch.cuda._sleep(10**7)
            y = conv(x.sin(), weight, padding=1)
            results.append([y, *torch.autograd.grad(y.square().sum(), (x, weight))])
        assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (pb.ops.matmul, torch.matmul, [(2048, 512), (512, 4096)]),
        (pb.ops.matmul, torch.matmul, [(131, 75), (75, 37)]),
        (pb.ops.conv, torch.conv2d, [(16, 64, 30, 30), (128, 64, 3, 3)]),
    ],
    ids=["aligned", "odd", "conv"],
)
def test_tensor_cores_multiply_small_integers_exactly(tf32, dtype, ours, theirs, shapes):
    inputs = [torch.randint(-2, 3, shape).double().requires_grad_() for shape in shapes]
    y = theirs(*inputs)
    cotangent = torch.randint(-2, 3, y.shape).double()
    expected = y, *torch.autograd.grad(y, inputs, cotangent)
    inputs = [x.detach().to("cuda", dtype).requires_grad_() for x in inputs]
    y = pb.compile(ours)(*inputs)
    for got, exact in zip(
        (y, *torch.autograd.grad(y, inputs, cotangent.to(y))), expected, strict=True
    ):
        assert torch.equal(got.cpu(), exact.to(dtype))


def test_deterministic_algorithms_give_the_same_bits():
    x, grid = normal(4, 8, 3, 3).float(), normal(4, 64, 64, 2).float()
    torch.use_deterministic_algorithms(True)
    try:
        sums = (pb.nn.functional.grid_sample(x, grid, align_corners=True).sum() for _ in range(5))
        first, *others = (torch.autograd.grad(y, x)[0] for y in sums)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, other) for other in others)


def test_the_cpu_target_refuses_the_tensors_of_a_gpu():
    with pytest.raises(pb.UnsupportedError, match="expected tensors on cpu, got some on cuda"):
        pb.compile(pb.ops.exp, target="cpu")(normal(3))
