"""The machinery of the GPU report: whatever goes wrong costs one case."""

import os
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.attention import Biased, Capped, Windowed
from benchmarks.report import checks, pages, parts, supervisor
from benchmarks.report.supervisor import Case
from benchmarks.report.worker import Skip, Status

PRELUDE = """
import os, pathlib, time
from benchmarks.report.worker import Skip, wait_for_turn
"""


def case(name, code, seconds=600, part="part", shares_process=True):
    return Case(part, name, partial(exec, PRELUDE + code, {}), seconds, shares_process)


def outcomes(cases, jobs=1, seconds=600):
    found = {}

    def record(case, outcome, seconds, output):
        assert case.name not in found
        found[case.name] = outcome

    supervisor.run(cases, record, jobs, time.monotonic() + seconds)
    return found


def test_a_failure_a_crash_or_a_hang_costs_one_case(tmp_path):
    cases = [
        case("wrong", "assert 1 == 2, 'a wrong sum'"),
        case("raises", "os.environ['SPOILED'] = '1'; 1 / 0"),
        case("crashes", "import ctypes; ctypes.string_at(0)"),
        case("skips", "raise Skip('it is Sunday')"),
        case("hangs", "wait_for_turn(); time.sleep(600)", seconds=0.5),
        case("last", "assert 'SPOILED' not in os.environ"),
    ]
    report, written = pages.Report(tmp_path, cases, time.monotonic()), []

    def record(*result):
        report.add(*result)
        written.append((tmp_path / "report.md").read_text())

    supervisor.run(cases, record, 1, time.monotonic() + 600)
    assert "| part |  | 1 |  |  | 5 |" in written[0]
    assert "| part | 1 | 1 | 3 | 1 |  |" in written[-1]
    assert report.has_failures
    for line in [
        "part/wrong, wrong: `AssertionError: a wrong sum`",
        "part/raises, error: `ZeroDivisionError",
        "part/crashes, error: `its process ended with status -11`",
        "part/hangs, error: `it did not end within its limit`",
        "Since it is Sunday: part/skips",
    ]:
        assert line in written[-1]
    log = (tmp_path / "log.txt").read_text()
    assert "Traceback" in log and "Segmentation fault" in log


def test_what_the_time_does_not_suffice_for_is_skipped():
    found = outcomes([case("slow", "time.sleep(600)"), case("next", "")], seconds=0.2)
    assert [(x.status, x.value) for x in found.values()] == [("skipped", "the time ran out")] * 2


def test_a_part_with_many_errors_leaves_the_time_to_the_others(monkeypatch):
    monkeypatch.setattr(supervisor, "MOST_ERRORS", 2)
    found = outcomes([*(case(name, "1 / 0") for name in "abc"), case("d", "", part="other")])
    assert [found[name].status for name in "abcd"] == ["error", "error", "skipped", "passed"]


@pytest.mark.slow
def test_other_cases_and_their_children_are_stopped_during_a_turn(tmp_path):
    child, done = str(tmp_path / "child"), str(tmp_path / "done")
    busy = f"""
import subprocess
script = 'echo $$ > "$0.new"; mv "$0.new" "$0"; until [ -e "$1" ]; do :; done'
subprocess.run(["sh", "-c", script, {child!r}, {done!r}])
"""
    timed = f"""
while not os.path.exists({child!r}):
    time.sleep(0.01)
status = pathlib.Path("/proc", pathlib.Path({child!r}).read_text().strip(), "status")
wait_for_turn()
while "stopped" not in status.read_text():
    time.sleep(0.01)
pathlib.Path({done!r}).touch()
"""
    found = outcomes([case("busy", busy, 30), case("timed", timed, 30)], jobs=2)
    assert {name: x.status for name, x in found.items()} == dict.fromkeys(found, Status.PASSED)


def test_a_turn_waits_for_a_case_that_may_not_be_stopped(tmp_path):
    done = f"pathlib.Path({str(tmp_path / 'done')!r})"
    steady = replace(case("steady", f"time.sleep(0.5); {done}.touch()"), may_be_stopped=False)
    found = outcomes([case("timed", f"wait_for_turn(); assert {done}.exists()"), steady], jobs=2)
    assert found["timed"].status is Status.PASSED


def test_only_cases_that_ask_for_it_share_a_process():
    sharing = [True, True, False, True]
    cases = [Case("part", str(i), os.getpid, 600, x) for i, x in enumerate(sharing)]
    first, second, *others = (outcome.value for outcome in outcomes(cases).values())
    assert first == second and len({first, *others}) == 3


def test_patterns_choose_parts_and_cases():
    names = [str(case) for case in parts.chosen(["threads", "*/conv.14"], "cuda")]
    assert {name for name in names if not name.startswith("threads/")} == {
        f"{part}/conv.14" for part in ("speed", "kernels", "inductor")
    } | {"machine/versions"}
    assert "threads/conv.56" in names
    with pytest.raises(LookupError, match="got sped"):
        parts.chosen(["sped"], "cuda")


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        ("echo '===== Banner'; echo '===== It did not start'", AssertionError, "did not start"),
        ("echo 'All results are right.'; exit 99", AssertionError, "status 99"),
        ("echo '===== Error: Device not supported'; exit 255", Skip, "refuses"),
    ],
)
def test_a_sanitizer_that_checked_nothing_or_found_something_does_not_pass(
    script, error, message, tmp_path, monkeypatch
):
    (sanitizer := tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    sanitizer.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(error, match=message):
        checks.under_the_sanitizer("memcheck", "steps", "cuda")


@pytest.mark.slow
def test_each_launch_of_a_trace_is_matched_with_its_kernel():
    found = outcomes(parts.chosen(["kernels/conv.small"], "cuda-sim")[1:])
    kernels = found["conv.small"].value.ours
    # The forward pass, and the gradients of the input and of the weight.
    assert sum("tiles of" in kernel.description for kernel in kernels) == 3
    assert all(kernel.launches == 1 and kernel.seconds > 0 for kernel in kernels)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "variant",
    [Windowed(1, 2, 131, 16, window=9), Capped(1, 2, 131, 16), Biased(1, 2, 131, 16, reach=9)],
)
def test_flex_attention_gets_the_same_variant(variant):
    inputs = [9 * x.detach().double() for x in variant.inputs()]
    torch.testing.assert_close(variant.flexible()(*inputs), variant.attend(*inputs))
