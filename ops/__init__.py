"""Operators, as compositions of primitives. They take tensors that are being traced.

Each module's `__all__` lists its public ones. The rest serve the frontends and the passes.
"""

# ruff: noqa: F403
from pullback.ops.attention import *
from pullback.ops.convolution import *
from pullback.ops.ctc import *
from pullback.ops.deformable import *
from pullback.ops.distributions import *
from pullback.ops.grouped import *
from pullback.ops.indexing import *
from pullback.ops.interpolation import *
from pullback.ops.linalg import *
from pullback.ops.loss import *
from pullback.ops.movement import *
from pullback.ops.normalization import *
from pullback.ops.optimizers import *
from pullback.ops.pointwise import *
from pullback.ops.pooling import *
from pullback.ops.product import *
from pullback.ops.random import *
from pullback.ops.reduction import *
from pullback.ops.regions import *
from pullback.ops.running import *
from pullback.ops.sampling import *
from pullback.ops.scan import *
from pullback.ops.sliding import *
from pullback.ops.sorting import *
from pullback.ops.special import *

__all__ = sorted(name for name, value in globals().items() if callable(value))
