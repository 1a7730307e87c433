"""A compiled stage as plain data, and as a section of a file. Running it needs only the driver."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.backends.common.arena import Arena
from pullback.backends.contract import StoredCode
from pullback.backends.cuda.nvrtc import Cubin
from pullback.backends.gpu import Code, Launch, LaunchList
from pullback.backends.runtime.encoding import decode_size, encode_size
from pullback.backends.runtime.tensor_files import packed, unpacked
from pullback.ir.kernels import Buffer
from pullback.ir.types import as_dtype


@dataclass(frozen=True)
class Image:
    architecture: str
    nvrtc: tuple[int, int]
    """The version that built the cubins."""
    launches: LaunchList
    cubins: Mapping[Code, Cubin]


def store(image: Image) -> StoredCode:
    """Buffers and kernels go by their numbers. The cubins and constants are a safetensors file."""
    launches = image.launches
    number = {buffer: i for i, buffer in enumerate(launches.buffers)}
    kernel = {code: i for i, code in enumerate(image.cubins)}
    details = {
        "architecture": image.architecture,
        "nvrtc": image.nvrtc,
        "sizes": launches.size_names,
        "ceilings": launches.ceilings,
        "buffers": [[b.name, b.dtype.name, encode_size(b.count)] for b in number],
        "arguments": [number[b] for b in launches.arguments],
        "aligned": launches.aligned,
        "constants": [number[b] for b in launches.constants],
        "offsets": [[number[b], encode_size(at)] for b, at in launches.arena.offsets.items()],
        "arena": encode_size(launches.arena.size),
        "kernels": [
            [
                code.symbol,
                code.threads,
                x.registers,
                x.shared_bytes,
                x.spilled_bytes,
                code.shared_bytes,
            ]
            for code, x in image.cubins.items()
        ],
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
    tensors = {f"constant {number[b]}": x for b, x in launches.constants.items()}
    for code, cubin in image.cubins.items():
        tensors[f"cubin {kernel[code]}"] = np.frombuffer(cubin.image, np.uint8)
    return StoredCode(f"cuda:{image.architecture}", details, packed(tensors))


def restore(code: StoredCode) -> Image:
    details, tensors = code.details, unpacked(code.content)
    buffers = [Buffer(name, as_dtype(t), decode_size(n)) for name, t, n in details["buffers"]]
    # Sources are not stored, but they are what tells kernels apart.
    # In older files, kernels declare their shared memory, and launches provide none.
    cubins = {
        Code(symbol, f"// kernel {i}", threads, *usage[3:]): Cubin(
            tensors[f"cubin {i}"].tobytes(), *usage[:3]
        )
        for i, (symbol, threads, *usage) in enumerate(details["kernels"])
    }
    kernels = list(cubins)

    def numbered(numbers: Iterable[int]) -> tuple[Buffer, ...]:
        return tuple(buffers[i] for i in numbers)

    def launch(x: Mapping[str, Any]) -> Launch:
        used, written = numbered(x["buffers"]), numbered(x["writes"])
        blocks = decode_size(x["blocks"])
        return Launch(kernels[x["kernel"]], blocks, used, written, x["is_deterministic"])

    offsets = {buffers[i]: decode_size(at) for i, at in details["offsets"]}
    entries = details["launches"]
    launches = LaunchList(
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
    # Files of 0.1.0 do not name their NVRTC. That release required 13.0.
    major, minor = details.get("nvrtc", (13, 0))
    return Image(details["architecture"], (major, minor), launches, cubins)
