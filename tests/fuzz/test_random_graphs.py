"""Random graphs, through every path that claims to compute the same. `make fuzz` tries many."""

import random

import pytest
from differential import check_cpu, check_gradients, check_onnx, check_optimised, differentiated
from hypothesis import HealthCheck, given, note, seed, settings
from hypothesis import strategies as st
from random_graphs import random_subject

from pullback.ir import primitives as p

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


def test_the_graphs_cover_every_primitive_and_most_have_a_slope():
    found, verdicts = set(), []
    for choices in map(random.Random, range(800)):
        subject = random_subject(choices)
        found |= {
            x.op.function if type(x.op) is p.Elementwise else type(x.op)
            for x in subject.graph.nodes
        }
        verdicts += [check_gradients(subject, choices)] if len(verdicts) < 50 else []
    primitives = {kind for kind in vars(p).values() if hasattr(kind, "__dataclass_fields__")}
    parts = {p.Elementwise, p.Function, p.Loop, p.Reduction, p.Scatter, p.Slide}
    assert primitives - found == parts
    assert found >= p.SCALAR_FUNCTIONS.keys()
    assert sum(verdicts) >= 40
