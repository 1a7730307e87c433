"""`PULLBACK_DUMP` shows every pass, and changes no result."""

import re
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import ir, ops
from pullback.compiler.driver import compile_graph

ARCHITECTURE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
X = np.linspace(0, 1, 120, dtype="f").reshape(3, 40)


def compiled(target="cpu"):
    graph = ir.trace(lambda x: ops.exp(x).sum(1), {"x": ir.TensorType(X.shape, X.dtype)})
    return compile_graph(graph, target)


def passes_in(folder):
    return [line.split()[-1] for line in (folder / "times.txt").read_text().splitlines()]


def after(name, folder):
    (path,) = folder.glob(f"??-{name}.txt")
    return path.read_text()


def test_each_compilation_gets_a_new_folder_even_from_the_cache(tmp_path, monkeypatch):
    expected = compiled()(X)
    (mine := tmp_path / "001-cpu").mkdir()
    monkeypatch.setenv("PULLBACK_DUMP", str(tmp_path))
    np.testing.assert_array_equal(compiled()(X), expected)
    compiled("reference")
    (folder,) = set(tmp_path.iterdir()) - {mine}
    assert list(mine.iterdir()) == []
    passes = passes_in(folder)
    assert (passes[0], *passes[-4:]) == ("inline_calls", "schedule", "generate_code", "link", "all")
    assert "= exp(%x)" in after("simplify", folder)
    assert "+= exp(x#0[40*i0 + k0])" in after("fuse", folder)
    (code,) = folder.glob("code/*.ll")
    assert f"{code.stem} {{" in after("schedule", folder)
    assert f"{code.stem}:" in code.with_suffix(".s").read_text()


def test_a_gpus_source_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_DUMP", str(tmp_path / "new"))
    compiled("cuda:sm_80")
    folder = tmp_path / "new" / "000-cuda-sm_80"
    assert passes_in(folder)[-4:] == ["schedule", "generate_code", "load", "all"]
    assert "__global__" in (folder / "code" / "001-pullback_reduce.txt").read_text()


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cuda:sm_90"])
def test_the_manual_shows_what_the_passes_make(target, tmp_path, monkeypatch):
    program, names = re.search(r"```python\n(.*?)w, b = pb", ARCHITECTURE, re.DOTALL)[1], {}
    exec(program, names)
    types = {
        n: ir.TensorType(x.shape, x.dtype) for n, x in zip("wbxy", names["arrays"], strict=True)
    }
    monkeypatch.setenv("PULLBACK_DUMP", str(tmp_path))
    compile_graph(ir.trace(names["descend"], types), target)
    (folder,) = tmp_path.iterdir()
    passes = passes_in(folder)
    for name in passes[:-1]:
        assert f"`{name}`" in ARCHITECTURE, f"docs/architecture.md does not name the pass {name}"
    pattern = rf"<!-- {target.partition(':')[0]} (\w+) -->\n```text\n(.*?)```"
    listings = re.findall(pattern, ARCHITECTURE, re.DOTALL)
    assert listings
    for name, listing in listings:
        for excerpt in re.split(r" *…\n", listing):
            assert excerpt in after(name, folder), f"the listing after {name} is out of date"


def test_a_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PULLBACK_DUMP", str(tmp_path / "file"))
    with pytest.raises(pb.FileError, match=r"PULLBACK_DUMP: cannot write.*file"):
        compiled()(X)
