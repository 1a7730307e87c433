"""Sparse matrices in a model, traced as the dense tensors of their entries.

    A @ x   ->   zeros.index_add(0, rows, values[:, None] * x[columns])

torch's tracer cannot look into a sparse tensor, so no call that takes one reaches it. A step reads
the matrix's own memory, and is traced again when the matrix has moved to other memory.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch._subclasses.fake_tensor import FakeTensor

from pullback.compiler.frontends.torch.locations import current_place
from pullback.compiler.frontends.torch.recording import for_real, refusal
from pullback.compiler.frontends.torch.watching import Twins
from pullback.compiler.jit.python.places import Place, Whole
from pullback.ir.errors import DTypeError, ShapeError

_METADATA = {"shape", "size", "dim", "ndim", "dtype", "device", "numel", "__len__"}
_METADATA |= {"is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_nested", "__hash__"}
_FORMAT = {"layout", "is_sparse", "is_sparse_csr", "_nnz", "is_coalesced", "requires_grad"}


@dataclass(frozen=True)
class _Matrix:
    """Entries that share a place add up."""

    rows: torch.Tensor
    columns: torch.Tensor
    values: torch.Tensor
    shape: tuple[int, int]

    def t(self) -> _Matrix:
        return _Matrix(self.columns, self.rows, self.values, self.shape[::-1])

    def transpose(self, dim0: int, dim1: int) -> _Matrix:
        return self.t() if (dim0 - dim1) % 2 else self

    def times(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        """Along that axis of x, counted from the end."""
        if x.shape[axis] != self.shape[1] or x.dtype != self.values.dtype:
            error = ShapeError if x.dtype == self.values.dtype else DTypeError
            raise error(
                f"a sparse product in {current_place()}: expected {self.values.dtype} with a depth "
                f"of {self.shape[1]}, got {x.dtype} with {x.shape[axis]}"
            )
        picked = x.movedim(axis, 0).index_select(0, self.columns)
        terms = picked * self.values.reshape(-1, *[1] * (x.ndim - 1))
        blank = x.new_zeros(self.shape[0], *terms.shape[1:])
        return blank.index_add(0, self.rows, terms).movedim(0, axis).contiguous()

    def to_dense(self) -> torch.Tensor:
        blank = torch.zeros(self.shape, dtype=self.values.dtype, device=self.values.device)
        return blank.index_put((self.rows, self.columns), self.values, accumulate=True)


def _product(a: Any, b: Any) -> torch.Tensor:
    if isinstance(a, _Matrix) and isinstance(b, _Matrix):
        _refuse("a product of two sparse matrices")
    return a.times(b, -min(b.ndim, 2)) if isinstance(a, _Matrix) else b.t().times(a, -1)


def _plus(bias: Any, a: Any, b: Any) -> torch.Tensor:
    if isinstance(bias, _Matrix):
        _refuse("adding a sparse matrix")
    return _product(a, b) if bias is None else _product(a, b) + bias


def _converted(name: str, matrix: Any, *args: Any, **kwargs: Any) -> _Matrix:
    if not isinstance(matrix, _Matrix) or any(isinstance(x, _Matrix) for x in args):
        _refuse(f"{name} with a sparse tensor for its argument")
    values = getattr(matrix.values, name)(*args, **kwargs)
    return matrix if values is matrix.values else replace(matrix, values=values)


def _assembled(indices: Any, values: Any, size: Sequence[int], **options: Any) -> _Matrix:
    if len(size) != 2 or not torch.is_tensor(indices) or getattr(values, "ndim", 0) != 1:
        _refuse("sparse_coo_tensor of other than tensors for a matrix")
    values = values.to(device=options.get("device"), dtype=options.get("dtype"), copy=True)
    return _Matrix(indices[0].long(), indices[1].long(), values, (int(size[0]), int(size[1])))


_CALLS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "mv", "matmul", "__matmul__", "spmm", "dsmm", "_sparse_mm"), _product),
    **dict.fromkeys(("t", "T", "mT"), _Matrix.t),
    **dict.fromkeys(("addmm", "_sparse_addmm"), _plus),
    **{name: partial(_converted, name) for name in ("to", "type_as", "float", "double", "detach")},
    "__rmatmul__": lambda b, a: _product(a, b),
    "linear": lambda input, weight, bias=None: _plus(bias, input, weight.t()),
    "transpose": _Matrix.transpose,
    "to_dense": lambda matrix, dtype=None, masked_grad=None: matrix.to_dense().to(dtype=dtype),
    "coalesce": lambda matrix: replace(matrix),
    "sparse_coo_tensor": _assembled,
}


def is_sparse(x: object) -> bool:
    with torch._C.DisableTorchFunction():
        return isinstance(x, torch.Tensor) and x.layout != torch.strided and not x.is_nested


class SparseMatrices:
    """Of one trace."""

    def __init__(self, twins: Twins) -> None:
        self.places: list[Place] = []
        """What the trace depends on."""
        self._live = {id(fake): live for fake, live in twins}
        self._known: dict[int, tuple[torch.Tensor, _Matrix]] = {}
        self._derived: set[int] = set()
        """The empty tensors that stand for matrices which the model has made."""

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _METADATA or name in _FORMAT:
            if name in _FORMAT and id(args[0]) in self._derived:
                _refuse(f"{name} of a sparse matrix that the forward pass has made")
            with for_real():
                return func(self._guarded(args[0]), *args[1:], **kwargs)
        args = [self._matrix(x) if is_sparse(x) else x for x in args]
        kwargs = {key: self._matrix(x) if is_sparse(x) else x for key, x in kwargs.items()}
        try:
            inspect.signature(_CALLS[name]).bind(*args, **kwargs)
        except (KeyError, TypeError):
            _refuse(f"{name} of a sparse tensor")
        if not isinstance(result := _CALLS[name](*args, **kwargs), _Matrix):
            return result
        for x, matrix in self._known.values():
            if matrix is result:
                return x
        dtype, device = result.values.dtype, result.values.device
        with for_real():
            blank = torch.empty(result.shape, dtype=dtype, device=device, layout=torch.sparse_coo)
        self._known[id(blank)] = blank, result
        self._derived.add(id(blank))
        return blank

    def _guarded(self, x: torch.Tensor) -> torch.Tensor:
        """The live tensor."""
        live = self._live.get(id(x), x)
        if id(live) not in self._derived and all(live is not p.owner for p in self.places):
            if isinstance(live, FakeTensor) or live.ndim != 2 or live.dense_dim():
                _refuse("a sparse tensor other than a matrix that the model holds")
            if live.requires_grad:
                _refuse("a sparse tensor that needs a gradient")
            whereabouts = Place(partial(_whereabouts, live), Whole.RESULT, "a sparse matrix")
            self.places += [Place(live, "_cdata", "a sparse matrix"), whereabouts]
        return live

    def _matrix(self, x: torch.Tensor) -> _Matrix:
        if id(x) not in self._known:
            with for_real():
                live = self._guarded(x)
                *indices, values = (part.data for part in _parts(live))
            rows, columns = indices if len(indices) == 2 else indices[0]
            if live.layout != torch.sparse_coo:
                rows = torch.repeat_interleave(rows.diff().long(), output_size=len(values))
            if live.layout == torch.sparse_csc:
                rows, columns = columns, rows
            shape = live.shape[0], live.shape[1]
            self._known[id(x)] = x, _Matrix(rows, columns, values, shape)
        return self._known[id(x)][1]


def _parts(x: torch.Tensor) -> list[torch.Tensor]:
    if x.layout == torch.sparse_coo:
        return [x._indices(), x._values()]
    if x.layout == torch.sparse_csr:
        return [x.crow_indices(), x.col_indices(), x.values()]
    if x.layout == torch.sparse_csc:
        return [x.ccol_indices(), x.row_indices(), x.values()]
    _refuse(f"a tensor in the layout {x.layout}")


def _whereabouts(x: torch.Tensor) -> str:
    with for_real():
        return str([x.shape, x.requires_grad, *((y.data_ptr(), y.shape) for y in _parts(x))])


def _refuse(what: str) -> NoReturn:
    raise refusal(what, "a sparse matrix may be transposed, converted, and multiply a dense tensor")
