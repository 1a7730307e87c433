"""A compiled stage as plain data, and as a section of a file. Running it needs only the driver."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.backends.contract import StoredCode
from pullback.backends.cuda.nvrtc import Cubin
from pullback.backends.gpu import Code, LaunchList
from pullback.backends.gpu.stored import decode_launches, encode_launches
from pullback.backends.runtime.tensor_files import packed, unpacked
from pullback.ir import Array


@dataclass(frozen=True)
class Image:
    architecture: str
    nvrtc: tuple[int, int]
    """The version that built the cubins."""
    launches: LaunchList
    cubins: Mapping[Code, Cubin]


def store(images: Sequence[Image]) -> list[StoredCode]:
    """Their cubins and constants are one safetensors file, in which equal ones appear once."""
    described, names, pool = [], dict[object, str](), {}
    for details, tensors in map(_described, images):
        own = {}
        for label, x in tensors.items():
            own[label] = names.setdefault((x.dtype, x.shape, x.tobytes()), str(len(names)))
            pool[own[label]] = x
        described.append({**details, "tensors": own})
    content = packed(pool)
    return [StoredCode(f"cuda:{x['architecture']}", x, content) for x in described]


def _described(image: Image) -> tuple[dict[str, Any], dict[str, Array]]:
    details, tensors = encode_launches(image.launches, image.cubins)
    details |= {"architecture": image.architecture, "nvrtc": image.nvrtc}
    details["kernels"] = [
        [code.symbol, code.threads, x.registers, x.shared_bytes, x.spilled_bytes, code.shared_bytes]
        for code, x in image.cubins.items()
    ]
    for i, cubin in enumerate(image.cubins.values()):
        tensors[f"cubin {i}"] = np.frombuffer(cubin.image, np.uint8)
    return details, tensors


def restore(code: StoredCode) -> Image:
    details, tensors = code.details, unpacked(code.content)
    tensors |= {label: tensors[name] for label, name in details.get("tensors", {}).items()}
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
