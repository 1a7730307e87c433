"""What is refused when a file is read, and what survives when writing one fails."""

import dataclasses
import functools
import operator
import platform
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from bare_python import BarePython
from hypothesis import given
from hypothesis import strategies as st
from size_expressions import expressions

import pullback as pb
from pullback.backends.cpu.aot import linking
from pullback.backends.runtime import native, processor
from pullback.backends.runtime.bundle import (
    VERSION,
    Stage,
    read_bundle,
    read_sections,
    write_bundle,
    write_sections,
)
from pullback.backends.runtime.encoding import decode_size, encode_size
from pullback.backends.runtime.settings import range_of
from pullback.ir import sizes

# Each was written by the first release, and must never be written again. See README.md there.
FROZEN = Path(__file__).parent / "version-1"
OWN = FROZEN / f"{platform.machine()}.pbk"
(FOREIGN,) = set(FROZEN.glob("*.pbk")) - {OWN}


@pytest.fixture
def path(tmp_path):
    copy = tmp_path / "step.pbk"
    copy.write_bytes(OWN.read_bytes())
    return copy


@pytest.fixture
def no_code_runs(monkeypatch):
    monkeypatch.setattr(native, "_open", lambda content: pytest.fail("its code was loaded"))


def test_a_version_2_file_still_prepares_its_weights():
    program = pb.load(FROZEN.with_name("version-2") / OWN.name)
    x = np.linspace(0, 1, 40).reshape(5, 8)
    for weight in (np.arange(160.0).reshape(8, 20) / 8, np.eye(8, 20)):
        if weight[0, 0]:
            program.load_state_dict({"w": weight})
        np.testing.assert_allclose(program(x), x @ weight)
    assert "run once for each set of weights" in program.explain()


def test_a_version_1_file_still_trains(path):
    assert path.read_bytes()[8:12] == b"\1\0\0\0"
    step, rng = pb.load(path), np.random.default_rng(0)
    assert step.hyperparameters == [
        {"lr": 0.5, "weight_decay": 0, "momentum": 0.75, "dampening": 0.25}
    ]
    weight, velocity = np.arange(6.0).reshape(2, 3) / 8, None
    for rows in (5, 1, 300):
        x, y = rng.standard_normal((rows, 3)), rng.integers(2, size=rows)
        odds = np.exp(x @ weight.T)
        chances = odds / odds.sum(1, keepdims=True)
        np.testing.assert_allclose(step(x, y), -np.log(chances[range(rows), y]).mean(), 1e-12)
        grad = (chances - np.eye(2)[y]).T @ x / rows
        velocity = grad if velocity is None else 0.75 * velocity + 0.75 * grad
        weight = weight - 0.5 * velocity
        step.save(path)
        step = pb.load(path)
    np.testing.assert_allclose(step.state_dict()["weight"], weight, 1e-12)
    with pytest.raises(pb.OutOfRangeError, match=r"got 2 at position \[0\]"):
        step(x[:1], np.array([2]))


def test_an_earlier_step_says_to_save_it_again(path):
    x, y = np.ones((2, 3)), np.array([0, 1])
    for _ in range(2):
        step = pb.load(path)
        for call, batch in (step.accumulate, (x, y)), (step.evaluate, (x, y)), (step.predict, [x]):
            with pytest.raises(pb.UnsupportedError, match="save the step again"):
                call(*batch)
        step.save(path)


def test_a_private_version_1_file_goes_on_with_its_account(path):
    step = pb.load(FROZEN / "private" / OWN.name)
    before = np.array(step.state_dict()["weight"])
    assert step.private_steps == 2
    np.testing.assert_allclose(step(np.zeros((4, 3)), np.zeros(4, int)), np.log(2))
    step.save(path)
    step = pb.load(path)
    assert step.private_steps == 3 and (step.state_dict()["weight"] != before).all()
    np.testing.assert_allclose(step.epsilon(1e-5), 0.04112582125664066, 1e-6)


def test_a_version_3_file_still_has_its_entry_points(path):
    step, whole = pb.load(FROZEN.with_name("version-3") / OWN.name), pb.load(path)
    x, y = np.linspace(0, 1, 15).reshape(5, 3), np.array([0, 1, 1, 0, 1])
    for _ in range(2):
        np.testing.assert_allclose(step.predict(x), x @ whole.state_dict()["weight"].T, 1e-12)
        step.accumulate(x[:2], y[:2])
        np.testing.assert_allclose([step.evaluate(x, y), step(x[2:], y[2:])], whole(x, y), 1e-12)


def test_bad_settings_are_refused(path):
    step = pb.load(path)
    before = step.hyperparameters
    for key, value in [("lr", -1), ("lr", np.inf), ("momentum", np.nan), ("dampening", np.nan)]:
        with pytest.raises(pb.ArgumentError, match=f"{key}: expected a finite number.*got {value}"):
            step.set_hyperparameters(weight_decay=1, **{key: value})
    assert step.hyperparameters == before
    assert not range_of("beta2", 0.9).admits(1) and range_of("lr", -0.1).admits(-0.2)


def test_loading_needs_no_more_of_os_than_conda_forge_builds(path, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    np.testing.assert_allclose(pb.load(path)(np.zeros((1, 3)), np.array([0])), np.log(2))


def test_a_file_for_another_processor_is_refused(path, no_code_runs, monkeypatch):
    with pytest.raises(pb.UnsupportedError, match=f"{FOREIGN}: .*expected Linux on {FOREIGN.stem}"):
        pb.load(FOREIGN)
    bundle = read_bundle(path)
    details = {**bundle.code.details, "features": ["avx2", "avx512f"]}
    code = dataclasses.replace(bundle.code, details=details)
    write_bundle(path, dataclasses.replace(bundle, stages={"run": Stage(bundle.interface, code)}))
    monkeypatch.setattr(processor, "_features", lambda: {"avx2"})
    with pytest.raises(pb.UnsupportedError, match=f"{path}: .*a processor with avx512f, got"):
        pb.load(path)


def test_a_truncated_or_altered_file_is_refused(path, no_code_runs):
    whole = path.read_bytes()
    for position in [*range(60), *range(60, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:position])
        with pytest.raises(pb.FileError, match=f"{path}: truncated in its "):
            pb.load(path)
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        cause = (
            "expected a .pbk" if position < 8 else "version" if position < 12 else "altered|trunc"
        )
        with pytest.raises(pb.FileError, match=f"{path}: .*({cause})"):
            pb.load(path)
    path.write_bytes(whole + b"\0")
    with pytest.raises(pb.FileError, match="altered or damaged"):
        pb.load(path)


def test_a_newer_missing_or_malformed_file_is_refused(path, no_code_runs, monkeypatch):
    manifest, sections = read_sections(path)
    with monkeypatch.context() as newer:
        newer.setattr("pullback.backends.runtime.bundle.VERSION", VERSION + 1)
        write_sections(path, manifest, sections)
    with pytest.raises(pb.FileError, match=f"{path}: .*got version 4, which needs a newer"):
        pb.load(path)
    manifest["interface"]["ports"][2]["shape"] = [1]
    write_sections(path, manifest, sections)
    with pytest.raises(pb.FileError, match=f"{path}: malformed"):
        pb.load(path)
    path.unlink()
    with pytest.raises(pb.FileError, match=f"cannot read: No such file.*{path}"):
        pb.load(path)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("report", None, "manifest.report: expected a string, got None"),
        ("code.details.prepared_bytes", -1, "expected a whole number from 0, got -1"),
        ("interface.ports.0.dtype", None, r"ports\[0\].dtype: expected 'bfloat16' or "),
        ("interface.ports.2.layout", [0, 0], r"the layout's axes: expected \[0, 1\], got \[0, 0\]"),
        ("interface.sizes", [], r"run: the named sizes: expected \['batch'\], got \[\]"),
        ("interface.state_dict.weight", "loss", "'loss' being stored"),
        ("interface.counts", [["*", *(["+", f"n{i}", 1] for i in range(40))]], "at most 100 terms"),
        (
            "stages.predict.interface.ports.1.shape",
            [1, 3],
            r"predict: 'weight': .*\[2, 3\].*\[1, 3\]",
        ),
        ("stages.predict.interface.ports.1.name", "other", "predict: 'other': being stored"),
    ],
)
def test_a_manifest_that_contradicts_itself_is_refused(place, value, message, path, no_code_runs):
    manifest, sections = read_sections(FROZEN.with_name("version-3") / OWN.name)
    *outer, last = (int(key) if key.isdigit() else key for key in place.split("."))
    functools.reduce(operator.getitem, outer, manifest)[last] = value
    write_sections(path, manifest, sections)
    with pytest.raises(pb.FileError, match=f"{path}: malformed.*{message}"):
        pb.load(path)


SAVE = """
import resource, signal, sys, pullback as pb
step = pb.load("step.pbk")
step.set_hyperparameters(lr=1)
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[1]))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
step.save("step.pbk")
"""


@pytest.mark.parametrize("is_killed", [True, False])
def test_the_earlier_file_survives_a_kill_or_a_full_disk(is_killed, path, tmp_path):
    """A limit on a file's size stops the write half-way: by a fatal signal, or with an error."""
    done = BarePython(tmp_path)(
        *("-c", SAVE, "SIG_DFL" if is_killed else "SIG_IGN"),
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
    )
    drafts = [draft.stat().st_size for draft in tmp_path.glob(".pullback-*/*")]
    if is_killed:
        assert (done.returncode, drafts) == (-signal.SIGXFSZ, [5000])
    else:
        assert "cannot write: File too large: 'step.pbk'" in done.stderr and not drafts
    assert path.read_bytes() == OWN.read_bytes()


def test_saving_without_a_compiler_is_refused(path, monkeypatch):
    function = pb.compile(pb.ops.exp)
    monkeypatch.setattr(linking.shutil, "which", lambda name: None)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(pb.UnsupportedError, match=r"expected cc or .*pullback\[link\]"):
        function.save(path, np.ones(3))
    assert path.read_bytes() == OWN.read_bytes()


@given(expressions, st.integers(0, 99), st.integers(0, 99))
def test_a_size_keeps_its_value(size, m, n):
    values = {"m": m, "n": n}
    assert sizes.evaluate(decode_size(encode_size(size)), values) == sizes.evaluate(size, values)
