"""The tracing tensor: a node with numpy's operators, broadcasting and dtype promotion."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from types import EllipsisType
from typing import ClassVar, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from pullback.ir import primitives as p
from pullback.ir import sizes, types
from pullback.ir.errors import DTypeError, OutOfRangeError, ShapeError, TracingError
from pullback.ir.graph import Node, Primitive
from pullback.ir.primitives.movement import put
from pullback.ir.sizes import Size, Symbolic
from pullback.ir.types import BOOL, FLOAT32, INT64, Array, DType, Shape, TensorType

Operand: TypeAlias = "Tensor | Array | np.generic | float | Symbolic"
Binary: TypeAlias = "Callable[[Tensor, Operand], Tensor]"
Axes: TypeAlias = int | Sequence[int] | None
Subscript: TypeAlias = "Size | slice | EllipsisType | None"


def _operator(function: str) -> Binary:
    return lambda tensor, other: elementwise(function, tensor, other)


def _reflected(function: str) -> Binary:
    return lambda tensor, other: elementwise(function, other, tensor)


class Tensor:
    """A value in a graph that is being traced. It has a type, but no data."""

    __slots__ = ("node",)
    __array_ufunc__ = None  # makes `array + tensor` call `Tensor.__radd__`

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def type(self) -> TensorType:
        return self.node.type

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return self.type.count

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def apply(self, op: Primitive, *others: Tensor) -> Tensor:
        """The primitive `op` of this tensor and `others`, exactly as they are."""
        return Tensor(Node(op, self.node, *(other.node for other in others)))

    def map(self, function: str, *others: Operand) -> Tensor:
        return elementwise(function, self, *others)

    def select(self, if_true: Operand, if_false: Operand) -> Tensor:
        """Choose between two values, with this tensor as the condition."""
        condition, *choices = broadcast(self, *promote(if_true, if_false))
        return condition.apply(p.Elementwise("select"), *choices)

    def astype(self, dtype: DTypeLike) -> Tensor:
        wanted = types.as_dtype(dtype)
        return self if wanted == self.dtype else self.apply(p.Cast(wanted))

    def widened(self) -> Tensor:
        """In float32 if it is a 16-bit float, and otherwise as it is."""
        return self.astype(types.widened(self.dtype))

    def reshape(self, *shape: Size | Iterable[Size]) -> Tensor:
        """One size may be -1, and is then inferred."""
        new = tuple(size for part in shape for size in types.as_shape(part))
        if new.count(-1) == 1:
            known = sizes.product(size for size in new if size != -1)
            if known == 0 or self.size % known != 0:
                raise ShapeError(f"reshape: cannot infer the -1 in {list(new)} for {self.type}")
            new = put(new, new.index(-1), self.size // known)
        return self if new == self.shape else self.apply(p.Reshape(new))

    def transpose(self, *order: int | Sequence[int]) -> Tensor:
        """Permute the axes; by default, reverse them."""
        listed = [a for part in order for a in (part if isinstance(part, Sequence) else [part])]
        identity = tuple(range(self.ndim))
        axes = types.normalize_axes(listed, self.ndim) if order else identity[::-1]
        return self if axes == identity else self.apply(p.Transpose(axes))

    def broadcast_to(self, shape: Iterable[Size]) -> Tensor:
        new = types.as_shape(shape)
        x = self.reshape((1,) * (len(new) - self.ndim) + self.shape)
        return x if x.shape == new else x.apply(p.Broadcast(new))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Bools and small integers are summed as int64."""
        x = self if self.type.is_float or self.dtype.itemsize == 8 else self.astype(INT64)
        return _reduce(p.Sum, x.widened(), axis, keepdims).astype(x.dtype)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        x = self.astype("uint8") if self.dtype == BOOL else self.widened()
        return _reduce(p.Max, x, axis, keepdims).astype(self.dtype)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        count = sizes.product(self.shape[a] for a in types.normalize_axes(axis, self.ndim))
        mean = self.widened().sum(axis, keepdims) / count
        return mean.astype(self.dtype) if self.type.is_float else mean

    def __getitem__(self, key: Subscript | tuple[Subscript, ...]) -> Tensor:
        """numpy's basic indexing: integers, slices, `None` and `...`."""
        return _subscript(self, key if isinstance(key, tuple) else (key,))

    __add__: ClassVar[Binary] = _operator("add")
    __radd__: ClassVar[Binary] = _reflected("add")
    __sub__: ClassVar[Binary] = _operator("subtract")
    __rsub__: ClassVar[Binary] = _reflected("subtract")
    __mul__: ClassVar[Binary] = _operator("multiply")
    __rmul__: ClassVar[Binary] = _reflected("multiply")
    __truediv__: ClassVar[Binary] = _operator("divide")
    __rtruediv__: ClassVar[Binary] = _reflected("divide")
    __lshift__: ClassVar[Binary] = _operator("left_shift")
    __rshift__: ClassVar[Binary] = _operator("right_shift")
    __lt__: ClassVar[Binary] = _operator("less")
    __gt__: ClassVar[Binary] = _reflected("less")
    __le__: ClassVar[Binary] = _operator("less_equal")
    __ge__: ClassVar[Binary] = _reflected("less_equal")

    def __floordiv__(self, other: Operand) -> Tensor:
        return _rounded_once(_floor_divide, self, other)

    def __mod__(self, other: Operand) -> Tensor:
        return _rounded_once(_remainder, self, other)

    def __pow__(self, exponent: Operand) -> Tensor:
        if type(exponent) is int and 1 <= exponent <= 4:
            return reduce(Tensor.__mul__, [self.widened()] * exponent).astype(self.dtype)
        return elementwise("power", self, exponent)

    def __rpow__(self, base: Operand) -> Tensor:
        return elementwise("power", base, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return matmul(other, self)

    def __neg__(self) -> Tensor:
        return self.map("negative")

    def __abs__(self) -> Tensor:
        return self.map("abs")

    def __invert__(self) -> Tensor:
        if self.dtype == BOOL:
            return self.map("logical_not")
        return self ^ full((), -1).astype(self.dtype)

    def __and__(self, other: Operand) -> Tensor:
        return _bit_by_bit("logical_and", "bitwise_and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return _bit_by_bit("logical_or", "bitwise_or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return _bit_by_bit("not_equal", "bitwise_xor", self, other)

    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return elementwise("equal", self, other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return elementwise("not_equal", self, other)

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError("a scalar has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TracingError(
            f"a traced {self.type} has no data, so neither Python nor numpy can read it; "
            "use the functions in pullback.ops, and `where` in place of `if`"
        )

    __bool__ = __int__ = __float__ = __array__ = _refuse

    def __repr__(self) -> str:
        return f"Tensor({self.type})"


def placeholder(label: str, shape: Iterable[Size], dtype: DTypeLike) -> Tensor:
    """A new input."""
    return Tensor(Node(p.Input(label, TensorType(types.as_shape(shape), types.as_dtype(dtype)))))


def as_tensor(value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor from an array or a number. A Python float is float32 unless told otherwise."""
    if isinstance(value, Symbolic):
        value = Tensor(Node(p.SizeValue(value)))
    if isinstance(value, Tensor):
        return value if dtype is None else value.astype(dtype)
    if not isinstance(value, np.ndarray | np.generic | int | float | list | tuple):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise DTypeError(f"expected a traced tensor, a numpy array or a number, got {kind}")
    try:
        return Tensor(Node(p.Const.of(value, _weak_dtype(value) if dtype is None else dtype)))
    except OverflowError:
        raise DTypeError(f"the number {value} does not fit in {dtype}") from None


def full(shape: Size | Iterable[Size], value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of that shape, filled with `value`."""
    return as_tensor(value, dtype).broadcast_to(types.as_shape(shape))


def iota(count: Size) -> Tensor:
    return Tensor(Node(p.Iota(count)))


def promote(*operands: Operand, to_float: bool = False) -> list[Tensor]:
    """Tensors of one dtype. A number adopts the dtype of the tensors beside it if it can."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if len(tensors) == len(operands) and len({x.dtype for x in tensors}) == 1 and not to_float:
        return tensors
    dtype = result_dtype(*operands, to_float=to_float)
    return [as_tensor(x, dtype) for x in operands]


def result_dtype(*operands: Operand, to_float: bool = False) -> DType:
    """The dtype that `promote` gives them."""
    weak = [dtype for dtype in map(_weak_dtype, operands) if dtype is not None]
    strong = [as_tensor(x).dtype for x in operands if _weak_dtype(x) is None]
    dtype = reduce(types.promote, strong or weak)
    for candidate in [*weak, FLOAT32] if to_float else weak:
        if _KIND_RANK[types.kind(candidate)] > _KIND_RANK[types.kind(dtype)]:
            dtype = candidate
    return dtype


def broadcast(*tensors: Tensor) -> list[Tensor]:
    shape = types.broadcast_shapes(*(x.shape for x in tensors))
    return [x if x.shape == shape else x.broadcast_to(shape) for x in tensors]


def elementwise(function: str, *operands: Operand) -> Tensor:
    """The scalar function of that name, after promotion and broadcasting."""
    op = p.Elementwise(function)
    tensors = promote(*operands, to_float=op.definition.accepts == "f")
    # As in torch, a number is rounded for a comparison, and not for arithmetic.
    dtype = tensors[0].dtype
    if types.is_half(dtype) and op.is_arithmetic and not op.definition.is_predicate:
        return _rounded_once(partial(elementwise, function), *operands)
    try:
        first, *rest = broadcast(*tensors)
    except ShapeError as error:
        raise ShapeError(f"{function}: {error}") from None
    return first.apply(op, *rest)


def matmul(left: Operand, right: Operand) -> Tensor:
    """The matrix product, with numpy's rules for vectors and for batch axes."""
    a, b = promote(left, right)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ShapeError(f"matmul: expected [..., m, k] @ [..., k, n], got {a.type} @ {b.type}")
    if types.is_half(a.dtype):
        return _rounded_once(matmul, a, b)
    # A batch axis that only one side has is a free axis of the contraction.
    batch = types.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    letters = "abcdefghijopqrstuvwxyz"[: len(batch)]

    def labelled(x: Tensor, matrix: str) -> tuple[Tensor, str]:
        own = (1,) * (len(batch) + len(matrix) - x.ndim) + x.shape[: -len(matrix)]
        kept = [axis for axis, size in enumerate(own) if size == batch[axis]]
        x = x.reshape([own[axis] for axis in kept], x.shape[-len(matrix) :])
        return x, "".join(letters[axis] for axis in kept) + matrix

    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    (a, a_labels), (b, b_labels) = labelled(a, rows + "k"), labelled(b, "k" + columns)
    return a.apply(p.Contract(a_labels, b_labels, letters + rows + columns), b)


_KIND_RANK = {"b": 0, "i": 1, "u": 1, "f": 2}


def _weak_dtype(value: object) -> DType | None:
    """The default dtype of a plain number, or None for what has a dtype of its own."""
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, int | Symbolic):
        return INT64
    return FLOAT32 if isinstance(value, float) else None


def _rounded_once(function: Callable[..., Tensor], *operands: Operand) -> Tensor:
    """Of the promoted operands. 16-bit floats are widened, so a number beside them stays whole."""
    dtype = result_dtype(*operands)
    given = (as_tensor(x) if isinstance(x, np.ndarray) else x for x in operands)
    return function(*(as_tensor(x, types.widened(dtype)) for x in given)).astype(dtype)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if not a.type.is_float:
        return a.map("floor_divide", b)
    # 1 / 0.1 rounds to 10, though 0.1 goes into 1 only nine times. The exact remainder can tell.
    rest = a.map("fmod", b)
    quotient = (a - rest) / b - _is_opposed(rest, b).astype(a.dtype)
    whole = quotient.map("floor")
    nearest = (quotient - whole > 0.5).select(whole + 1, whole)
    # The last floor changes no value, and ends the gradient.
    return (b == 0).select(a / b, nearest).map("floor")


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    if not a.type.is_float:
        return a - a // b * b
    rest = a.map("fmod", b)
    return _is_opposed(rest, b).select(rest + b, rest)


def _is_opposed(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _bit_by_bit(on_bools: str, on_integers: str, *operands: Operand) -> Tensor:
    return elementwise(on_bools if promote(*operands)[0].dtype == BOOL else on_integers, *operands)


def _reduce(kind: type[p.Reduction], x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = types.normalize_axes(axis, x.ndim)
    if wide := tuple(sorted(a for a in axes if x.shape[a] != 1)):
        x = x.apply(kind(wide))
    return x if keepdims else x.reshape(s for a, s in enumerate(x.shape) if a not in axes)


def _subscript(x: Tensor, key: tuple[Subscript, ...]) -> Tensor:
    for item in key:
        basic = int | np.integer | Symbolic | slice | EllipsisType | None
        if isinstance(item, bool) or not isinstance(item, basic):
            raise DTypeError(
                f"a subscript holds integers, slices, None and ..., got {type(item).__name__}; "
                "use pullback.ops.take to index by a tensor"
            )
    spare = x.ndim - sum(item is not None and item is not ... for item in key)
    if spare < 0 or key.count(...) > 1:
        raise OutOfRangeError(f"too many indices for {x.type}: {key}")
    gap = key.index(...) if ... in key else len(key)
    picks: list[tuple[Size, int, Size]] = []
    shape: list[Size] = []
    for item in (*key[:gap], *[slice(None)] * spare, *key[gap + 1 :]):
        if item is None or item is ...:
            shape.append(1)
        elif isinstance(item, slice):
            picks.append(_slice_range(item, x.shape[len(picks)]))
            shape.append(picks[-1][2])
        else:
            picks.append((_position(types.as_size(item), x, len(picks)), 1, 1))
    if backwards := tuple(axis for axis, pick in enumerate(picks) if pick[1] < 0):
        x = x.apply(p.Flip(backwards))
    if any(count != length for (_, _, count), length in zip(picks, x.shape, strict=True)):
        starts, steps, counts = zip(*picks, strict=True)
        x = x.apply(p.Slice(starts, tuple(map(abs, steps)), counts))
    return x.reshape(shape)


def _from_start(index: Size, length: Size) -> Size:
    """Resolve Python's negative indices."""
    if sizes.at_most(0, index):
        return index
    if sizes.at_most(index, -1):
        return index + length
    raise TracingError(f"cannot tell whether the index {index} counts from the start or the end")


def _position(index: Size, x: Tensor, axis: int) -> Size:
    position = _from_start(index, x.shape[axis])
    if sizes.at_most(position, -1) or sizes.at_most(x.shape[axis], position):
        raise OutOfRangeError(f"index {index} is out of range for axis {axis} of {x.type}")
    return position


def _slice_range(item: slice, length: Size) -> tuple[Size, int, Size]:
    """(start, step, count). With a negative step, the start is that on the flipped axis."""
    step = 1 if item.step is None else int(item.step)
    if step == 0:
        raise ShapeError("a slice's step cannot be zero")

    def position(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        resolved = _from_start(types.as_size(bound), length)
        return resolved if step > 0 else length - 1 - resolved

    start = sizes.maximum(position(item.start, 0), 0)
    stop = sizes.minimum(position(item.stop, length), length)
    count = sizes.ceil_divide(stop - start, abs(step))
    # No axis is negative, though the bounds of one such as n − 2 do not show that.
    return start, step, count if count == length else sizes.maximum(count, 0)
