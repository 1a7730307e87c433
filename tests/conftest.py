"""Settings that every test shares."""

import os
import sys
import tempfile

import pytest

if "PULLBACK_CACHE_DIR" not in os.environ:
    # A run neither reads nor fills the user's kernel cache. The directory goes at exit.
    _cache = tempfile.TemporaryDirectory(prefix="pullback-cache-")
    os.environ["PULLBACK_CACHE_DIR"] = _cache.name

# Tests run side by side, where an idle thread that spins takes a core from another test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(autouse=True, scope="session")
def without_tf32():
    """torch allows it for convolutions on a GPU by default, and tests compare with float32."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    # Importing torch's own samples, as some tests do, has frozen its switches.
    with torch.backends.__allow_nonbracketed_mutation():
        torch.backends.cudnn.allow_tf32 = False
        yield


# Importing OpenVINO reports to Intel by default, in this process or in any that a test starts.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


def pytest_addoption(parser):
    parser.addoption("--graphs", type=int, help="how many random graphs to try, with a new seed")
    parser.addoption("--programs", type=int, help="how many torch programs to try, with a new seed")
    parser.addoption("--mutations", type=int, help="how many damaged files to try for each reader")
