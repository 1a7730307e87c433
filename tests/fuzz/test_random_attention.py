"""Random chains from a large product to a small result, in blocks and on the reference backend."""

import dataclasses
import math
import random
from unittest import mock

import numpy as np
import pytest
from differential import with_gradients

from pullback import ir, ops
from pullback.backends.cpu import machine
from pullback.backends.cpu.guard_pages import GuardPageBackend
from pullback.backends.cuda.language import NVIDIA
from pullback.backends.cuda.sim import SimulatedBackend
from pullback.compiler import driver, pipeline
from pullback.compiler.passes.inline import inline_calls
from pullback.ir import sizes
from pullback.ir.kernels import Strips, Target
from pullback.ops.attention import masked_softmax

QUICK, QUICK_ON_A_GPU = 12, 5
SMALL_GPU = dataclasses.replace(NVIDIA, cache_bytes=1 << 16)
FILLS = -math.inf, -math.inf, -1e9, -1e30, -7.0


class Chain:
    """Its scores are [batch, head, row, column]."""

    def __init__(self, choices):
        self.choices, self.inputs = choices, []
        pick = choices.choice
        self.rows, self.columns = pick(
            [(ir.named("n"),) * 2, (ir.named("n"), ir.named("m")), (128, 128), (33, 97), (150, 99)]
        )
        self.shape = pick([1, 3, ir.named("b")]), pick([1, 2]), self.rows, self.columns
        self.i, self.j = ir.iota(self.rows)[:, None], ir.iota(self.columns)
        s = self.product()
        for _ in range(choices.randrange(4)):
            s = pick([self.masked, self.masked, self.biased, self.bent])(s)
        weights = self.normalized(s)
        if choices.random() < 0.3:
            weights = pick([self.masked_to_zero, self.dropped, self.mixed])(weights)
        outputs = [self.result(weights) for _ in range(pick([1, 1, 2]))]
        self.graph = ir.Graph(tuple(self.inputs), tuple(y.node for y in outputs))

    def new(self, *shape, dtype="float64"):
        x = ir.placeholder(f"x{len(self.inputs)}", shape, np.dtype(dtype))
        self.inputs.append(x.node)
        return x

    def some_of(self, shape):
        return [self.choices.choice([1, length, length]) for length in shape]

    def product(self):
        depth = self.choices.choice([5, 16])
        k = self.new(*self.some_of(self.shape[:2]), self.columns, depth)
        q = self.new(*self.shape[:3], depth)
        if self.choices.random() < 0.2:
            return (k @ q.transpose([0, 1, 3, 2])).transpose([0, 1, 3, 2])
        return q @ k.transpose([0, 1, 3, 2])

    def test(self):
        i, j, reach = self.i, self.j, self.choices.randrange(-40, 70)
        lead = self.some_of(self.shape[:2])

        def parts(*shape):
            return self.new(*lead, *shape, dtype="int64")

        return self.choices.choice(
            [
                lambda: j <= i + reach,
                lambda: i - j < reach,
                lambda: abs(i - j) <= reach,
                lambda: 2 * j > i,
                lambda: i // 37 == j // 37,
                lambda: parts(1, self.columns) > 0,
                lambda: parts(self.rows, 1) > 0,
                lambda: parts(self.rows, 1) == parts(1, self.columns),
                lambda: parts(self.rows, self.columns) == 1,
                lambda: self.test() & self.test(),
                lambda: self.test() | self.test(),
                lambda: ~self.test(),
            ]
        )()

    def masked(self, s):
        fill, test = ir.as_tensor(self.choices.choice(FILLS), s.dtype), self.test()
        forms = [
            ops.where(test, s, fill),
            ops.where(test, fill, s),
            s + ops.where(test, 0, fill),
            s - (1 - test.astype(s.dtype)) * 1e9,
        ]
        return self.choices.choice(forms)

    def biased(self, s):
        return (
            s
            + self.choices.choice(
                [
                    lambda: self.new(*self.some_of(self.shape)),
                    lambda: (self.i - self.j).astype(s.dtype) * -0.1,
                    lambda: ops.gather(self.new(9), ops.clip(self.i - self.j, -4, 4) + 4),
                    self.product,
                ]
            )()
        )

    def bent(self, s):
        return self.choices.choice(
            [
                lambda: s * 0.3,
                lambda: s / 2,
                lambda: 3 * ops.tanh(s),
                lambda: s * ops.exp(self.new(*self.some_of(self.shape[:3]), 1)),
                lambda: ops.maximum(s, -1e9),
                lambda: ops.tanh(s.reshape(-1, self.columns)).reshape(s.shape),
            ]
        )()

    def normalized(self, s):
        def spelled_out():
            weights = ops.exp(s - s.max(-1, keepdims=True))
            return weights / weights.sum(-1, keepdims=True)

        return self.choices.choice(
            [
                lambda: masked_softmax(s),
                lambda: masked_softmax(s),
                lambda: ops.softmax(s),
                lambda: ops.softmax(s, -2),
                lambda: ops.exp(ops.log_softmax(s)),
                lambda: ops.sigmoid(s),
                lambda: ops.relu(s) ** 2,
                spelled_out,
            ]
        )()

    def masked_to_zero(self, weights):
        return weights * self.test().astype(weights.dtype)

    def dropped(self, weights):
        return ops.dropout(weights, 7, 0.3)

    def mixed(self, weights):
        return weights - self.normalized(self.masked(self.product()))

    def result(self, weights):
        def values(length):
            return self.new(*self.some_of(self.shape[:2]), length, self.choices.choice([3, 8, 21]))

        return self.choices.choice(
            [
                *[lambda: weights @ values(self.columns)] * 4,
                lambda: weights[:, :, 1:] @ values(self.columns),
                lambda: weights.transpose([0, 1, 3, 2]) @ values(self.rows),
                lambda: (weights * weights).sum(self.choices.choice([0, 1, 2, 3, (2, 3), None])),
                lambda: weights.max(self.choices.choice([2, 3])),
            ]
        )()


def random_graph(choices):
    graph = Chain(choices).graph
    for _ in range(choices.choice([0, 1, 1, 2])):
        graph = with_gradients(graph)[0]
    return graph


def arrays_for(graph, named, generator):
    """Integers rise along the last long axis, as the numbers of documents do."""
    for x in graph.inputs:
        shape = [sizes.evaluate(length, named) for length in x.shape]
        if x.type.is_float:
            yield generator.normal(0, 0.5, shape)
        else:
            yield np.sort(generator.integers(3, size=shape), -2 if shape[-1] == 1 else -1)


def check(number, is_for_a_gpu=False):
    choices, generator = random.Random(number), np.random.default_rng(number)
    graph = random_graph(choices)
    like = choices.choice([machine.AVX512, machine.AVX2, machine.NEON])
    shaped = dataclasses.replace(
        machine.this_machine(), vector_bytes=like.vector_bytes, registers=like.registers
    )
    backend = SimulatedBackend(gpu=SMALL_GPU) if is_for_a_gpu else GuardPageBackend(shaped)
    with mock.patch.object(driver, "backend_for", return_value=backend):
        program = driver.compile_graph(graph)
    reference = driver.compile_graph(graph, "reference")
    for lengths in ([70, 131, 200], [0, 1, 9, 64]):
        named = {"b": choices.choice([1, 2]), **{x: choices.choice(lengths) for x in "nm"}}
        arrays = list(arrays_for(graph, named, generator))
        for got, expected in zip(program(*arrays), reference(*arrays), strict=True):
            # A masked NaN may be passed over. Adding −1e9 rounds a score by 1e-7.
            is_finite = np.isfinite(expected)
            tolerance = 1e-5 * np.abs(expected[is_finite]).max(initial=1)
            np.testing.assert_allclose(
                got[is_finite], expected[is_finite], 0, tolerance, err_msg=f"chain {number}"
            )


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(2))
def test_random_chains(shard, request):
    # A chain takes as long as twenty of the other fuzzers' graphs.
    asked = request.config.getoption("--graphs")
    first = random.SystemRandom().randrange(1 << 30) if asked else 0
    for number in range(shard, asked // 20 if asked else QUICK, 2):
        check(first + number)


@pytest.mark.slow
def test_random_chains_in_a_gpus_walks_and_strips(request):
    asked = request.config.getoption("--graphs")
    first = random.SystemRandom().randrange(1 << 30) if asked else 0
    for number in range(asked // 100 if asked else QUICK_ON_A_GPU):
        check(first + number, is_for_a_gpu=True)


@pytest.mark.slow
def test_half_of_the_chains_run_in_blocks_and_some_skip_columns():
    def loops(steps):
        for step in (x for x in steps if isinstance(x, Strips)):
            yield from (step, *loops(step.steps))

    found = []
    for choices in map(random.Random, range(40)):
        graph = inline_calls(random_graph(choices))
        layouts = (
            tuple(tuple(range(x.type.rank)) for x in side) for side in (graph.inputs, graph.outputs)
        )
        stage = ir.Stage(graph, *layouts, typical_sizes=dict.fromkeys("bnm", 32))
        found.append(list(loops(pipeline.lower(stage, Target(panel_bytes=64)).steps)))
    assert sum(map(bool, found)) >= 20
    assert sum(any(x.lookups for x in strips) for strips in found) >= 6
