"""Element types and tensor types."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pullback.ir import limits, sizes
from pullback.ir.errors import DTypeError, OutOfRangeError, ShapeError
from pullback.ir.sizes import Size

try:
    import ml_dtypes

    BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
except ImportError:  # A machine that only loads files needs it for those with bfloat16 alone.
    BFLOAT16 = np.dtype([("bfloat16, with the package ml_dtypes", "uint16")])

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[Size, ...]

BOOL = np.dtype("bool")
INT32 = np.dtype("int32")
INT64 = np.dtype("int64")
UINT32 = np.dtype("uint32")
UINT64 = np.dtype("uint64")
FLOAT16 = np.dtype("float16")
FLOAT32 = np.dtype("float32")
FLOAT64 = np.dtype("float64")
DTYPES: tuple[DType, ...] = (
    BOOL,
    *(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)),
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
)
_HALVES = frozenset([BFLOAT16, FLOAT16])


def is_half(dtype: DType) -> bool:
    """Whether it is a 16-bit float. Those are for storage: their arithmetic is float32's."""
    return dtype in _HALVES


def kind(dtype: DType) -> str:
    """numpy's letter for the kind, but "f" for bfloat16 too, which numpy calls "V"."""
    return "f" if dtype in _HALVES else dtype.kind


def is_float(dtype: DType) -> bool:
    return kind(dtype) == "f"


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return FLOAT32 if dtype in _HALVES else dtype


def finfo(dtype: DType) -> np.finfo[Any]:
    library: Any = ml_dtypes if dtype == BFLOAT16 else np
    limits: np.finfo[Any] = library.finfo(dtype)
    return limits


@dataclass(frozen=True)
class TensorType:
    """A shape and an element type. How the elements lie in memory is the compiler's choice."""

    shape: Shape
    dtype: DType

    def __post_init__(self) -> None:
        for size in self.shape:
            if isinstance(size, int) and size < 0:
                raise ShapeError(f"sizes cannot be negative, got shape {list(self.shape)}")
        limits.RANK.require(len(self.shape), "a tensor")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        """The number of elements."""
        return sizes.product(self.shape)

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    def with_shape(self, shape: Iterable[Size]) -> TensorType:
        return TensorType(tuple(shape), self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


_CANONICAL = {dtype: dtype for dtype in DTYPES}


def as_dtype(dtype: DTypeLike) -> DType:
    try:
        return _CANONICAL[np.dtype(dtype)]
    except (KeyError, TypeError, ValueError):
        expected = ", ".join(map(str, DTYPES))
        raise DTypeError(f"expected a dtype among {expected}; got {dtype}") from None


def as_size(size: object) -> Size:
    if isinstance(size, sizes.Symbolic):
        return size
    if not isinstance(size, (int, np.integer)):
        raise ShapeError(f"expected an integer or a named size, got {size!r}")
    return int(size)


def as_shape(shape: Size | Iterable[Size]) -> Shape:
    return tuple(map(as_size, shape if isinstance(shape, Iterable) else [shape]))


def promote(a: DType, b: DType) -> DType:
    """The common type of two tensors. As in torch, an integer never widens a float."""
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    return a if a == b else np.promote_types(widened(a), widened(b))


def lowest(dtype: DType) -> float:
    """The value that loses every comparison: the identity of a maximum."""
    return -np.inf if is_float(dtype) else 0 if dtype == BOOL else int(np.iinfo(dtype).min)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise OutOfRangeError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Distinct non-negative axes in the given order. None stands for all of them."""
    if axes is None:
        return tuple(range(rank))
    listed = axes if isinstance(axes, Sequence) else [axes]
    result = tuple(normalize_axis(axis, rank) for axis in listed)
    if len(set(result)) != len(result):
        raise ShapeError(f"expected distinct axes, got {list(listed)}")
    return result


def broadcast_shapes(*shapes: Shape) -> Shape:
    """numpy's rule. A named size never counts as 1."""
    if len(set(shapes)) == 1:
        return shapes[0]
    rank = max(map(len, shapes))
    result = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        wide = set(column) - {1}
        if len(wide) > 1:
            raise ShapeError(f"cannot broadcast {' with '.join(str(list(s)) for s in shapes)}")
        result.append(wide.pop() if wide else 1)
    return tuple(result)
