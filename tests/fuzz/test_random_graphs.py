"""Random graphs, through every path that claims to compute the same. `make fuzz` tries many."""

import collections
import contextlib
import itertools
import random

import pytest
from differential import (
    check_cpu,
    check_gpu,
    check_gradients,
    check_onnx,
    check_optimised,
    check_wasm,
    differentiated,
)
from hypothesis import HealthCheck, given, note, seed, settings
from hypothesis import strategies as st
from random_graphs import STEPS, Subject, random_subject

from pullback import ir
from pullback.ir import primitives as p
from pullback.ir.errors import PullbackError
from pullback.ir.types import DTYPES, TensorType

SHARDS = 4
QUICK = {check_optimised: 200, check_gradients: 200, check_onnx: 120, check_cpu: 40}


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("check", QUICK)
def test_random_graphs(check, shard, request):
    asked = request.config.getoption("--graphs")

    @settings(
        max_examples=-(-(asked or QUICK[check]) // SHARDS),
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=False))
    def test(choices):
        subject = differentiated(random_subject(choices), choices)
        note(subject)
        check(subject, choices)

    (test if asked else seed(shard)(test))()


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(check_gpu, marks=pytest.mark.slow),
        pytest.param(check_wasm, marks=pytest.mark.emulated),
    ],
)
def test_random_graphs_on_other_machines(check, request):
    asked = request.config.getoption("--graphs")
    first = random.SystemRandom().randrange(1 << 30) if asked else 0
    for choices in map(random.Random, range(first, first + (asked // 10 if asked else 8))):
        subject = differentiated(random_subject(choices), choices)
        try:
            check(subject, choices)
        except Exception as error:
            error.add_note(repr(subject))
            raise


def name_of(op):
    return op.function if type(op) is p.Elementwise else type(op)


def operands_that_fit(node):
    """The position and type of each operand, if some of them may take another type together."""
    types = [x.type for x in node.inputs]
    for first, dtype in itertools.product(range(len(types)), DTYPES):
        for changed in [first], range(first, len(types)):
            others = [
                TensorType(x.shape, dtype) if i in changed else x for i, x in enumerate(types)
            ]
            with contextlib.suppress(PullbackError):
                node.op.infer(others)
                yield from ((i, dtype) for i in changed)


@pytest.mark.slow
def test_the_steps_give_each_primitive_every_type_that_it_accepts():
    choices, examples, found = random.Random(0), {}, collections.defaultdict(set)
    tries = {"elementwise": 330, "cast": 90, "bits": 60}
    for step, dtype in itertools.product(dict.fromkeys(STEPS), DTYPES):
        for _ in range(tries.get(step.__name__, 16)):
            for x in random_subject(choices, dtype, step).graph.nodes:
                examples.setdefault(name := name_of(x.op), x)
                found[name] |= {*enumerate(y.dtype for y in x.inputs), ("result", x.dtype)}
    primitives = {kind for kind in vars(p).values() if hasattr(kind, "__dataclass_fields__")}
    parts = {p.Elementwise, p.Function, p.Loop, p.Reduction, p.Scatter, p.Slide}
    assert found.keys() == (primitives - parts) | p.SCALAR_FUNCTIONS.keys()
    for name, example in examples.items():
        # A concatenation's further operands are like its first.
        assert {x for x in operands_that_fit(example) if x[0] < 2} <= found[name], name
    for name in p.Input, p.Const, p.Cast, p.Scan:
        assert {("result", dtype) for dtype in DTYPES} <= found[name], name


def test_most_graphs_have_a_slope():
    verdicts = [check_gradients(random_subject(x), x) for x in map(random.Random, range(50))]
    assert sum(verdicts) >= 40


def test_differences_do_not_tell_where_rounding_swallows_their_step():
    x = ir.placeholder("x", (3,), "float64")
    subject = Subject(ir.Graph((x.node,), (((x + 1e20) - 1e20).node,)), seed=0)
    assert check_gradients(subject, random.Random(0)) is False


def test_differences_tell_a_wrong_gradient():
    square = ir.Composite(lambda x: x * x)
    square.backward(lambda grad, x: grad * 2.001 * x)
    x = ir.placeholder("x", (3,), "float64")
    with pytest.raises(AssertionError, match=" for "):
        check_gradients(Subject(ir.Graph((x.node,), (square(x).node,)), seed=0), random.Random(0))
