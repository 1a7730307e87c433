"""The order that passes must keep."""

import random
from types import SimpleNamespace

from pullback.ir.kernels import Guard
from pullback.ir.kernels.dependence import Dependences


def step(writes, reads=""):
    """Each letter is a buffer."""
    return SimpleNamespace(writes=list(writes), reads=list(reads), buffers=[*reads, *writes])


def test_a_write_waits_for_every_earlier_access_and_a_read_for_the_writes():
    steps = [step("a", "x"), step("b", "a"), step("c", "a"), step("a", "y"), step("d", "b")]
    found = Dependences(steps, external="xy")
    assert list(map(found.predecessors, range(5))) == [set(), {0}, {0}, {0, 1, 2}, {1}]
    assert found.between({0, 4}) == {0, 1, 4}
    assert found.between({2, 4}) == {2, 4}


def test_only_the_callers_memory_keeps_its_side_of_a_guard():
    steps = [step("p"), step("v"), step("t"), Guard(["p"], ["v"]), step("u"), step("w")]
    found = Dependences(steps, external="pvw")
    assert list(map(found.predecessors, range(3, 6))) == [{0, 1}, set(), {3}]


def test_a_group_that_grows_has_the_same_steps_between_as_one_found_afresh():
    rng = random.Random(0)
    for _ in range(200):
        steps = [step(rng.choice("abcdefghijkl"), rng.choice("abcdefghijkl")) for _ in range(14)]
        found = Dependences(steps, external="")
        before = {}
        for i in range(14):
            before[i] = {i}.union(*(before[j] for j in found.predecessors(i)))
        closed, new = found.between(rng.sample(range(14), 2)), rng.sample(range(14), 2)
        ends = {*closed, *new}
        expected = {i for end in ends for i in before[end] if before[i] & ends}
        assert found.between(new, closed) == expected
