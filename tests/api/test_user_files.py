"""What the commands do to files that are already there, and to files that are damaged."""

import io
import os
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import torch

import pullback as pb
from pullback.backends.cpu.aot import c_interface
from pullback.cli import main
from pullback.compiler.export import serialize
from pullback.onnx import gradient
from pullback.saving import Module

WEIGHT, X = np.arange(600, dtype="f").reshape(200, 3) / 600, np.ones((2, 200), "f")
C_FILES = ["libmodel.so", "model.h", "model.safetensors"]
EMIT_C = "compile model.onnx --emit c -o ."
NOT_OURS = "will not replace a file that pullback did not write, or that has changed since"


def write_model(location):
    """With its weight in an external file, and a tensor that nothing uses in another."""
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 20]>
        linear (float[N, 200] x) => (float[N, 3] y) { y = MatMul(x, weight) }"""
    )
    for name, file in ("weight", location), ("unused", "unused.bin"):
        tensor = model.graph.initializer.add(name=name, dims=WEIGHT.shape, data_type=1)
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=file)
        WEIGHT.tofile(file)
    Path("model.onnx").write_bytes(model.SerializeToString())


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("originals"))
        write_model("weight.bin")
        np.savez("in.npz", x=X, target=np.ones((2, 3), "f"))
        layer = torch.nn.Linear(200, 3, bias=False)
        layer.weight.data = torch.tensor(WEIGHT.T.copy())
        torch.export.save(torch.export.export(layer, (torch.tensor(X),)), "model.pt2")
        succeeds("compile model.onnx -o step.pbk --loss mse")
    return folder


@pytest.fixture(autouse=True)
def folder(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def succeeds(line):
    assert main(line.split()) == 0


@pytest.fixture
def refusal(capfd, monkeypatch):
    """The one line with which a command stops, before it has compiled or changed anything."""

    def run(line):
        before = contents()
        capfd.readouterr()
        with monkeypatch.context() as patch:
            patch.delattr(Module, "compile")
            patch.delattr(gradient, "_check")
            assert main(line.split()) == 1
        assert contents() == before
        (printed,) = capfd.readouterr().err.splitlines()
        return printed

    return run


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "inputs"),
    [
        ("grad model.onnx --example in.npz -o", "model.onnx in.npz weight.bin unused.bin"),
        ("compile model.onnx -o", "model.onnx weight.bin unused.bin"),
        ("compile model.pt2 -o", "model.pt2"),
        ("run step.pbk in.npz -o", "step.pbk in.npz"),
        ("run step.pbk in.npz -o out.npz --save", "in.npz"),
    ],
)
def test_no_command_replaces_an_input(line, inputs, link, refusal):
    for name in inputs.split():
        if link:
            link(name, f"link-{name}")
        output = f"link-{name}" if link else Path(name).absolute()
        assert f"got {name}, which is an input" in refusal(f"{line} {output}")


def test_a_derived_name_is_never_an_input_or_another_output(refusal):
    os.symlink("out", "link")
    assert "which is for the outputs" in refusal("run step.pbk in.npz -o out --save link")
    write_model("grad.onnx.data")
    assert "which is an input" in refusal("grad model.onnx -o grad.onnx")


@pytest.mark.parametrize(
    "line",
    [
        "grad model.onnx -o missing/out",
        "compile model.onnx -o .",
        "compile model.onnx --emit c -o in.npz",
        "compile model.onnx --emit c -o missing/out",
        "run step.pbk in.npz -o out.npz --save missing/out",
    ],
)
def test_an_output_that_cannot_be_written_is_refused_before_the_work(line, refusal):
    assert "cannot write" in refusal(line)


@pytest.mark.parametrize("name", C_FILES)
def test_a_c_library_replaces_only_its_own_unchanged_files(name, refusal):
    path = Path(name)
    path.write_text("somebody's")
    assert f"{name}: {NOT_OURS}" in refusal(EMIT_C)
    with pytest.raises(pb.FileError, match=NOT_OURS):
        pb.compile(pb.ops.exp).emit_c(".", "model", X)
    path.unlink()

    succeeds(EMIT_C)
    own = path.read_bytes()
    for position in (len(own) // 2, len(own) - 2):
        path.write_bytes(own[:position] + bytes([own[position] ^ 1]) + own[position + 1 :])
        assert f"{name}: {NOT_OURS}" in refusal(EMIT_C)
    path.unlink()
    Path("moved").write_bytes(own)
    path.symlink_to("moved")
    assert f"{name}: {NOT_OURS}" in refusal(EMIT_C)
    path.unlink()
    succeeds(EMIT_C)


@pytest.mark.slow
def test_a_c_library_is_written_again_wherever_its_folder_has_moved():
    succeeds("compile model.onnx --emit c -o first")
    os.rename("first", "second")
    (2 * WEIGHT).tofile("weight.bin")
    succeeds("compile model.onnx --emit c -o second")
    assert sorted(os.listdir("second")) == C_FILES
    assert (safetensors.numpy.load_file("second/model.safetensors")["weight"] == 2 * WEIGHT).all()


def test_weights_that_are_saved_during_the_compilation_survive(monkeypatch):
    compile = Module.compile

    def meanwhile(*arguments):
        Path("model.safetensors").write_text("trained")
        return compile(*arguments)

    monkeypatch.setattr(Module, "compile", meanwhile)
    expected = contents() | {Path("model.safetensors"): b"trained"}
    assert main(EMIT_C.split()) == 1 and contents() == expected


def test_external_data_replaces_only_its_own_unchanged_file(refusal, monkeypatch):
    line, data = "grad model.onnx -o grad.onnx", Path("grad.onnx.data")
    data.write_text("somebody's")
    succeeds(line)  # Its tensors fit in the one file.
    monkeypatch.setattr(serialize, "MOST_INLINE_BYTES", 2000)
    assert f"{data}: {NOT_OURS}" in refusal(line)
    # Constants show their size only once the graph is lowered.
    with pytest.raises(pb.FileError, match=NOT_OURS):
        pb.compile(lambda x: x @ WEIGHT).export_onnx("grad.onnx", X)
    assert data.read_text() == "somebody's"
    data.unlink()
    for _ in range(2):
        succeeds(line)
    feed = {"x": X, "y_grad": np.ones((2, 3), "f")}
    (y,) = onnxruntime.InferenceSession("grad.onnx").run(["y"], feed)
    np.testing.assert_allclose(y, X @ WEIGHT, 1e-5)
    data.write_bytes(b"!" + data.read_bytes()[1:])
    assert NOT_OURS in refusal(line)


@pytest.mark.parametrize("failure", [PermissionError(13, "Permission denied"), KeyboardInterrupt()])
@pytest.mark.parametrize(
    ("line", "is_again", "renames"),
    [
        ("compile model.onnx --emit c -o c", False, 3),
        ("compile model.onnx --emit c -o c", True, 5),
        ("run step.pbk in.npz -o out.npz --save step.pbk", True, 3),
    ],
)
def test_several_files_are_written_all_or_not_at_all(line, is_again, renames, failure, monkeypatch):
    monkeypatch.setattr(c_interface, "link", lambda *_: [b"linking takes a while"])
    if is_again:
        succeeds(line)
    (2 * WEIGHT).tofile("weight.bin")
    before, replace = contents(), os.replace

    def failing(source, target):
        if ".pullback-" in f"{source}{target}" and next(countdown, None) == 0:
            raise failure
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    for survivors in range(renames):
        countdown = iter(range(survivors, -1, -1))
        assert main(line.split()) != 0 and contents() == before
    succeeds(line)
    assert contents() != before


def flipped(content, part):
    position = content.index(part) + len(part) // 2
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


def zipped(member, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        archive.writestr("x.npy", member)
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "line", "payload"),
    [
        ("model.pt2", "compile model.pt2 -o new", WEIGHT.T.tobytes()),
        ("in.npz", "run step.pbk in.npz -o new", X.tobytes()),
        ("in.npz", "grad model.onnx --example in.npz -o new", X.tobytes()),
        ("step.pbk", "run step.pbk in.npz -o new", WEIGHT.tobytes()),
        ("step.pbk", "inspect step.pbk", WEIGHT.tobytes()),
    ],
    ids=["pt2", "npz", "example", "pbk", "inspect"],
)
def test_a_damaged_input_gets_one_message(name, line, payload, refusal):
    path = Path(name)
    whole, deflated = path.read_bytes(), zipped(npy(WEIGHT), zipfile.ZIP_DEFLATED)
    for content, message in [
        (b"", "empty|truncated"),
        (whole[:3], "truncated"),
        (whole[: len(whole) // 2], "truncated"),
        (whole[:-30], "truncated"),
        (flipped(whole, payload), "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (npy(X), "starts with"),
        (Path("model.onnx").read_bytes(), "starts with"),
        (deflated[:35] + b"\xff" * 9 + deflated[44:], "expected"),
        (zipped(b"text"), "expected"),
        (zipped(npy(X)[:-8]), "expected"),
        (zipped(npy(X).replace(b"}", b"(")), "expected"),
        (
            zipped(npy(X).replace(b"(2, 200), }" + b" " * 12, b"(999999999999999, 1), }")),
            "expected",
        ),
        (zipped(npy(np.array([{}]))), "expected"),
    ]:
        path.write_bytes(content)
        assert re.search(f": {name}: .*({message})", refusal(line))
    path.unlink()
    assert re.search(f": {name}: .*No such file", refusal(line))
    path.mkdir()
    assert re.search(f": {name}: .*Is a directory", refusal(line))
