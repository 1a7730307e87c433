import pytest
import torch
from recording_driver import RecordingDriver

from pullback.backends import backend_for
from pullback.backends.cuda import driver, launcher, nvrtc


@pytest.fixture
def gpu(monkeypatch):
    sources, compile_cubin = {}, nvrtc.compile_cubin

    def remembering(source, architecture):
        cubin = compile_cubin(source, architecture)
        sources[cubin.image] = source
        return cubin

    library = RecordingDriver(sources)
    loaded = driver.Driver(library)
    monkeypatch.setattr(nvrtc, "compile_cubin", remembering)
    monkeypatch.setattr(driver, "load", lambda: loaded)
    monkeypatch.setattr(launcher, "_workspaces", {})
    # Even beside a real GPU, memory comes from the stand-in.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    yield library
    backend_for.cache_clear()  # `cuda` has taken the stand-in's architecture
    assert (library.mistakes, library.contexts) == ([], [])
