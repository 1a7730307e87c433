"""Damaged weights, in C and in JavaScript: refused with no change, or read as safetensors does."""

import collections
import io
import itertools
import json
import os
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from eager_training import Formula, normal, weight
from mutations import SEAL, choices_for, damaged_weights, header_and_data, safetensors_file
from torch.nn.functional import mse_loss

import pullback as pb
from pullback.backends.cpu.aot import linking

HERE = Path(__file__).parent
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
NAME = 'é😀"\\/\n'
STATE_DICT = {"a", "b", "none", "count", NAME}


def small_step():
    """Two weights of one size, an empty one, an integer, and an awkward name that is tied."""
    weights = {"a": weight(3), "b": weight(3), "none": weight(0, 2), NAME: weight(1, 3)}
    model = Formula(lambda m, x: x * m.a + m.b * m.tied + m.none.sum() + m.count, **weights)
    model.tied = model.get_parameter(NAME)
    model.register_buffer("count", torch.tensor(3, dtype=torch.int8))
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.1, 0.9), (normal(2, 3), normal(2, 3))
    return pb.train_step(model, mse_loss, optimizer, batch, target="reference")


def tensors_in(content):
    return {
        name: (x["dtype"], x["shape"], x["data"]) for name, x in safetensors.deserialize(content)
    }


def as_safetensors_reads(content, wanted):
    """A library passes over other tensors and the metadata, so those are made harmless first."""
    if content[8:].startswith(SEAL):
        stated, rest = content[8 + len(SEAL) :][:8], content[16 + len(SEAL) :]
        assert int(stated, 16) == zlib.crc32(rest)
    header, data = header_and_data(content)
    entries = {}
    for name, pairs in json.loads(header.decode(errors="replace"), object_pairs_hook=list):
        if name != "__metadata__":
            assert name not in entries
            start, end = (entry := dict(pairs))["data_offsets"]
            if name not in wanted and name != "tied":
                name, entry = f"other {len(entries)}", {"dtype": "U8", "shape": [end - start]}
            entries[name] = entry | {"data_offsets": [start, end] if start != end else [0, 0]}
    found = tensors_in(safetensors_file(json.dumps(entries).encode(), data))
    found |= {NAME: found["tied"]} if "tied" in found else {}
    return {name: found[name] for name in wanted}


def check_reader(command, folder, trials):
    own = (folder / "model.safetensors").read_bytes()
    before, tensors = tensors_in(own), safetensors.numpy.load(own)
    tensors = {name: np.array(x + 1 if name in STATE_DICT else x) for name, x in tensors.items()}
    others = {"tied": tensors[NAME] + 1, "other": np.ones(3), "nothing": np.ones(0)}
    sources, verdicts = [safetensors.numpy.save(tensors | x) for x in ({}, others)], []
    while batch := dict(itertools.islice(trials, 2000)):
        files = {seed: damaged_weights(x.choice(sources), x) for seed, x in batch.items()}
        given = b"".join(len(x).to_bytes(8, "little") + x for x in files.values())
        limit = os.environ | {"ASAN_OPTIONS": "max_allocation_size_mb=1"}
        done = subprocess.run(command, input=given, capture_output=True, cwd=folder, env=limit)
        assert done.returncode == 0, f"from seed {min(files)}: {done.stderr[-3000:].decode()}"
        answers = io.BytesIO(done.stdout)
        for (seed, content), is_live in itertools.product(files.items(), [True, False]):
            message, saved = (answers.read(int.from_bytes(answers.read(8), "little")) for _ in "ab")
            try:
                if message:
                    assert message.startswith(b"weights: ") and saved == (own if is_live else b"")
                else:
                    expected = as_safetensors_reads(content, STATE_DICT if is_live else before)
                    assert tensors_in(saved) == before | expected
            except Exception as error:
                error.add_note(f"seed {seed}: {content!r}")
                raise
            verdicts.append(bool(message))
    print(collections.Counter("refused" if x else "read" for x in verdicts))
    assert 0.5 < np.mean(verdicts) < 0.95


@pytest.mark.slow
def test_in_c_under_sanitizers(tmp_path, monkeypatch, request):
    monkeypatch.setattr(linking, "_FLAGS", [*linking._FLAGS, *SANITIZERS])
    small_step().emit_c(tmp_path, target="cpu", entry_points=[])
    command = ["cc", *SANITIZERS, "-I.", HERE / "read_weights.c", tmp_path / "libmodel.so"]
    subprocess.run([*command, f"-Wl,-rpath,{tmp_path}", "-o", "read"], cwd=tmp_path, check=True)
    check_reader(["./read"], tmp_path, choices_for(request, 4000))


@pytest.mark.emulated
def test_in_javascript(tmp_path, request):
    small_step().emit_js(tmp_path, entry_points=[])
    check_reader(["node", HERE / "read_weights.mjs"], tmp_path, choices_for(request, 1000))
