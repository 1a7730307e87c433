"""One schedule, parametrised by the machine."""

import dataclasses
import re

import pytest
import torch.nn.functional as F
from against_torch import assert_matches_torch, normal

from pullback import ops
from pullback.backends.cpu import CpuBackend, machine
from pullback.compiler import driver

MACHINES = {"avx2": machine.AVX2, "avx512": machine.AVX512, "neon": machine.NEON}


def block(x, weight, bias):
    y = ops.relu(ops.batch_norm(ops.conv2d(x, weight, bias, stride=2, padding=1)))
    return ops.max_pool(y, (2, 2))


def torch_block(x, weight, bias):
    y = F.batch_norm(F.conv2d(x, weight, bias, stride=2, padding=1), None, None, training=True)
    return F.max_pool2d(y.relu(), 2)


def arrays():
    return normal(3, 19, 13, 11), normal(37, 19, 3, 3), normal(37)


@pytest.mark.parametrize("name", MACHINES)
def test_each_machines_schedule_is_right(name, monkeypatch):
    # Its vectors and registers, in this processor's instructions.
    other = MACHINES[name]
    shaped = dataclasses.replace(
        machine.this_machine(), vector_bytes=other.vector_bytes, registers=other.registers
    )
    monkeypatch.setattr(driver, "backend_for", lambda target: CpuBackend(shaped))
    assert_matches_torch(block, torch_block, *arrays(), target="cpu")


ELF = b"\x7fELF.{14}"


@pytest.mark.parametrize(
    ("name", "start", "symbol"),
    [
        ("x86-64-v3", ELF + b"\x3e\0", b"sched_yield"),
        ("x86-64-v4", ELF + b"\x3e\0", b"sched_yield"),
        ("aarch64", ELF + b"\xb7\0", b"sched_yield"),
        ("aarch64-android", ELF + b"\xb7\0", b"sched_yield"),
        ("aarch64-macos", b"\xcf\xfa\xed\xfe\x0c\0\0\x01", b"_pullback_stage"),
        ("x86-64-v3-windows", b"\x64\x86", b"SwitchToThread"),
        ("wasm32", b"\0asm", b"simd128"),
    ],
)
def test_each_machines_code_is_built_anywhere(name, start, symbol, monkeypatch):
    class Built(Exception):
        pass

    class Builder(CpuBackend):
        def compile(self, plan):
            raise Built(self.build(plan).linkable.objects)

    monkeypatch.setattr(driver, "backend_for", lambda target: Builder(machine.MACHINES[name]))
    with pytest.raises(Built) as caught:
        assert_matches_torch(block, torch_block, *arrays(), target="cpu")
    objects = caught.value.args[0]
    assert all(re.match(start, code, re.DOTALL) for code in objects)
    assert any(symbol in code for code in objects)
