"""Threads, the cache on disk, and the profile."""

import os
import subprocess
import sys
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
    compiled = pb.compile(pb.grad(loss))
    return lambda: compiled(*arrays)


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
    gradient()
    with profile() as kernels:
        gradient()
    before = kernels.medians()
    gradient()
    assert kernels.medians() == before and min(before.values()) >= 0 < sum(before.values())
    assert "contraction [24, 16, 3, 3] over [8, 40, 40]" in kernels.table()


SCRIPT = """
import sys
import numpy as np
import pullback as pb

x = np.arange(100_000, dtype="float32")
assert (pb.compile(pb.grad(lambda x: (x * x).sum()))(x) == 2 * x).all()
print("tvm" in sys.modules)
"""


def test_the_cache_saves_compiling_and_no_c_compiler_is_needed(tmp_path):
    def loads_tvm():
        environment = os.environ | {"PULLBACK_CACHE_DIR": str(tmp_path), "PATH": ""}
        printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
        return {b"True\n": True, b"False\n": False}[printed]

    assert loads_tvm()
    assert not loads_tvm()
    for entry in (tmp_path / "kernels").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert loads_tvm()
