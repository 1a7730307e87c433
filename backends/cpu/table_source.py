"""A finished table in LLVM's language, with the functions that lead into the runner and out."""

from __future__ import annotations

from collections.abc import Collection, Sequence


def module(
    symbol: str,
    code: Sequence[int],
    initial: Sequence[int | str],
    arities: Collection[tuple[int, int]],
    entry: str,
) -> str:
    """`entry` defines `symbol`. A register starts out with a number, or a function's symbol."""
    kernels = [x for x in initial if isinstance(x, str) and x.startswith("pullback_")]
    words = ", ".join([f"i32 {word}" for word in code])
    return "\n".join(
        [
            *(f"declare i32 @{x}()" for x in kernels),
            "declare i64 @pullback_run(ptr, ptr, ptr, i64, i64, i64)",
            f"@table = internal constant [{len(code)} x i32] [{words}]",
            _registers(initial),
            *(_trampoline(*arity) for arity in sorted(arities)),
            entry,
            # The loader in this process hands out only functions with TVM's calling convention.
            # This one returns the other's address, as an integer (type code 1).
            f"define i32 @__tvm_ffi_{symbol}(ptr, ptr, i32, ptr %result) {{",
            f"  store {{ i64, ptr }} {{ i64 1, ptr @{symbol} }}, ptr %result",
            "  ret i32 0\n}",
        ]
    )


def entry(symbol: str, lengths: Sequence[int]) -> str:
    """For a stage that calls no library. `lengths` are the runner's last arguments."""
    return (
        f"define i64 @{symbol}(ptr %frame) {{\n"
        "  %done = tail call i64 @pullback_run(ptr %frame, ptr @table, ptr @initial, "
        f"{', '.join(f'i64 {length}' for length in lengths)})\n"
        "  ret i64 %done\n}"
    )


def trampoline_name(size_count: int, pointer_count: int) -> str:
    return f"call_{size_count}_{pointer_count}"


def _registers(initial: Sequence[int | str]) -> str:
    """The empty array pads an address to a word, where it is shorter."""
    padded = "{ ptr, [0 x i64] }"
    types = ["i64" if isinstance(x, int) else padded for x in initial]
    words = [
        f"i64 {x}" if isinstance(x, int) else f"{padded} {{ ptr @{x}, [0 x i64] poison }}"
        for x in initial
    ]
    return f"@initial = internal constant {{ {', '.join(types)} }} {{ {', '.join(words)} }}"


def _trampoline(size_count: int, pointer_count: int) -> str:
    """Kernels take their buffers as parameters, which tells LLVM that they do not overlap."""
    name = trampoline_name(size_count, pointer_count)
    types = ["i64"] * size_count + ["ptr"] * pointer_count
    lines = [f"define internal void @{name}(i64 %task, ptr %registers, ptr %call) nounwind {{"]
    for i, type in enumerate(["ptr", *types]):
        lines += [
            f"  %operand{i} = getelementptr i32, ptr %call, i64 {1 + i}",
            f"  %number{i} = load i32, ptr %operand{i}",
            f"  %place{i} = getelementptr i64, ptr %registers, i32 %number{i}",
            f"  %x{i} = load {type}, ptr %place{i}",
        ]
    arguments = "".join(f", {type} %x{i}" for i, type in enumerate(types, 1))
    return "\n".join([*lines, f"  call i32 %x0(i64 %task{arguments})", "  ret void\n}"])
