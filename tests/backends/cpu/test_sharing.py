"""Kernels that differ only in their extents and strides share their code."""

import numpy as np
import pytest

import pullback as pb
from pullback.backends.cpu import CpuBackend, launches
from pullback.compiler import driver


def normalized(*arrays):
    return [(x - x.mean(0)) / pb.ops.sqrt((x * x).mean(0) + 1) for x in arrays]


def compiled(name, arrays, monkeypatch, **options):
    monkeypatch.setattr(driver, "backend_for", lambda target: Uncached())
    function = pb.compile(lambda a, b, c: normalized(a, b, c), name, **options)
    results = function(*arrays)
    return results, function.latest.dispatcher.latest_compiled().executable.launches


class Uncached(CpuBackend):
    def recall(self, fingerprint, plan):
        return self.compile(plan())


@pytest.mark.parametrize("is_named", [False, True])
def test_fewer_functions_give_the_same_bits(is_named, monkeypatch):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((1500, width), "float32") for width in (96, 160, 224)]
    options = {"dynamic_axes": {x: {0: "rows"} for x in "abc"}} if is_named else {}
    results, shared = compiled(f"shared:{is_named}", arrays, monkeypatch, **options)
    monkeypatch.setattr(launches, "generalized", lambda scheduled: None)
    expected, apart = compiled(f"apart:{is_named}", arrays, monkeypatch, **options)
    assert len(shared.flat) == len(apart.flat) and len(shared.kernels) < len(apart.kernels)
    for x, found, same in zip(arrays, results, expected, strict=True):
        assert found.tobytes() == same.tobytes()
        wide = x.astype(float)
        exact = (wide - wide.mean(0)) / np.sqrt((wide * wide).mean(0) + 1)
        np.testing.assert_allclose(found, exact, atol=1e-5)
