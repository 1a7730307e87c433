"""Threads and the profile."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pullback as pb
from pullback.backends.cpu import profile


def loss(weight, x):
    return pb.ops.sum(pb.ops.batch_norm(pb.ops.conv2d(x, weight, padding=1)) ** 3)


@pytest.fixture(scope="module")
def gradient():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(s, "float32") for s in [(24, 16, 3, 3), (8, 16, 40, 40)]]
    compiled = {x: pb.compile(pb.grad(loss), precision=x) for x in ("fast", "exact")}
    return lambda precision="fast": compiled[precision](*arrays)


def test_the_bits_do_not_depend_on_the_thread_count(gradient):
    usual, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append(gradient().tobytes())
    finally:
        torch.set_num_threads(usual)
    assert len(set(results)) == 1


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
