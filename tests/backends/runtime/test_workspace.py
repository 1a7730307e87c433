"""Working memory is kept only while calls need it."""

import gc
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from plans import graph_of

from pullback import ops
from pullback.backends.runtime import workspace
from pullback.compiler.driver import compile_graph
from pullback.ir.sizes import Name

SMALL, HUGE = np.ones(8, "f"), np.ones(10_000_000, "f")


def with_a_temporary():
    def deviation(x):
        y = ops.concat([x, x])
        return (y - y.mean()).max()

    return compile_graph(graph_of(deviation, (Name("n").size,)))


@pytest.fixture
def held():
    """The megabytes of arrays that were made during the test, and are still there."""

    def megabytes():
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        return sum(x.size for x in tracemalloc.take_snapshot().filter_traces([arrays]).traces) / 1e6

    with_a_temporary()
    workspace.workspace.__init__()
    tracemalloc.start()
    yield megabytes
    tracemalloc.stop()


def test_what_one_huge_call_needed_is_freed_in_time(held, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(workspace, "time", clock)
    program, now = with_a_temporary(), 0
    for now in (0, 100):  # noqa: B007
        program(HUGE)
        program(SMALL)
        assert held() >= 80
    now += 2
    program(SMALL)
    assert held() < 1


def test_stages_share_it_and_it_goes_with_the_one_that_needed_it(held):
    large, other, small = (with_a_temporary() for _ in range(3))
    other(HUGE)
    large(HUGE)
    small(SMALL)
    assert 80 <= held() < 160
    del large
    gc.collect()
    assert held() < 1
    assert small(SMALL)[0] == 0


def test_a_call_within_a_call_gets_other_memory():
    memory, stage = workspace.Workspace(), with_a_temporary
    first = memory.take(64, stage)
    memory.give_back(first, 64, stage)
    assert memory.take(32, stage) is first
    assert memory.take(32, stage) is not first
