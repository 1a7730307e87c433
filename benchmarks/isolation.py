"""Measuring in a process of its own."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# With these, the allocator keeps its memory, and page faults do not decide a contest.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000"}


def in_a_new_process(function: Callable[..., Any], *arguments: object, **environment: str) -> Any:
    """The arguments and the result travel as JSON."""
    code = (
        f"import json, sys; from {function.__module__} import {function.__name__} as f; "
        "print(json.dumps(f(*json.loads(sys.argv[1]))))"
    )
    # The settings for timing keep freed memory resident.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    command = [sys.executable, "-c", code, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command, env=inherited | environment))


def resident_megabytes(field: str = "VmRSS") -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6
