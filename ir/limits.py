"""How large a program may be. Each limit is far above what real models need."""

from __future__ import annotations

from dataclasses import dataclass

from pullback.ir.errors import LimitError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def require(self, count: int, subject: object) -> None:
        if count > self.most:
            raise LimitError(
                f"{subject}: expected at most {self.most:,} {self.unit}, got {count:,}"
            )


NODES = Limit(500_000, "nodes")
"""In one graph, with its calls inlined."""
ONNX_NODES = Limit(200_000, "ONNX nodes, with loops unrolled and functions inlined")
FOLDED_ELEMENTS = Limit(1 << 24, "elements in a tensor that a shape is computed from")
NESTING = Limit(32, "levels of nesting")
"""Of operators, of ONNX's functions and subgraphs, and of containers. Only these recurse."""
RANK = Limit(32, "axes")
C_RANK = Limit(8, "axes in a library for C")
"""Of the tensors that it takes, returns and stores. It is PULLBACK_MAX_RANK in the header."""
ELEMENTS = Limit(1 << 48, "elements")
"""In one tensor, stored or not, which keeps index arithmetic within 64 bits."""
WORKSPACE_BYTES = Limit(1 << 40, "bytes")
WASM_BYTES = Limit(1 << 31, "bytes in WebAssembly")
"""All of a module's memory. Beyond this, a distance between two addresses may not fit an int32."""
