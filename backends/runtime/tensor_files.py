"""Tensors as the bytes of a safetensors file."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from pullback.ir import Array
from pullback.ir.types import BFLOAT16, BOOL, DTYPES, kind

_DTYPES = {f"{kind(x).upper()}{8 * x.itemsize}": x for x in DTYPES if x not in (BOOL, BFLOAT16)}
_DTYPES |= {"BOOL": BOOL, "BF16": BFLOAT16}
# cpu/aot/c/weights.h says why it has that one space.
_SEAL = b'{"__metadata__":{"pullback.crc32": "'


def packed(tensors: Mapping[str, Array]) -> bytes:
    # safetensors writes the memory as it finds it, whatever the strides.
    return safetensors.numpy.save({name: np.asarray(x, order="C") for name, x in tensors.items()})


def unpacked(content: bytes) -> dict[str, Array]:
    """`safetensors.numpy.load` knows no bfloat16."""
    return {
        name: np.frombuffer(x["data"], _DTYPES[x["dtype"]]).reshape(x["shape"])
        for name, x in safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    }


def sealed(tensors: Mapping[str, Array]) -> bytes:
    """Packed, with a checksum of all that follows it in the metadata."""
    content = packed(tensors)
    start = header_length(content)
    data = memoryview(content)[start:]
    rest = b'"}' + b"," * bool(tensors) + content[9:start].rstrip()
    rest += b" " * (-(len(_SEAL) + len(rest)) % 8)
    header = _SEAL + b"%08x" % zlib.crc32(data, zlib.crc32(rest)) + rest
    return b"".join([len(header).to_bytes(8, "little"), header, data])


def header_length(content: bytes) -> int:
    """A file is a length, that much JSON, and the data."""
    return 8 + int.from_bytes(content[:8], "little")
