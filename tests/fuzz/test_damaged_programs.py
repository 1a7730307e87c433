"""Damaged `.pbk` files and state_dicts: refused with a clear error, or loaded as they stand."""

import collections
import contextlib
import hashlib
import json
import platform
import struct
import types
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from eager_training import Formula, normal, weight
from mutations import (
    ODD_NUMBERS,
    ODD_TEXTS,
    ODD_VALUES,
    choices_for,
    damaged_weights,
    with_bytes_changed,
    with_fields_changed,
)

import pullback as pb
from pullback.backends.runtime import native
from pullback.backends.runtime.bundle import read_bundle, read_sections
from pullback.commands import inspect

RUNTIME = Path(__file__).parents[1] / "backends" / "runtime"
FROZEN = sorted(RUNTIME.glob(f"version-*/{platform.machine()}.pbk"))


def assembled(start, text, sections):
    """With a checksum that fits the manifest."""
    header = start[:12] + struct.pack("<I", len(text)) + hashlib.sha256(text).digest()
    return b"".join([header, text, *sections.values()])


def damaged(content, manifest, sections, random):
    """The file, and its state. The code is changed only where a checksum tells."""
    text = json.dumps(manifest)
    match random.choice(["fields", "fields", "fields", "fields", "manifest", "state", "file"]):
        case "fields":
            text = with_fields_changed(text, random).encode()
        case "manifest":
            text = with_bytes_changed(text.encode(), random)
        case "state":
            sections = sections | {"state": damaged_weights(sections["state"], random)}
            listed = [
                {"name": name, "length": len(x), "sha256": hashlib.sha256(x).hexdigest()}
                for name, x in sections.items()
            ]
            text = json.dumps(manifest | {"sections": listed}).encode()
        case "file":
            return with_bytes_changed(content, random), sections["state"]
    return assembled(content, text, sections), sections["state"]


def seen_by_the_code(path):
    return {
        name: (
            [(x.name, x.role, x.type, x.layout) for x in stage.interface.ports],
            [x.checked for x in stage.interface.assertions],
            stage.code.target,
            stage.code.details,
        )
        for name, stage in read_bundle(path).stages.items()
    }


def results_of(program):
    """Of all that it can be asked. A refusal counts as None."""

    def call(entry):
        types = entry.inputs.items()
        shapes = {name: [2 if str(n).isidentifier() else n for n in x.shape] for name, x in types}
        if any(type(n) is not int or n > 99 for x in shapes.values() for n in [*x, 25 * len(x)]):
            return None
        return entry(**{name: np.ones(shapes[name], x.dtype) for name, x in types})

    questions = {"state": program.state_dict, "text": lambda: program.explain().splitlines()}
    for name in getattr(program, "entry_points", ["run"])[::-1]:
        entry = program if name == "run" else program.entry_point(name)
        questions[name] = lambda entry=entry: call(entry)
    if hasattr(program, "entry_points"):
        questions["settings"] = lambda: (program.hyperparameters, program.loss_scale)
        questions["steps"] = lambda: program.private_steps
    results = dict.fromkeys(questions)
    for name, question in questions.items():
        with contextlib.suppress(pb.PullbackError):
            results[name] = question()
    return results


def check_loaded(path, state, monkeypatch, own_view, own_results):
    program, stored = pb.load(path), safetensors.numpy.load(state)
    program.save(again := path.with_name("again.pbk"))
    np.testing.assert_equal(dict(read_bundle(again).state), stored)
    if seen_by_the_code(path) == own_view and own_results:
        found = results_of(program)
        for name in {"run", "accumulate", "evaluate", "predict"} & found.keys():
            if found[name] is not None:
                leaves = (pb.ir.trees.flatten(x[name])[0] for x in (found, own_results))
                np.testing.assert_equal(
                    *([x for x in side if hasattr(x, "dtype")] for side in leaves)
                )
        return "ran"
    # To run code under another description is as to run damaged code. All around it is still tried.
    with monkeypatch.context() as patch:
        patch.setattr(pb.backends.runtime.calls.Callee, "launch", lambda *arguments: None)
        results_of(program)
    return "loaded"


def check_reader(source, path, trials, monkeypatch, capsys):
    content, (manifest, sections) = source.read_bytes(), read_sections(source)
    view, results = seen_by_the_code(source), results_of(pb.load(source))
    load_code, verdicts = native._open, collections.Counter()

    def load_own_code(code):
        assert code == sections["code"]
        return load_code(code)

    monkeypatch.setattr(native, "_open", load_own_code)
    for seed, random in trials:
        changed, state = damaged(content, manifest, sections, random)
        path.write_bytes(changed)
        try:
            try:
                inspect.run(types.SimpleNamespace(program=path, all=True))
                assert capsys.readouterr().out.replace("\n", "").isprintable()
                pb.load(path)
            except (pb.FileError, pb.UnsupportedError) as error:
                assert str(error).startswith(f"{path}: ") and len(str(error)) < 3000
                verdicts["refused"] += 1
                continue
            is_own = state == sections["state"]
            verdicts[check_loaded(path, state, monkeypatch, view, is_own and results)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}, in {path}")
            raise
    print(verdicts)
    assert verdicts["refused"] > verdicts["ran"] > 0


@pytest.mark.parametrize("source", FROZEN, ids=lambda path: path.parent.name)
def test_files_of_each_version(source, tmp_path, request, monkeypatch, capsys):
    check_reader(source, tmp_path / "x.pbk", choices_for(request, 200), monkeypatch, capsys)


@pytest.mark.slow
def test_a_private_step_with_nested_results(tmp_path, request, monkeypatch, capsys):
    model = Formula(lambda self, x: {"y": x * self.w, "more": [x + 1, None]}, w=weight(3))
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.1), (normal(2, 3), normal(2, 3))
    privacy = pb.Privacy(1, 1, 2, 0.5, seed=1)
    step = pb.train_step(model, lambda y, t: (y["y"] * t).mean(), optimizer, batch, privacy)
    step(*batch)
    step.save(source := tmp_path / "step.pbk", entry_points=["run", "predict"])
    check_reader(source, tmp_path / "x.pbk", choices_for(request, 1000), monkeypatch, capsys)


def test_state_dicts(tmp_path, request):
    step, verdicts = pb.load(FROZEN[-1]), collections.Counter()
    stored = read_bundle(FROZEN[-1]).state
    for seed, random in choices_for(request, 500):
        before, x = step.state_dict()["weight"], np.full((2, 3), float(seed))
        state = random.choice([{}, dict(stored)]) | {"weight": x}
        arrays = [
            x.T,
            x[0],
            x[None],
            x[:0],
            x.astype("f"),
            x.astype(">d"),
            x.astype(object),
            x * 1j,
        ]
        arrays += [x.tolist(), [[1.0], []], np.broadcast_to(0.0, (2**40, 3)), x.T.copy().T]
        tensors = [torch.tensor(x, requires_grad=seed % 2 == 0), torch.empty(2, 3, device="meta")]
        odd = random.choice(random.choice([arrays, tensors, ODD_NUMBERS, ODD_TEXTS, ODD_VALUES]))
        key = random.choice([*["weight"] * 9, *state, *ODD_TEXTS, None, 0])
        state = random.choice([*[state | {key: odd}] * 6, {key: x}, odd])
        try:
            step.load_state_dict(state)
            expected, verdict = state["weight"], "loaded"
        except pb.PullbackError as error:
            assert "expected" in str(error)
            expected, verdict = before, "refused"
        np.testing.assert_array_equal(step.state_dict()["weight"], expected, f"seed {seed}")
        verdicts[verdict] += 1
    print(verdicts)
    assert verdicts["refused"] > verdicts["loaded"] > 0
