"""Checks of tensor cores, walks and strips, for the simulator in tests and a GPU in its report.

Each takes the target, and raises unless the results are right and came by the path in question.
"""

import contextlib
import copy
import dataclasses
from unittest import mock

import attention_forms
import torch
import torch.nn.functional as F
from eager_training import Formula, Twins, moved, normal
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torchvision.ops import DeformConv2d

import pullback as pb
from pullback.backends import backend_for
from pullback.backends.gpu import GpuBackend
from pullback.compiler import driver
from pullback.compiler.jit import dispatcher
from pullback.ir.sizes import evaluate

LENGTH = 131
FORMATS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "tf32": torch.float32}
# The greatest relative error of rounding to each. TF32's operands may be truncated.
ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11, "tf32": 2**-10}


class Compiled(list):
    """The launch lists of all stages."""

    def having(self, words):
        return [x for stage in self for x in stage.launches if words in x.description]

    def largest(self, **sizes):
        """The elements of the largest temporary."""
        return max(evaluate(x.count, sizes) for stage in self for x in stage.arena.offsets)

    @property
    def has_strips(self):
        return any(stage.loops for stage in self)


@contextlib.contextmanager
def compiling(target, walks=True, **numbers):
    """For a GPU with other numbers, such as a cache so small that small tensors are cut."""
    backend, stages = copy.copy(backend_for(target)), Compiled()
    GpuBackend.__init__(backend, dataclasses.replace(backend.gpu, **numbers))
    if not walks:
        backend.target_description = dataclasses.replace(backend.target_description, time=None)

    def compile_anew(_, plan):
        stage = backend.compile(plan())
        stages.append(stage.launches)
        return stage

    backend.recall = compile_anew
    with (
        mock.patch.object(driver, "backend_for", return_value=backend),
        mock.patch.dict(dispatcher._shared, clear=True),
    ):
        yield stages


@contextlib.contextmanager
def tf32(is_allowed):
    switches = torch.backends.cuda.matmul, torch.backends.cudnn
    before = [x.allow_tf32 for x in switches]
    try:
        switches[0].allow_tf32 = switches[1].allow_tf32 = is_allowed
        yield
    finally:
        switches[0].allow_tf32, switches[1].allow_tf32 = before


def device_of(target):
    return backend_for(target).device_type


def through_pullback(function, target, **options):
    torch.compiler.reset()
    options = {"target": target, **options}
    return torch.compile(function, backend="pullback", dynamic=False, options=options)


def derivatives(function, arguments, order=1):
    """The result and its gradients, with those of their norm for a second order."""

    def gradients(y, **options):
        wanted = [x for x in arguments if x.requires_grad]
        return torch.autograd.grad(y, wanted, allow_unused=True, materialize_grads=True, **options)

    with sdpa_kernel(SDPBackend.MATH), torch.device(arguments[0].device):
        y = function(*arguments)
    cotangent = torch.arange(y.numel(), device=y.device).view(y.shape) * 7 % 11 / 8 - 0.5
    first = gradients((y * cotangent.to(y.dtype)).sum(), create_graph=order == 2)
    return [y, *first, *(gradients(sum(x.square().sum() for x in first)) if order == 2 else ())]


def like(tensors, device, dtype):
    return [
        x.detach().to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device)
        for x in tensors
    ]


def distance(got, exact):
    return ((got.double() - exact).norm() / exact.norm().clamp(min=1e-300)).item()


def attention(form, target, walks=True, order=1, length=LENGTH):
    """In float64. Returns the stages."""
    arguments = like(attention_forms.inputs(length), device_of(target), torch.float64)
    with compiling(target, walks, cache_bytes=1 << 16) as stages:
        got = derivatives(through_pullback(form, target), arguments, order)
    torch.testing.assert_close(got, derivatives(form, arguments, order), rtol=1e-8, atol=1e-8)
    assert stages.having("walk") if walks else stages.has_strips
    return stages


def narrow_attention(form, name, target, width=40):
    """On tensor cores, within a few roundings of float64."""
    *tensors, table, ids = attention_forms.inputs(LENGTH)
    tensors = [*(normal(*x.shape[:-1], width) / 2 for x in tensors), table, ids]
    arguments = like(tensors, device_of(target), FORMATS[name])
    with tf32(name == "tf32"), compiling(target) as stages:
        got = derivatives(through_pullback(form, target), arguments)
    exact = derivatives(form, like(arguments, device_of(target), torch.float64))
    assert max(map(distance, got, exact)) <= 3 * ROUNDING[name]
    walks = stages.having("walk")
    assert walks and all("tensor cores" in x.description for x in walks)
    assert stages.largest() < LENGTH**2 * attention_forms.HEADS


def products(name, target):
    """With aligned rows, which are copied asynchronously, with odd ones, and under a window."""
    torch.manual_seed(0)
    cases = [(F.linear, (72, 64), (80, 64)), (F.linear, (67, 45), (35, 45))]
    cases += [(lambda x, w: F.conv2d(x, w, padding=1), (2, 16, 9, 7), (24, 16, 3, 3))]
    for function, *shapes in cases:
        arguments = like([normal(*shape) for shape in shapes], device_of(target), FORMATS[name])
        with tf32(name == "tf32"), compiling(target) as stages:
            got = derivatives(through_pullback(lambda x, w, f=function: f(x, w), target), arguments)
        exact = derivatives(function, like(arguments, device_of(target), torch.float64))
        # Products of 16 bits are exact, so only the result is rounded.
        assert max(map(distance, got, exact)) <= ROUNDING[name]
        assert len(stages.having("tensor cores")) >= 3


def casts(name, target):
    """Every 16-bit value widens as in torch, and the floats around each tie round as there."""
    dtype, device = FORMATS[name], device_of(target)
    halves = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    wide = halves.float()
    ties = ((wide.double() + wide.roll(-1)) / 2).float()
    floats = torch.cat([wide, ties, *(ties.nextafter(x) for x in (wide, wide.roll(-1)))])
    convert = through_pullback(lambda x, y: (x.float(), y.to(dtype)), target)
    with compiling(target) as stages:
        got = moved(convert(halves.to(device), floats.to(device)), device)
    got = [x.cpu() for x in got]
    torch.testing.assert_close(got, [wide, floats.to(dtype)], rtol=0, atol=0, equal_nan=True)
    assert stages.having("cast")


def _classifier():
    def forward(self, x):
        tokens = self.convolution(x).flatten(2).mT
        return self.head(self.layer(tokens).mean(1))

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 48, 0.0, "gelu", batch_first=True)
    members = {"convolution": nn.Conv2d(8, 32, 3), "layer": layer, "head": nn.Linear(32, 9)}
    return Formula(forward, **members), torch.randn(3, 8, 12, 13), torch.randint(9, (3,))


def _gradient_of(optimizer):
    """After one step, that is the momentum."""
    states = (optimizer.state[x] for x in optimizer.param_groups[0]["params"])
    return torch.cat([state["momentum_buffer"].flatten() for state in states])


def autocast_step(name, target):
    """A convolution and a transformer, at most twice as far from float64 as in eager torch."""
    device = device_of(target)
    model, x, y = (moved(part, device) for part in _classifier())

    def eager(model, x):
        with torch.autocast(device, FORMATS[name]):
            loss = F.cross_entropy(model(x), y)
        scaled = torch.autograd.grad(1024 * loss, [*model.parameters()])
        return nn.utils.parameters_to_vector([x.contiguous() for x in scaled]) / 1024

    exact, usual = eager(copy.deepcopy(model).double(), x.double()), eager(model, x)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with torch.autocast(device, FORMATS[name]), compiling(target) as stages:
        pb.train_step(model, F.cross_entropy, optimizer, (x, y), target=target)(x, y)
    assert distance(_gradient_of(optimizer), exact) <= 2 * distance(usual, exact)
    assert stages.having("tensor cores") and stages.having("walk")


def loss_scaling(target):
    """A step whose gradients overflow changes only the scale, and the next one is right."""
    torch.manual_seed(0)
    device = device_of(target)
    model, x, y = (
        moved(a, device) for a in (nn.Linear(16, 9), torch.randn(24, 16), torch.arange(24) % 9)
    )
    before = copy.deepcopy(model).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with torch.autocast(device, torch.float16):
        step = pb.train_step(model, F.cross_entropy, optimizer, (x, y), target=target)
        step.loss_scale = 2.0**40
        step(x, y)
        assert step.loss_scale == 2.0**39 and torch.equal(model.weight.double(), before.weight)
        step.loss_scale = 1024.0
        step(x, y)
    exact = torch.autograd.grad(F.cross_entropy(before(x.double()), y), [*before.parameters()])
    exact = nn.utils.parameters_to_vector(exact)
    assert distance(_gradient_of(optimizer), exact) <= 4 * ROUNDING["float16"]


def _trained(model, loss, batches, target, **options):
    """The repeated size is replayed as a graph."""
    device = device_of(target)
    batches = [moved(batch, device) for batch in batches]
    with compiling(target, cache_bytes=1 << 13, **options) as stages:
        twins = Twins(moved(model, device), loss, batches[0], target=target)
        for batch in batches:
            twins.check_step(*batch)
    return stages


def logits(target, walks=False):
    classes, length = 203, 75

    def batch(size):
        y = torch.randint(classes, (size, length))
        return normal(size, length, 4), y.masked_fill(y < 30, -100)

    def loss(logits, y):
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())

    model = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, classes))
    stages = _trained(model, loss, map(batch, (4, 4, 4, 1)), target, walks=walks)
    assert stages.having("walk") if walks else stages.has_strips
    assert stages.largest(batch=40) < 40 * length * classes / 4


def narrow_strips(target):
    """Rows of odd lengths in bfloat16, with and without a mask's ranges."""

    def head(x, weight, y):
        return F.cross_entropy(F.linear(x, weight).float(), y, reduction="none")

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    torch.manual_seed(0)
    cases = [(head, [normal(150, 16), normal(203, 16) / 4, torch.randint(203, (150,))])]
    cases += [(attend, [normal(1, 2, LENGTH, 16) for _ in range(3)])]
    for function, tensors in cases:
        arguments = like(tensors, device_of(target), torch.bfloat16)
        with compiling(target, walks=False, cache_bytes=1 << 13) as stages:
            got = derivatives(through_pullback(function, target), arguments)
        exact = derivatives(function, like(arguments, device_of(target), torch.float64))
        assert max(map(distance, got, exact)) <= 3 * ROUNDING["bfloat16"]
        assert stages.has_strips and stages.having("tensor cores")


def deformable(target):
    def forward(self, x):
        return self.deformable(x, self.offsets(x))

    def batch(size):
        return normal(size, 32, 9, 9), normal(size, 8, 9, 9)

    members = {"deformable": DeformConv2d(32, 8, 3, padding=1), "offsets": nn.Conv2d(32, 18, 1)}
    stages = _trained(
        Formula(forward, **members), F.mse_loss, map(batch, (9, 5)), target, processors=1
    )
    assert stages.largest(batch=900) < 900 * 9 * 9 * 9 * 32 / 2
