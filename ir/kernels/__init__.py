"""The data types of the kernel plan, which the compiler builds and a backend schedules."""

from pullback.ir.kernels.calls import LibraryCall
from pullback.ir.kernels.indexing import Estimator
from pullback.ir.kernels.plan import (
    Contraction,
    Guard,
    Kernel,
    Loops,
    MapReduce,
    Operand,
    Plan,
    Recurrence,
    Scatter,
    Step,
    Store,
    Walk,
)
from pullback.ir.kernels.repeats import Repeat
from pullback.ir.kernels.scalars import Buffer, Load, Scalar
from pullback.ir.kernels.strips import Strips
from pullback.ir.kernels.target import Target

__all__ = [
    "Buffer",
    "Contraction",
    "Estimator",
    "Guard",
    "Kernel",
    "LibraryCall",
    "Load",
    "Loops",
    "MapReduce",
    "Operand",
    "Plan",
    "Recurrence",
    "Repeat",
    "Scalar",
    "Scatter",
    "Step",
    "Store",
    "Strips",
    "Target",
    "Walk",
]
