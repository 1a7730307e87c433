"""Backends from other distributions, and the command that lists and checks them."""

import sys

import numpy as np
import pytest

import pullback as pb
from pullback.backends import backend_for, targets
from pullback.cli import main

PLUG_IN = """
import ctypes
from pullback.backends import Executable, StoredCode
from pullback.backends.reference import ReferenceBackend
from pullback.ir import primitives as p, Node

class Abacus(ReferenceBackend):
    pass

class Doubler(ReferenceBackend):
    def compile(self, stage):
        return Doubling(stage.graph.inputs[0].type.count)

class Doubling(Executable):
    def __init__(self, count):
        self.count = count
    def run(self, addresses, sizes):
        x, y = ((ctypes.c_double * self.count).from_address(at) for at in addresses)
        y[:] = [2 * value for value in x]
    def explain(self):
        return "doubles"
    def stored(self):
        return StoredCode("doubler:1", {"count": self.count}, b"")

def restore(code):
    return Doubling(code.details["count"])

class Sloppy(ReferenceBackend):
    def compile(self, stage):
        import dataclasses
        def rule(x):
            return Node(p.Elementwise("cos"), *x.inputs) if x.op == p.Elementwise("sin") else x
        return super().compile(dataclasses.replace(stage, graph=stage.graph.rewrite(rule)))
"""
ENTRY_POINTS = """[pullback.backends]
abacus = vendor:Abacus
sloppy = vendor:Sloppy
cpu = vendor:Sloppy
missing = vendor_that_is_gone:Backend
stranger = vendor:Node
doubler = vendor:Doubler
[pullback.loaders]
doubler = vendor:restore
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (tmp_path / "vendor.py").write_text(PLUG_IN)
    (info := tmp_path / "vendor-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("vendor", None)
    backend_for.cache_clear()


def test_a_plug_in_is_found_and_imported_only_when_asked_for():
    assert "abacus" in targets()
    assert "vendor" not in sys.modules
    x = np.arange(3.0)
    np.testing.assert_array_equal(pb.compile(pb.ops.sin, target="abacus")(x), np.sin(x))


def test_saved_code_needs_the_plug_in_that_saved_it(tmp_path, monkeypatch):
    path, x = tmp_path / "f.pbk", np.arange(3.0)
    pb.compile(lambda x: 2 * x, target="doubler").save(path, x)
    np.testing.assert_array_equal(pb.load(path)(x), 2 * x)
    monkeypatch.setattr(sys.modules["vendor"], "restore", lambda code: code.details["length"])
    with pytest.raises(pb.UnsupportedError, match=r"doubler:1: vendor 1\.0 cannot load it: KeyE"):
        pb.load(path)
    (tmp_path / "vendor-1.0.dist-info" / "entry_points.txt").write_text("")
    with pytest.raises(pb.UnsupportedError, match=r"f\.pbk: .* entry point doubler .* got none"):
        pb.load(path)


def test_a_plug_in_cannot_replace_a_built_in_backend():
    assert targets()["cpu"].startswith("pullback.")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("missing", "missing: cannot load vendor_that_is_gone:Backend"),
        ("stranger", "expected vendor:Node to subclass GraphBackend or KernelBackend"),
        ("abacus:fast", "expected no variant after the colon, got 'fast'"),
        ("cuda-sim:fast", "expected cuda-sim or cuda-sim:check"),
        ("slide-rule", "expected a target among cpu, cuda, cuda-sim, reference, abacus"),
    ],
)
def test_a_target_that_cannot_work_is_refused(target, message):
    with pytest.raises(pb.UnsupportedError, match=message):
        backend_for(target)


def test_the_list_says_why_a_backend_is_unavailable(capsys):
    assert main(["backends"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["cpu"] == rows["cuda-sim"] == rows["abacus"] == "ready"
    assert rows["missing"].startswith("unavailable (missing: cannot load")


def test_the_check_passes_a_sound_backend_and_names_the_faults_of_another(capsys):
    assert main(["backends", "--check", "abacus", "--only", "scalar/si"]) == 0
    assert "abacus passed all" in capsys.readouterr().out
    assert main(["backends", "--check", "sloppy", "--only", "scalar/si"]) == 1
    out, err = capsys.readouterr()
    assert "FAILED scalar/sin/float32: VerificationError: result 0 at [0, 0]" in out
    assert err.startswith("pullback backends: sloppy failed 2 of")


def test_a_selection_of_no_checks_is_an_error(capsys):
    assert main(["backends", "--check", "abacus", "--only", "nothing-like-it"]) == 1
    assert "--only: expected part of a name" in capsys.readouterr().err
