"""Threads and the profile."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pullback as pb
from pullback.backends.cpu import profile
from pullback.backends.cpu.launches import StripLoop
from pullback.ir import sizes


def on_threads(count, function, *given):
    usual = torch.get_num_threads()
    try:
        torch.set_num_threads(count)
        return function(*given)
    finally:
        torch.set_num_threads(usual)


def loss(weight, x):
    return pb.ops.sum(pb.ops.batch_norm(pb.ops.conv2d(x, weight, padding=1)) ** 3)


@pytest.fixture(scope="module")
def gradient():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(s, "float32") for s in [(24, 16, 3, 3), (8, 16, 40, 40)]]
    compiled = {x: pb.compile(pb.grad(loss), precision=x) for x in ("fast", "exact")}
    return lambda precision="fast": compiled[precision](*arrays)


def test_the_bits_do_not_depend_on_the_thread_count(gradient):
    assert len({on_threads(count, gradient).tobytes() for count in (1, 2, 7)}) == 1


def test_strips_that_scatter_add_in_order():
    def pooled(x, left, right, rows):
        wide = pb.ops.tanh(x @ left)
        return pb.ops.scatter_add(wide @ right, rows, 5), pb.ops.scatter_add(wide, 4 - rows, 5)

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(s, "float32") for s in [(20_011, 32), (32, 256), (256, 16)]]
    arrays.append(rng.integers(5, size=20_011))
    compiled = pb.compile(pooled)
    results = [on_threads(count, compiled, *arrays) for count in (1, 2, 2, 3, 7, 64)]
    assert len({b"".join(y.tobytes() for y in result) for result in results}) == 1
    x, left, right, rows = arrays
    wide, picks = np.tanh(x.astype(float) @ left), np.arange(5)[:, None] == rows
    np.testing.assert_allclose(results[0][0], picks @ wide @ right, atol=0.05)
    np.testing.assert_allclose(results[0][1], picks[::-1] @ wide, atol=0.01)

    launches = compiled.latest.dispatcher.latest_compiled().executable.launches
    (loop,) = (step for step in launches.steps if isinstance(step, StripLoop))
    assert sum(is_ordered for is_ordered, _ in loop.sections) == 2
    teams = [sizes.evaluate(loop.team_count, {"%threads": count}) for count in (2, 3, 64)]
    assert list(map(bool, teams)) == [False, False, True]


def test_a_masked_tile_at_the_end_of_a_strip_rounds_like_any_other():
    def pooled(a, b, v, rows):
        y = pb.ops.tanh(pb.ops.pad(a * b, [(1, 1), (0, 0)]).sum(0)[:, None] * v)
        return y, pb.ops.scatter_add(y, rows, 100)

    rng, count = np.random.default_rng(0), 200_003
    arrays = [rng.standard_normal(s, "float32") for s in [(11, count), (11, count), (count, 16)]]
    compiled, rows = pb.compile(pooled), rng.integers(100, size=count)
    # A team's strips grow with the thread count.
    results = (on_threads(count, compiled, *arrays, rows)[0] for count in (1, 2, 7, 13))
    assert len({y.tobytes() for y in results}) == 1
    assert "in strips" in compiled.explain()


def test_a_result_is_read_again_while_it_is_in_the_cache():
    def both(x, left, right):
        return (wide := x @ left), wide @ right

    rng = np.random.default_rng(0)
    x, left, right = (rng.standard_normal(s) for s in [(5_003, 16), (16, 256), (256, 16)])
    compiled = pb.compile(both)
    for found, expected in zip(compiled(x, left, right), both(x, left, right), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-10)
    assert "in strips" in compiled.explain()


def test_calls_from_several_threads(gradient):
    expected = gradient().tobytes()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: gradient().tobytes(), range(16))) == {expected}


def test_a_profile_covers_the_calls_within_it(gradient):
    gradient("exact")
    with profile() as kernels:
        gradient("exact")
    before = kernels.medians()
    gradient("exact")
    assert kernels.medians() == before and min(before.values()) >= 0 < sum(before.values())
    assert "contraction [24, 16, 3, 3] over [8, 40, 40]" in kernels.table()
