"""The order that passes must keep."""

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
