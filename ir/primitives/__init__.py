"""The primitives, each with its shape rule and its derivative. The set is closed under both."""

from pullback.ir.primitives.control import Call, Check, Function, Loop, Scan
from pullback.ir.primitives.indexed import Gather, Scatter, ScatterAdd, ScatterMax, Tally
from pullback.ir.primitives.leaves import Const, Input, Iota, Leaf, SizeValue
from pullback.ir.primitives.movement import (
    Assembly,
    Concat,
    Flip,
    Interleave,
    Pad,
    Reshape,
    Slice,
    Transpose,
)
from pullback.ir.primitives.pointwise import SCALAR_FUNCTIONS, Cast, Elementwise
from pullback.ir.primitives.product import Contract
from pullback.ir.primitives.random import ChaCha20, Random
from pullback.ir.primitives.reduction import Broadcast, Max, Reduction, Sum
from pullback.ir.primitives.sliding import Slide, Unwindow, Window

__all__ = [
    "SCALAR_FUNCTIONS",
    "Assembly",
    "Broadcast",
    "Call",
    "Cast",
    "ChaCha20",
    "Check",
    "Concat",
    "Const",
    "Contract",
    "Elementwise",
    "Flip",
    "Function",
    "Gather",
    "Input",
    "Interleave",
    "Iota",
    "Leaf",
    "Loop",
    "Max",
    "Pad",
    "Random",
    "Reduction",
    "Reshape",
    "Scan",
    "Scatter",
    "ScatterAdd",
    "ScatterMax",
    "SizeValue",
    "Slice",
    "Slide",
    "Sum",
    "Tally",
    "Transpose",
    "Unwindow",
    "Window",
]
