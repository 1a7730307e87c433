"""The little that the runner asks of its processor and its system, in LLVM's language."""

from __future__ import annotations

from pullback.backends.cpu.machine import Machine

_SPIN_HINTS = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.hint(i32 1)",
}

# 1 is CLOCK_MONOTONIC.
_LINUX_CLOCK = """
declare i32 @clock_gettime(i32, ptr)
define internal i64 @now() {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 1, ptr %time)
  %both = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %both, 0
  %fraction = extractvalue { i64, i64 } %both, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}"""
# Only a call in this process can be profiled.
_NO_CLOCK = "define internal i64 @now() { ret i64 0 }"


def system_source(machine: Machine) -> str:
    """`pause` is a hint in a busy loop, `yield` gives up the core, and `now` is in nanoseconds."""
    yields = "SwitchToThread" if machine.system == "windows" else "sched_yield"
    # A lone thread never waits.
    pausing = _SPIN_HINTS[machine.architecture] if machine.has_threads else ""
    yielding = f"call i32 @{yields}()" if machine.has_threads else ""
    return "\n".join(
        [
            f"declare i32 @{yields}()",
            f"define internal void @pause() {{ {pausing} ret void }}",
            f"define internal void @yield() {{ {yielding} ret void }}",
            _LINUX_CLOCK if machine.system == "linux" else _NO_CLOCK,
        ]
    )
