"""The library for C: the example that trains with it, and its functions through ctypes."""

import copy
import ctypes
import itertools
import platform
import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from bare_python import BarePython
from c_library import ARGUMENT, DATA, FILE, OK, Library
from eager_training import Formula, assert_close, eager_step, normal, sgd, weight
from hypothesis import given, settings
from size_expressions import expressions
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import pullback as pb
from pullback.backends.cpu.aot import c_text
from pullback.backends.cpu.aot.library import source
from pullback.ir import sizes

EXAMPLE = Path(__file__).parents[3] / "examples" / "c_training"
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def output_of(*command):
    return subprocess.check_output(command, text=True)


def tools(architecture):
    """The compiler, and what goes before a program to run it."""
    if architecture == platform.machine():
        return "cc", [f"qemu-{architecture}"]
    triple = f"{architecture}-linux-gnu"
    return f"{triple}-gcc", [f"qemu-{architecture}", "-L", f"/usr/{triple}"]


def built_example(folder, target, compiler):
    """The command that trains."""
    runpy.run_path(EXAMPLE / "export.py")["main"](folder, target)
    linking = [f"-I{folder}", f"-L{folder}", "-ldigits", "-Wl,-rpath,$ORIGIN"]
    output_of(compiler, *STRICT, EXAMPLE / "train.c", *linking, "-o", folder / "train")
    return [folder / x for x in ("train", "digits.data", "digits.safetensors", "new.safetensors")]


def check_example(command):
    text = output_of(*command)
    printed = [float(loss) for loss in re.findall(r"loss (\S+)", text)]
    example = runpy.run_path(EXAMPLE / "export.py")
    (model, optimizer), (x, y) = example["network"](), example["digits"]()
    (x, new), (y, answers) = x.double().split(1500), y.split(1500)
    batches, expected = list(zip(x.split(32), y.split(32), strict=True)), []
    before = copy.deepcopy(model.double().state_dict())
    for _ in range(3):
        expected += [eager_step(model, cross_entropy, optimizer, batch) for batch in batches]
        optimizer.param_groups[0]["lr"] /= 2
    np.testing.assert_allclose(printed, expected[9::10], rtol=1e-4)
    assert f"Read {(model(new).argmax(1) == answers).sum()} of 297 new digits" in text
    trained = safetensors.torch.load_file(command[-1])
    for name, exact in model.state_dict().items():
        assert (trained[name] - exact).norm() < 1e-4 * (exact - before[name]).norm()


@pytest.mark.slow
def test_the_example_trains_as_eager_torch_does_with_only_libc(tmp_path):
    check_example(built_example(tmp_path, "cpu", "cc"))
    needed = re.findall(
        r"NEEDED.*\[(.*?)\.so", output_of("readelf", "-d", tmp_path / "libdigits.so")
    )
    assert "libc" in needed and set(needed) <= {"libc", "libm", "libpthread", "ld-linux-aarch64"}
    exported = output_of("nm", "-D", "--defined-only", tmp_path / "libdigits.so").split()[2::3]
    assert set(exported) == set(re.findall(r"(digits_\w+)\(", (tmp_path / "digits.h").read_text()))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("target", "architecture", "model"),
    [("cpu:aarch64", "aarch64", "cortex-a53"), ("cpu:x86-64-v3", "x86_64", "Haswell-v4")],
)
def test_the_example_on_the_least_of_other_processors(target, architecture, model, tmp_path):
    compiler, emulator = tools(architecture)
    check_example([*emulator, "-cpu", model, *built_example(tmp_path, target, compiler)])


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("level", "model", "missing"), [(3, "Nehalem", "avx"), (4, "Haswell-v4", "avx512f")]
)
def test_a_lesser_processor_is_refused(level, model, missing, tmp_path):
    compiler, emulator = tools("x86_64")
    emulator += ["-cpu", model]
    command = built_example(tmp_path, f"cpu:x86-64-v{level}", compiler)
    done = subprocess.run([*emulator, *command], capture_output=True, text=True)
    assert done.returncode == 1 and f"a processor with {missing}, got" in done.stderr

    pb.compile(pb.ops.exp, f"cpu:x86-64-v{level}").save(tmp_path / "exp.pbk", np.ones(3))
    through = ["/usr/bin/env", "PATH=/usr/bin", *emulator] * (compiler == "cc")
    script = "import pullback; pullback.load('exp.pbk')"
    done = BarePython(tmp_path)("-c", script, through=through, cwd=tmp_path)
    assert done.returncode == 1 and "exp.pbk: built for cpu:x86-64-v" in done.stderr


def test_code_for_another_machine_compiles_but_does_not_run():
    target = "cpu:x86-64-v3" if platform.machine() == "aarch64" else "cpu:aarch64"
    function = pb.compile(pb.ops.exp, target)
    assert "1 kernels" in function.explain(np.ones(3))
    with pytest.raises(pb.UnsupportedError, match=f"{target} can be saved here, but not run"):
        function(np.ones(3))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("c"), nn.Linear(300, 20).double()
    example = normal(64, 300), torch.randint(20, (64,))
    pb.train_step(model, cross_entropy, sgd(model), example, target="reference").emit_c(
        folder, target="cpu", entry_points=[]
    )
    library = Library(folder)
    yield model, library
    library.close()


def test_any_batch_up_to_the_largest_and_resuming_from_a_file(classifier):
    model, library = copy.deepcopy(classifier[0]), classifier[1]
    optimizer = sgd(model)
    assert library.open(500) == OK
    for rows, threads in zip((500, 1, 499, 64, 7), (1, 0, 5, 2, 3), strict=True):
        batch = normal(rows, 300), torch.randint(20, (rows,))
        assert_close(
            library.step(*batch), eager_step(model, cross_entropy, optimizer, batch).item()
        )
        assert library.save("later") == library.open(500, threads, "later") == OK


def test_a_refused_run_says_why_and_changes_nothing(classifier):
    _, library = classifier
    assert library.open(8) == OK
    x, y, loss = np.ones((4, 300)), np.array([0, 1, 20, 3]), np.empty(())
    for changes, status, message in [
        ({}, DATA, "got 20 at element 2"),
        ({"input": x[:, :9]}, ARGUMENT, "input: expected float64[batch, 300], got float64[4, 9]"),
        ({"input": x.astype("f")}, ARGUMENT, "got float32[4, 300]"),
        ({"target": y[:3]}, ARGUMENT, "target: expected int64[batch], got int64[3]"),
        ({"label": y}, ARGUMENT, "expected one each of input, target, loss; got label"),
        ({"input": np.ones((9, 300))}, ARGUMENT, "batch to be from 1 to 8, got 9"),
        ({"loss": x[1, 2, ...]}, ARGUMENT, "loss: expected memory of its own, got input's"),
        ({"loss": np.ndarray((), float, bytearray(9), 1)}, ARGUMENT, "an address aligned"),
    ]:
        assert library.run(**{"input": x, "target": y, "loss": loss} | changes) == status
        assert message in library.message
    assert library.run(input=x, loss=loss) == ARGUMENT and "got no target" in library.message
    assert library.save("same") == OK
    assert (library.folder / "same").read_bytes() == (
        library.folder / "model.safetensors"
    ).read_bytes()


def test_a_size_at_which_the_model_differs_is_refused(tmp_path):
    model = Formula(lambda self, x: x * self.w * (2 if x.shape[0] % 7 == 0 else 1), w=weight(3))
    example = normal(100, 3), normal(100, 3)
    step = pb.train_step(model, mse_loss, sgd(model), example, target="reference")
    step.emit_c(tmp_path, target="cpu", entry_points=[])
    library, x, y = Library(tmp_path), normal(701, 3), normal(701, 3)
    assert library.open(701) == OK
    assert library.run(input=x[1:].numpy(), target=y[1:].numpy(), loss=np.empty(())) == DATA
    assert "(batch % 7) != 0" in library.message
    assert_close(library.step(x, y), mse_loss(model(x), y).item())
    library.close()


def test_other_weights_are_refused(classifier):
    _, library = classifier
    whole = (library.folder / "model.safetensors").read_bytes()
    for content, message in [
        (whole[:20], "bad: truncated"),
        (whole[:-1], "bad: truncated"),
        (whole + b"x", "bad: expected it to end"),
        (whole.replace(b"[20,300]", b"[300,20]"), "bad: damaged: it does not match its checksum"),
    ]:
        (library.folder / "bad").write_bytes(content)
        assert library.open(8, file="bad") == FILE and message in library.message
    assert library.open(8, file="none") == FILE and "none: No such file" in library.message
    assert library.open(2**62) != OK and "cannot allocate" in library.message
    assert library.open(8) == OK
    assert library.save("no/folder") == FILE and "cannot write" in library.message


def test_saving_spares_a_file_with_the_name_of_its_draft(classifier):
    _, library = classifier
    (theirs := library.folder / "saved.draft-0").write_text("theirs")
    assert library.open(8) == library.save("saved") == library.open(8, file="saved") == OK
    assert list(library.folder.glob("saved.*")) == [theirs] and theirs.read_text() == "theirs"


COUNTING = r"""
#include <stdio.h>
#include <sys/resource.h>
#include <signal.h>
#include "model.h"

static _Atomic int count;
#define COUNTED(name, parameters, ...) \
    void *__libc_##name parameters; \
    void *name parameters { return count++, __libc_##name(__VA_ARGS__); }
COUNTED(malloc, (size_t n), n)
COUNTED(calloc, (size_t n, size_t m), n, m)
COUNTED(realloc, (void *p, size_t n), p, n)
COUNTED(memalign, (size_t a, size_t n), a, n)
void *aligned_alloc(size_t a, size_t n) { return memalign(a, n); }

int main(int given, char **paths) {
    static double x[64][300], loss;
    static int64_t y[64];
    model_model *model;
    if (model_open(&model, paths[1], (int64_t[]){64}, 3, NULL) || !count) return 1;
    count = 0;
    for (int n = 1; n <= 64; n++) {
        pullback_tensor all[] = {{"input", PULLBACK_FLOAT64, 2, {n, 300}, x},
                                 {"target", PULLBACK_INT64, 1, {n}, y},
                                 {"loss", PULLBACK_FLOAT64, 0, {0}, &loss}};
        if (model_run(model, all, 3, NULL) || count) return 2;
    }
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){5000, 5000});
    return model_save(model, paths[1], NULL) == PULLBACK_ERROR_FILE ? 0 : 3;
}
"""


def test_a_run_allocates_nothing_and_a_full_disk_spares_the_weights(classifier, tmp_path):
    folder, program = classifier[1].folder, tmp_path / "counting"
    (tmp_path / "counting.c").write_text(COUNTING)
    linking = [f"-I{folder}", f"-L{folder}", "-lmodel", f"-Wl,-rpath,{folder}"]
    output_of("cc", tmp_path / "counting.c", *linking, "-o", program)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    output_of(program, folder / "model.safetensors")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("privacy", [pb.Privacy(1, 1e4), None], ids=["private", "plain"])
def test_dropout_and_privacy_draw_anew_for_each_run(tmp_path, privacy):
    model = Formula(lambda self, x: nn.functional.dropout(x) * self.w, w=weight(40))
    batch, optimizer = (normal(3, 40), normal(3, 40)), torch.optim.SGD(model.parameters(), 1e-12)
    pb.train_step(model, mse_loss, optimizer, batch, privacy, "reference").emit_c(
        tmp_path, target="cpu", entry_points=[]
    )
    library, losses, states = Library(tmp_path), [], []
    for file in ("a", "b"):
        assert library.open(3) == OK
        losses.append([round(library.step(*batch), 4) for _ in range(2)])
        assert library.save(file) == OK
        states.append(safetensors.torch.load_file(tmp_path / file))
    library.close()
    assert losses[0][0] != losses[0][1]
    if privacy is None:
        assert losses[0] == losses[1]
        return
    assert losses[0] != losses[1] and (states[0]["w"] != states[1]["w"]).all()
    assert states[0]["privacy/steps"] == 2 and not {"privacy/key", "random/key"} & states[0].keys()


def test_any_name_is_safe_in_a_function_for_c(tmp_path):
    name = 'é"); */ %s ??/\\\n#error NAME_'
    function = pb.compile(lambda data: data[name] * np.array([1.0, 2, 3]))
    function.emit_c(tmp_path, "model", {name: np.ones(3)})
    output_of("cc", *STRICT, "-fsyntax-only", "-include", tmp_path / "model.h", "-xc", "/dev/null")
    library, y = Library(tmp_path), np.empty(3)
    assert library.open(0) == library.run(output=y, **{f"data.{name}": np.full(3, 2.0)}) == OK
    library.close()
    assert y.tolist() == [2, 4, 6]


def test_sizes_in_c_are_exact_and_their_bounds_hold(tmp_path):
    drawn = []
    settings(max_examples=150, database=None)(given(expressions)(lambda x: drawn.append(x)))()
    names, lines = {"m": "m", "n": "n"}, ["#include <math.h>", source("sizes.h")]
    for i, size in enumerate(drawn):
        lines += [
            f"double exact{i}(int64_t m, int64_t n) {{ return {c_text.exactly(size, names)}; }}",
            f"double most{i}(int64_t m, int64_t n) {{ return {c_text.at_most(size, names)}; }}",
        ]
    (tmp_path / "sizes.c").write_text("\n".join(lines))
    output_of("cc", "-shared", "-fPIC", tmp_path / "sizes.c", "-lm", "-o", tmp_path / "sizes.so")
    library = ctypes.CDLL(tmp_path / "sizes.so")
    prototype = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_int64)
    for i, size in enumerate(drawn):
        exact, most = (prototype((f"{name}{i}", library)) for name in ("exact", "most"))
        for m, n in itertools.product(range(6), range(12)):
            assert most(5, 11) >= exact(m, n) == sizes.evaluate(size, {"m": m, "n": n})
