"""The package's public names."""

import subprocess
import sys

import pytest

import pullback as pb


def test_torch_and_tvm_are_loaded_only_when_needed():
    script = """
import sys, numpy as np, pullback as pb
pb.compile(pb.grad(pb.ops.sum), target="reference")(np.ones(3))
assert not {"torch", "tvm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_name_exists():
    assert all(getattr(pb, name) is not None for name in dir(pb))
    with pytest.raises(AttributeError, match="no attribute 'gard'"):
        pb.gard  # noqa: B018


def test_every_error_is_also_a_built_in_one():
    for name in pb.__all__:
        if name.endswith("Error") and name != "PullbackError":
            ancestors = getattr(pb, name).__mro__
            built_in = {x for x in ancestors if x.__module__ == "builtins"}
            assert pb.PullbackError in ancestors and built_in - set(Exception.__mro__)
