"""Memory for what a forward pass keeps for its backward pass.

The system's allocator returns a large block as soon as it is freed. Faulting its pages in again
at every step would cost more than keeping the values saves.
"""

from __future__ import annotations

import math
import weakref
from collections import deque

import numpy as np
import torch

from pullback.backends.runtime.workspace import aligned_bytes
from pullback.compiler.jit.dispatcher import View
from pullback.ir import Array

# Never more than were in use at one time.
_spare: deque[Array] = deque()


def recycled(view: View) -> torch.Tensor:
    """A dense tensor on the CPU, whose memory a later one takes over once it is freed."""
    shape, steps, dtype = view
    block = _block(math.prod(shape) * dtype.itemsize)
    array = np.ndarray(shape, dtype, block, strides=[step * dtype.itemsize for step in steps])
    weakref.finalize(array, _spare.append, block)
    return torch.from_numpy(array)


def _block(length: int) -> Array:
    try:
        if len(block := _spare.pop()) >= length:
            return block
        del block
    except IndexError:
        pass
    # With room for a somewhat larger batch.
    return aligned_bytes(length + length // 8)
