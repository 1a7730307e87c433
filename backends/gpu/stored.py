"""A launch list in a file. Buffers and kernels go by their numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pullback.backends.common.arena import Arena
from pullback.backends.contract import StoredCode
from pullback.backends.gpu.launches import Code, Launch, LaunchList
from pullback.backends.runtime.encoding import decode_size, encode_size
from pullback.backends.runtime.tensor_files import packed, unpacked
from pullback.ir import Array
from pullback.ir.kernels import Buffer
from pullback.ir.types import as_dtype


def store_with_sources(target: str, launches: LaunchList, own: Mapping[str, Any]) -> StoredCode:
    """For a backend that builds its kernels again when it loads them. `own` is JSON."""
    details, constants = encode_launches(launches, launches.codes)
    kernels = list(map(dataclasses.astuple, launches.codes))
    return StoredCode(target, {**details, "kernels": kernels, "own": own}, packed(constants))


def restore_with_sources(code: StoredCode) -> tuple[LaunchList, dict[str, Any]]:
    kernels = [Code(*fields) for fields in code.details["kernels"]]
    constants = unpacked(code.content)
    return decode_launches(code.details, constants, kernels), code.details["own"]


def encode_launches(
    launches: LaunchList, kernels: Iterable[Code]
) -> tuple[dict[str, Any], dict[str, Array]]:
    """JSON for all but the kernels themselves, and the constants."""
    number = {buffer: i for i, buffer in enumerate(launches.buffers)}
    kernel = {code: i for i, code in enumerate(kernels)}
    details = {
        "sizes": launches.size_names,
        "ceilings": launches.ceilings,
        "buffers": [[b.name, b.dtype.name, encode_size(b.count)] for b in number],
        "arguments": [number[b] for b in launches.arguments],
        "aligned": launches.aligned,
        "constants": [number[b] for b in launches.constants],
        "offsets": [[number[b], encode_size(at)] for b, at in launches.arena.offsets.items()],
        "arena": encode_size(launches.arena.size),
        "launches": [
            {
                "kernel": kernel[x.code],
                "blocks": encode_size(x.blocks),
                "buffers": [number[b] for b in x.buffers],
                "writes": [number[b] for b in x.writes],
                "is_deterministic": x.is_deterministic,
            }
            for x in launches.launches
        ]
        # In the same list, so that a reader that knows no loops refuses the file.
        + [{"repeat": encode_size(n), "span": [x.start, x.stop]} for x, n in launches.loops],
    }
    return details, {f"constant {number[b]}": x for b, x in launches.constants.items()}


def decode_launches(
    details: Mapping[str, Any], tensors: Mapping[str, Array], kernels: Sequence[Code]
) -> LaunchList:
    buffers = [Buffer(name, as_dtype(t), decode_size(n)) for name, t, n in details["buffers"]]

    def numbered(numbers: Iterable[int]) -> tuple[Buffer, ...]:
        return tuple(buffers[i] for i in numbers)

    def launch(x: Mapping[str, Any]) -> Launch:
        used, written = numbered(x["buffers"]), numbered(x["writes"])
        blocks = decode_size(x["blocks"])
        return Launch(kernels[x["kernel"]], blocks, used, written, x["is_deterministic"])

    offsets = {buffers[i]: decode_size(at) for i, at in details["offsets"]}
    entries = details["launches"]
    return LaunchList(
        tuple(launch(x) for x in entries if "repeat" not in x),
        tuple(details["sizes"]),
        numbered(details["arguments"]),
        {buffers[i]: tensors[f"constant {i}"] for i in details["constants"]},
        Arena(offsets, decode_size(details["arena"])),
        details["ceilings"],
        description="",
        loops=tuple(
            (range(*x["span"]), decode_size(x["repeat"])) for x in entries if "repeat" in x
        ),
        aligned=tuple(details.get("aligned", ())),
    )
