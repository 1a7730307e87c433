"""How many threads run under a CPU quota. The control groups are folders made here."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch

from pullback.backends.cpu.aot.library import source
from pullback.backends.runtime import cores, threads

V2 = "30 20 0:26 {root} {top}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 20 0:27 {root} {top}/set rw - cgroup cgroup rw,cpuset\n"
    "32 20 0:28 {root} {top}/v1 rw master:9 shared:1 - cgroup cgroup rw,cpu,cpuacct\n"
)


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


# The process's groups, the mounts, the group that those show, the files, and the cores.
CASES = {
    "a container": ("0::/", V2, "/", {"v2/cpu.max": "200000 100000"}, 2),
    "no limit": ("0::/", V2, "/", {"v2/cpu.max": "max 100000"}, None),
    "a fraction": ("0::/", V2, "/", {"v2/cpu.max": "5000 50000"}, 1),
    "rounded up": ("0::/a:b", V2, "/", {"v2/a:b/cpu.max": "250000 100000"}, 3),
    "an ancestor's": (
        *("0::/pod/box/task", V2, "/"),
        {"v2/pod/cpu.max": "3000 1000", "v2/pod/box/cpu.max": "8000 1000", "v2/x/cpu.max": "1 1"},
        3,
    ),
    "outside the namespace": ("0::/../x", V2, "/", {"v2/cpu.max": "4 1", "x/cpu.max": "1 1"}, 4),
    "version 1": ("4:cpu,cpuacct:/docker/a", V1, "/docker/a", v1("v1", 400_000), 4),
    "version 1, no limit": ("4:cpu,cpuacct:/", V1, "/", v1("v1", -1), None),
    "version 1, nested": (
        *("5:cpuset:/docker/a/c\n4:cpu,cpuacct:/docker/a/b\n0::/", V2 + V1, "/docker/a"),
        v1("v1", 900_000) | v1("v1/b", 500_000) | v1("v1/c", 1000) | v1("set/b", 1000),
        5,
    ),
    "nothing mounted": ("0::/", "", "/", {}, None),
}


@pytest.fixture(scope="module")
def quota_in_c(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "cores.so"
    entry = "int quota(char *process) { return cpu_quota(process); }"
    text = "\n".join(["#define _GNU_SOURCE", source("sizes.h"), source("cores.h"), entry])
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=text.encode(), check=True
    )
    return ctypes.CDLL(path).quota


@pytest.mark.parametrize("name", CASES)
def test_python_and_c_find_the_quota(name, quota_in_c, tmp_path):
    groups, mounts, root, files, expected = CASES[name]
    mounts = "20 1 8:1 / / rw - ext4  rw\n" + mounts.format(root=root, top=tmp_path)
    for file, content in {"cgroup": groups, "mountinfo": mounts[:-1], **files}.items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(f"{content}\n")
    assert cores.cpu_quota(str(tmp_path)) == expected
    assert quota_in_c(bytes(tmp_path)) == (expected or 2**31 - 1)


@pytest.fixture
def container(monkeypatch):
    """A quota of 3 on 32 cores, each with two hardware threads."""
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(cores, "cpu_quota", lambda: 3)
    monkeypatch.setattr(cores, "system_file", lambda path: int(path.split("/")[5][3:]) % 32)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    threads._within_quota.cache_clear()
    yield
    threads._within_quota.cache_clear()


@pytest.mark.parametrize(
    ("of_torch", "variable", "expected"),
    [
        *[(None, None, 3), (None, "8", 8), (None, "8,2", 8), (None, "many", 3)],
        *[(32, None, 3), (64, None, 3), (8, None, 8), (2, None, 2), (32, "32", 32)],
    ],
)
def test_the_quota_bounds_a_count_that_nobody_chose(
    of_torch, variable, expected, container, monkeypatch
):
    if of_torch is None:
        monkeypatch.delitem(sys.modules, "torch")
    else:
        monkeypatch.setattr(torch, "get_num_threads", lambda: of_torch)
    if variable is not None:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert threads.thread_count() == expected
