"""The kernel cache on disk: whatever happens to it costs only time."""

import dataclasses
import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback.backends import cache
from pullback.backends.cpu import machine
from pullback.backends.cpu.codegen import functions
from pullback.backends.cpu.launches import GENERATOR

SCRIPT = """
import sys
import numpy as np
import pullback as pb

x = np.arange(100_000, dtype="float32")
assert (pb.compile(pb.grad(lambda x: (x * x).sum()))(x) == 2 * x).all()
print("tvm" in sys.modules)
"""


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


@pytest.mark.slow
def test_processes_share_it_and_need_no_c_compiler(entries):
    def load_tvm(count):
        command, environment = [sys.executable, "-c", SCRIPT], os.environ | {"PATH": ""}
        processes = [
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(count)
        ]
        return [{b"True\n": True, b"False\n": False}[x.communicate()[0]] for x in processes]

    assert any(load_tvm(3))
    assert load_tvm(1) == [False]
    for entry in entries.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert load_tvm(1) == [True]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"!"),
        lambda path: path.write_bytes(path.with_name("other").read_bytes()),
        lambda path: (path.unlink(), path.mkdir()),
    ],
)
def test_a_damaged_entry_is_built_again(entries, damage):
    for key in ("own", "other"):
        cache.write(key, key.encode())
    damage(entries / "own")
    assert cache.cached("own", lambda: b"built") == b"built"
    assert sorted(os.listdir(entries)) == ["other", "own"]


def test_an_entry_that_would_push_out_much_else_is_not_kept(entries, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_MEGABYTES", "1")
    cache.write("small", b"code")
    cache.write("large", bytes(1 << 20))
    assert os.listdir(entries) == ["small"]


def test_a_cache_that_cannot_be_written(entries, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    cache.write("old", b"kept")
    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [cache.cached(key, lambda: b"built") for key in ("old", "new")] == [b"kept", b"built"]
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(entries / "old"))
    assert cache.cached("old", lambda: b"built") == b"built"


def test_its_size_is_bounded_and_what_is_used_stays(entries, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_MEGABYTES", "1")
    cache.write("favourite", b"code")
    for number in range(100):
        cache.write(str(number), bytes(50_000))
        os.utime(entries / str(number), (number, number))
        assert cache.read("favourite") == b"code"
        assert sum(entry.stat().st_size for entry in entries.iterdir()) <= 1 << 20
    assert cache.read("99") and not cache.read("0")
    monkeypatch.setenv("PULLBACK_CACHE_MEGABYTES", "1G")
    with pytest.raises(pb.ArgumentError, match="PULLBACK_CACHE_MEGABYTES: expected a whole number"):
        cache.write("any", b"")


def test_a_key_covers_the_compiler_tvm_and_the_processor(monkeypatch):
    def key(processor=machine.AVX2):
        cache._toolchain.cache_clear()
        try:
            return cache.cache_key(processor)
        finally:
            cache._toolchain.cache_clear()

    keys = [key(), key(machine.AVX512), key(dataclasses.replace(machine.AVX2, cache_bytes=1))]
    monkeypatch.setattr(cache.importlib.metadata, "version", lambda name: "another")
    keys.append(key())
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.stem == "tiles"))
    assert len({*keys, key()}) == 5


@pytest.mark.slow
def test_a_kernels_key_covers_all_that_runs_to_spell_it_out(entries, monkeypatch):
    files, spell = set(), functions.kernel_module

    def traced(*arguments):
        sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
        try:
            return spell(*arguments)
        finally:
            sys.setprofile(None)

    def loss(x, weight, rows):
        return pb.ops.gather(pb.ops.conv2d(x, weight, padding=1).transpose(1, 0, 3, 2), rows).max()

    monkeypatch.setattr(functions, "kernel_module", traced)
    arrays = np.ones((2, 8, 9, 9), "float32"), np.ones((8, 8, 3, 3), "float32"), np.arange(3)
    pb.compile(pb.grad(lambda *arrays: pb.ops.exp(loss(*arrays))))(*arrays)
    backends = Path(cache.__file__).parent
    ours = [x for x in files if x.is_relative_to(backends.parent) and ".venv" not in x.parts]
    covered = [backends.parent / "ir", Path(__file__), *(backends / x for x in GENERATOR)]
    assert Path(functions.__file__) in ours
    assert [x for x in ours if not any(map(x.is_relative_to, covered))] == []


def test_a_kernels_key_outlives_an_edit_to_the_schedules(monkeypatch):
    def key_after_editing(stem):
        monkeypatch.setattr(Path, "read_bytes", lambda x: read(x) + b"#" * (x.stem == stem))
        cache._toolchain.cache_clear()
        try:
            return cache.code_key(GENERATOR)
        finally:
            cache._toolchain.cache_clear()

    read, usual = Path.read_bytes, cache.code_key(GENERATOR)
    assert key_after_editing("tiles") == usual
    assert usual not in map(key_after_editing, ("nests", "elementary", "lanes", "sizes"))


def test_the_files_of_others_are_neither_touched_nor_counted(entries, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_MEGABYTES", "1")
    cache.write("own", b"code")
    (entries / "folder").mkdir()
    theirs = {
        "notes.txt": b"text",
        "empty": b"",
        "a" * 64: bytes(2 << 20),
        f"{'b' * 64}.{'c' * 16}": b"named like a draft",
        "own.copy": (entries / "own").read_bytes(),
        "folder/own": (entries / "own").read_bytes(),
        "taken": b"under the name of an entry",
    }
    for name, content in theirs.items():
        (entries / name).write_bytes(content)
        os.utime(entries / name, (1, 1))
    (entries / "link").symlink_to("nowhere")
    (draft := entries / f"own.{'d' * 16}").write_bytes(theirs["own.copy"][:-2])
    for key in ("taken", "link", *map(str, range(40))):
        assert cache.cached(key, lambda: bytes(50_000)) == bytes(50_000)
    assert {name: (entries / name).read_bytes() for name in theirs} == theirs
    assert (entries / "taken").stat().st_mtime == 1 and (entries / "link").is_symlink()
    assert not draft.exists() and not cache.read("0") and cache.read("39")


@pytest.mark.slow
def test_tvm_is_imported_in_part_and_still_serves_others():
    script = """
import sys
import pullback.backends.tir
assert not {"tvm.relax", "tvm.topi"} & set(sys.modules)
import tvm
assert tvm.relax.BlockBuilder() and tvm.topi.add and not hasattr(tvm, "nothing")
"""
    without_torch = "import sys; sys.modules['torch'] = None"
    subprocess.run([sys.executable, "-c", without_torch + script], check=True)
