"""Libraries for other systems, each under a program in C, against the cpu target."""

import os
import platform
import string
import struct
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import pullback as pb
from pullback import ops
from pullback.backends.cpu.aot.linking import ZIG

pytestmark = pytest.mark.emulated

IS_X86 = platform.machine() == "x86_64"
NATIVE = "x86-64-v3" if IS_X86 else "aarch64"
STEPS, BATCH, CLASSES = 4, 6, 3

# It saves and opens again before each step, under a name that is not ASCII.
TRAINER = string.Template(r"""
#include <stdio.h>
#include <string.h>
#include "net.h"
#define REQUIRE(call) if (call) return puts(error.message), 1
static $TYPE x[] = {$X};
static int64_t y[] = {$Y};
int main(void) {
    net_model *model;
    pullback_error error;
    float loss, scores[$BATCH * $CLASSES];
    const int64_t largest[] = {$BATCH};
    pullback_tensor tensors[] = {
        {"target", PULLBACK_INT64, 1, {$BATCH}, y},
        {"loss", PULLBACK_FLOAT32, 0, {0}, &loss},
        {"input", $DTYPE, $RANK, {$SHAPE}, x},
        {"output", PULLBACK_FLOAT32, 2, {$BATCH, $CLASSES}, scores},
    };
    if (!net_open(&model, "absent", largest, 0, &error)) return 2;
    if (!strstr(error.message, "No such file")) return 2;
    REQUIRE(net_open(&model, "net.safetensors", largest, 0, &error));
    if (!net_save(model, ".", &error)) return 3;
    for (int i = 0; i < $STEPS; i++) {
        REQUIRE(net_save(model, "caf\xc3\xa9", &error));
        net_close(model);
        REQUIRE(net_open(&model, "caf\xc3\xa9", largest, i, &error));
        REQUIRE(net_run(model, tensors, 3, &error));
        printf("%.9g\n", loss);
    }
    REQUIRE(net_predict(model, tensors + 2, 2, &error));
    for (int i = 0; i < $BATCH * $CLASSES; i++) printf("%.9g\n", scores[i]);
    net_close(model);
}
""")


def cnn():
    layers = nn.Conv2d(3, 16, 3), nn.GroupNorm(2, 16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(16 * 7 * 7, CLASSES))
    # Without noise it is repeatable, but it draws its secrets all the same.
    return model, torch.randn(BATCH, 3, 16, 16), pb.Privacy(1.0, 0.0)


def transformer():
    block = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 16), block, nn.Flatten(), nn.Linear(16 * 9, CLASSES))
    return model, torch.randint(20, (BATCH, 9)), None


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def linux_gcc(architecture):
    """A compiler with glibc, and what runs its programs."""
    if architecture == platform.machine():
        return ["cc"], []
    return [f"{architecture}-linux-gnu-gcc", "-static"], [f"qemu-{architecture}"]


# The target, the command that compiles a program, and what goes before that program.
SYSTEMS = {
    "glibc": (f"{NATIVE}-static", ["cc"], []),
    "musl": (f"{NATIVE}-static", ["musl-gcc", "-static"], []),
    "glibc on Arm": ("aarch64-static", *linux_gcc("aarch64")),
    # glibc stands in for bionic, from whose names it differs in one.
    "android": ("aarch64-android", *linux_gcc("aarch64")),
}
if IS_X86:
    SYSTEMS["windows"] = (
        "x86-64-v3-windows",
        [*ZIG, "cc", "--target=x86_64-windows", "-O2", "-fPIC", "-s"],
        ["wine"],
    )


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    wine = {"WINEPREFIX": str(tmp_path_factory.mktemp("wine")), "WINEDEBUG": "-all"}
    # Otherwise wine offers to download two optional parts.
    return os.environ | wine | {"WINEDLLOVERRIDES": "mscoree,mshtml=", "LC_ALL": "C.UTF-8"}


def output_of(system, text, folder, environment, names=("net",)):
    _, compiler, runner = SYSTEMS[system]
    (folder / "main.c").write_text(text)
    libraries = [f"{x}.lib" if system == "windows" else f"lib{x}.a" for x in names]
    libraries += [] if system == "windows" else ["-lm", "-lpthread"]
    libraries += ["-Wl,--defsym=__errno=__errno_location"] if system == "android" else []
    run(*compiler, "main.c", *libraries, "-o", "main.exe", cwd=folder)
    return [float(x) for x in run(*runner, "./main.exe", cwd=folder, env=environment).split()]


def listed(values):
    return ", ".join(map(repr, np.ravel(values).tolist()))


@pytest.mark.parametrize("network", [cnn, transformer])
@pytest.mark.parametrize("system", SYSTEMS)
def test_it_trains_and_predicts_as_the_cpu_target_does(system, network, tmp_path, environment):
    torch.manual_seed(0)
    (model, x, privacy), y = network(), torch.randint(CLASSES, (BATCH,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    step = pb.train_step(model, cross_entropy, optimizer, (x, y), privacy=privacy)
    step.emit_c(tmp_path, "net", f"cpu:{SYSTEMS[system][0]}", entry_points=["run", "predict"])
    c_type, dtype = ("float", "FLOAT32") if x.is_floating_point() else ("int64_t", "INT64")
    sizes = {"STEPS": STEPS, "BATCH": BATCH, "CLASSES": CLASSES, "RANK": x.ndim}
    tensors = {"X": listed(x), "Y": listed(y), "SHAPE": listed(x.shape)}
    text = TRAINER.substitute(TYPE=c_type, DTYPE=f"PULLBACK_{dtype}", **sizes, **tensors)
    got = output_of(system, text, tmp_path, environment)
    losses = [step(x, y).item() for _ in range(STEPS)]
    np.testing.assert_allclose(got[:STEPS], losses, rtol=1e-5)
    np.testing.assert_allclose(got[STEPS:], model.eval()(x).detach().ravel(), atol=1e-4)
    assert (tmp_path / "café").exists() and not list(tmp_path.glob("*draft*"))


def mathematics(x):
    """All that kernels may ask of a system's libm."""
    functions = ["exp", "expm1", "log", "log1p", "sin", "cos", "arctan", "tanh", "erf"]
    functions += ["sqrt", "floor", "ceil", "round"]
    total = 0
    for y in (x, x.astype("float32"), x.astype("float16").astype("float32")):
        each = [*map(y.map, functions), y**y, y % 0.75]
        total = total + sum(each).astype("float64")
    return total


CALL = string.Template("""{
    ${NAME}_model *model;
    double x[] = {$X}, y[3];
    pullback_tensor tensors[] = {
        {"x", PULLBACK_FLOAT64, 1, {3}, x}, {"output", PULLBACK_FLOAT64, 1, {3}, y},
    };
    if (${NAME}_open(&model, "$NAME.safetensors", (int64_t[]){3}, 1, NULL)) return 1;
    if (${NAME}_run(model, tensors, 2, NULL)) return 2;
    for (int i = 0; i < 3; i++) printf("%.17g\\n", y[i]);
}""")


@pytest.mark.parametrize("system", SYSTEMS)
def test_two_libraries_in_one_program_find_their_mathematics(system, tmp_path, environment):
    x, functions = np.array([0.3, 1.5, 2.5]), {"first": mathematics, "second": ops.exp}
    # The baseline has the fewest instructions, and so makes the most calls.
    target = "cpu:" + SYSTEMS[system][0].replace("-v3", "")
    for name, function in functions.items():
        pb.compile(function, target).emit_c(tmp_path, name, x)
    calls = "".join(CALL.substitute(NAME=name, X=listed(x)) for name in functions)
    text = f'#include <stdio.h>\n#include "first.h"\n#include "second.h"\nint main() {{{calls}}}'
    expected = [pb.compile(function, "reference")(x) for function in functions.values()]
    got = output_of(system, text, tmp_path, environment, functions)
    np.testing.assert_allclose(got, np.concatenate(expected), rtol=1e-6)


def test_an_archive_defines_only_names_of_its_own(tmp_path):
    pb.compile(mathematics, f"cpu:{NATIVE}-static").emit_c(tmp_path, "net", np.ones(3))
    lines = run("nm", "--extern-only", "--defined-only", tmp_path / "libnet.a").splitlines()
    names = [line.split()[2] for line in lines if len(line.split()) == 3]
    assert "net_run" in names
    assert all(x.startswith("net_") or "pullback_" in x for x in names), names


def test_a_program_links_against_the_library_for_macos(tmp_path):
    for _ in range(2):  # The second replaces the first, which has no room for a stamp.
        pb.compile(mathematics, "cpu:aarch64-macos").emit_c(tmp_path, "net", np.ones(3))
    text = CALL.substitute(NAME="net", X="1, 2, 3")
    (tmp_path / "main.c").write_text(f'#include <stdio.h>\n#include "net.h"\nint main() {text}')
    run(*ZIG, "cc", "--target=aarch64-macos", "-O2", "main.c", "-L.", "-lnet", cwd=tmp_path)
    assert b"@rpath/libnet.dylib" in (tmp_path / "a.out").read_bytes()
    # Mach-O's magic number, its name for arm64, and the kind of a dynamic library.
    header = struct.unpack_from("<4I", (tmp_path / "libnet.dylib").read_bytes())
    assert (header[0], header[1], header[3]) == (0xFEEDFACF, 0x0100000C, 6)


def test_a_file_for_python_needs_linux(tmp_path):
    with pytest.raises(pb.UnsupportedError, match=r"expected a target for Linux.*use emit_c"):
        pb.compile(ops.exp, "cpu:x86-64-windows").save(tmp_path / "exp.pbk", np.ones(3))
