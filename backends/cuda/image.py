"""A compiled stage as plain data, and as a section of a file. Running it needs only the driver."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pullback.backends.contract import StoredCode
from pullback.backends.cuda.nvrtc import Cubin
from pullback.backends.gpu import Code, LaunchList
from pullback.backends.gpu.stored import decode_launches, encode_launches
from pullback.backends.runtime.tensor_files import packed, unpacked


@dataclass(frozen=True)
class Image:
    architecture: str
    nvrtc: tuple[int, int]
    """The version that built the cubins."""
    launches: LaunchList
    cubins: Mapping[Code, Cubin]


def store(image: Image) -> StoredCode:
    """The cubins and constants are a safetensors file."""
    details, tensors = encode_launches(image.launches, image.cubins)
    details |= {"architecture": image.architecture, "nvrtc": image.nvrtc}
    details["kernels"] = [
        [code.symbol, code.threads, x.registers, x.shared_bytes, x.spilled_bytes, code.shared_bytes]
        for code, x in image.cubins.items()
    ]
    for i, cubin in enumerate(image.cubins.values()):
        tensors[f"cubin {i}"] = np.frombuffer(cubin.image, np.uint8)
    return StoredCode(f"cuda:{image.architecture}", details, packed(tensors))


def restore(code: StoredCode) -> Image:
    details, tensors = code.details, unpacked(code.content)
    # Sources are not stored, but they are what tells kernels apart.
    # In older files, kernels declare their shared memory, and launches provide none.
    cubins = {
        Code(symbol, f"// kernel {i}", threads, *usage[3:]): Cubin(
            tensors[f"cubin {i}"].tobytes(), *usage[:3]
        )
        for i, (symbol, threads, *usage) in enumerate(details["kernels"])
    }
    launches = decode_launches(details, tensors, list(cubins))
    # Files of 0.1.0 do not name their NVRTC. That release required 13.0.
    major, minor = details.get("nvrtc", (13, 0))
    return Image(details["architecture"], (major, minor), launches, cubins)
