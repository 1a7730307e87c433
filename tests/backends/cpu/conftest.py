import dataclasses

import pytest

import pullback as pb
from pullback.backends.cpu import machine
from pullback.backends.cpu.guard_pages import GuardPageBackend
from pullback.compiler import driver


@pytest.fixture(params=[16, 32, 64])
def fenced(request, monkeypatch):
    """Compiles with guard pages, for vectors of that many bytes."""
    shaped = dataclasses.replace(machine.this_machine(), vector_bytes=request.param)
    monkeypatch.setattr(driver, "backend_for", lambda target: GuardPageBackend(shaped))
    # Programs are shared by their target's name.
    return lambda f, **options: pb.compile(f, f"fenced:{request.param}", **options)
