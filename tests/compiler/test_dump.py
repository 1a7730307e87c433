"""`PULLBACK_DUMP` shows every pass, and changes no result."""

import numpy as np
import pytest

import pullback as pb
from pullback import ir, ops
from pullback.compiler.driver import compile_graph

LOWERING = ["simplify", "gather_overlap_adds", "write_kernels", "fuse", "reorder", "rematerialize"]
X = np.linspace(0, 1, 120, dtype="f").reshape(3, 40)


def compiled(target="cpu"):
    graph = ir.trace(lambda x: ops.exp(x).sum(1), {"x": ir.TensorType(X.shape, X.dtype)})
    return compile_graph(graph, target)


def passes_in(folder):
    return [line.split()[-1] for line in (folder / "times.txt").read_text().splitlines()]


def test_each_compilation_gets_a_new_folder_even_from_the_cache(tmp_path, monkeypatch):
    expected = compiled()(X)
    (mine := tmp_path / "001-cpu").mkdir()
    monkeypatch.setenv("PULLBACK_DUMP", str(tmp_path))
    np.testing.assert_array_equal(compiled()(X), expected)
    compiled("reference")
    (folder,) = set(tmp_path.iterdir()) - {mine}
    assert list(mine.iterdir()) == []
    backend = ["winograd", "strips", "schedule", "generate_code", "link"]
    assert passes_in(folder) == ["inline_calls", "lift_checks", *LOWERING, *backend, "all"]
    assert "= exp(%x)" in (folder / "03-simplify.txt").read_text()
    assert "+= exp(x#0[40*i0 + k0])" in (folder / "06-fuse.txt").read_text()
    (code,) = folder.glob("code/*.ll")
    assert f"{code.stem}_0 {{" in (folder / "11-schedule.txt").read_text()
    assert f"{code.stem}_0:" in code.with_suffix(".s").read_text()


def test_a_gpus_source_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_DUMP", str(tmp_path / "new"))
    compiled("cuda:sm_80")
    folder = tmp_path / "new" / "000-cuda-sm_80"
    assert passes_in(folder)[3:] == [*LOWERING, "schedule", "generate_code", "load", "all"]
    assert "__global__" in (folder / "code" / "001-pullback_reduce.txt").read_text()


def test_a_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PULLBACK_DUMP", str(tmp_path / "file"))
    with pytest.raises(pb.FileError, match=r"PULLBACK_DUMP: cannot write.*file"):
        compiled()(X)
