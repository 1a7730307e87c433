"""An image as a section of a file, and back. Running it again needs only the driver."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import safetensors.numpy

from pullback.backends.common.arena import Arena
from pullback.backends.contract import StoredCode
from pullback.backends.cuda import driver
from pullback.backends.cuda.launcher import CudaStage, Image
from pullback.backends.cuda.nvrtc import Cubin
from pullback.backends.gpu import Code, Launch, LaunchList
from pullback.backends.runtime.bundle import packed
from pullback.backends.runtime.encoding import decode_size, encode_size
from pullback.ir.errors import ShapeError
from pullback.ir.kernels import Buffer
from pullback.ir.types import as_dtype


def store(image: Image) -> StoredCode:
    """Buffers and kernels go by their numbers. The cubins and constants are a safetensors file."""
    launches = image.launches
    buffers = dict.fromkeys([*launches.arguments, *launches.constants, *launches.arena.offsets])
    number = {buffer: i for i, buffer in enumerate(buffers)}
    kernel = {code: i for i, code in enumerate(image.cubins)}
    details = {
        "architecture": image.architecture,
        "nvrtc": image.nvrtc,
        "sizes": launches.size_names,
        "ceilings": launches.ceilings,
        "buffers": [[b.name, b.dtype.name, encode_size(b.count)] for b in buffers],
        "arguments": [number[b] for b in launches.arguments],
        "constants": [number[b] for b in launches.constants],
        "offsets": [[number[b], encode_size(at)] for b, at in launches.arena.offsets.items()],
        "arena": encode_size(launches.arena.size),
        "kernels": [
            [code.symbol, code.threads, x.registers, x.shared_bytes, x.spilled_bytes]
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
        ],
    }
    tensors = {f"constant {number[b]}": x for b, x in launches.constants.items()}
    for code, cubin in image.cubins.items():
        tensors[f"cubin {kernel[code]}"] = np.frombuffer(cubin.image, np.uint8)
    return StoredCode(f"cuda:{image.architecture}", details, packed(tensors))


class RestoredStage(CudaStage):
    def __init__(self, code: StoredCode) -> None:
        super().__init__(_restore(code))
        driver.current_device().require(self.image.architecture, self.image.nvrtc)

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        if not (launches := self.image.launches).admits(sizes):
            given = dict(zip(launches.size_names, sizes, strict=True))
            raise ShapeError(
                f"cuda: expected sizes up to {launches.ceilings}, for which the saved code's "
                f"32-bit indices suffice; got {given}"
            )
        super().run(addresses, sizes)


def _restore(code: StoredCode) -> Image:
    details, tensors = code.details, safetensors.numpy.load(code.content)
    buffers = [Buffer(name, as_dtype(t), decode_size(n)) for name, t, n in details["buffers"]]
    # Sources are not stored, but they are what tells kernels apart.
    cubins = {
        Code(symbol, f"// kernel {i}", threads): Cubin(tensors[f"cubin {i}"].tobytes(), *usage)
        for i, (symbol, threads, *usage) in enumerate(details["kernels"])
    }
    kernels = list(cubins)

    def numbered(numbers: Iterable[int]) -> tuple[Buffer, ...]:
        return tuple(buffers[i] for i in numbers)

    launches = LaunchList(
        tuple(
            Launch(
                kernels[x["kernel"]],
                decode_size(x["blocks"]),
                numbered(x["buffers"]),
                numbered(x["writes"]),
                x["is_deterministic"],
            )
            for x in details["launches"]
        ),
        tuple(details["sizes"]),
        numbered(details["arguments"]),
        {buffers[i]: tensors[f"constant {i}"] for i in details["constants"]},
        Arena(
            {buffers[i]: decode_size(at) for i, at in details["offsets"]},
            decode_size(details["arena"]),
        ),
        details["ceilings"],
        description="",
    )
    # Files of 0.1.0 do not name their NVRTC. That release required 13.0.
    major, minor = details.get("nvrtc", (13, 0))
    return Image(details["architecture"], (major, minor), launches, cubins)
