"""How torch's tracers are run: one at a time, and without kernels that fake tensors cannot pass."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pullback.backends.runtime.interrupts import Uninterrupted

_lock = threading.RLock()
_decompositions: Any = torch._decomp.decompositions


@contextlib.contextmanager
def tracer_lock() -> Iterator[Uninterrupted]:
    """The tracers keep their state in globals, so only one thread may trace at a time.

    Signals wait meanwhile: a handler would find fake weights in the model, and an exception in one
    of the tracers' C++ destructors aborts the process. Since the model's code may never end, a
    second Ctrl-C does not wait.
    """
    with _lock, Uninterrupted(most_presses=1) as signals, _without_saved_tensor_hooks():
        yield signals


@contextlib.contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """The caller's, such as a checkpoint's, would take fake tensors for those of the call."""
    autograd: Any = torch._C._autograd
    with contextlib.ExitStack() as stack:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


@contextlib.contextmanager
def without_vendor_kernels() -> Iterator[None]:
    """cuDNN and oneDNN are off meanwhile. Their `flags` would also reset the user's precision."""
    before = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    try:
        torch._C._set_cudnn_enabled(False)
        torch._C._set_mkldnn_enabled(False)
        yield
    finally:
        torch._C._set_cudnn_enabled(before[0])
        torch._C._set_mkldnn_enabled(before[1])


def grouped_result(
    mat_a: torch.Tensor, mat_b: torch.Tensor, *_: object, offs: Any = None, **__: object
) -> torch.Tensor:
    """Of `_grouped_mm`. torch's tracer takes only half precision there, unlike its kernels."""
    if (offs is None) != (mat_a.ndim == mat_b.ndim == 3) or not {mat_a.ndim, mat_b.ndim} <= {2, 3}:
        raise ValueError("grouped_mm: expected 2 or 3 axes, and offsets unless both have 3")
    groups = [] if mat_a.ndim != mat_b.ndim else (mat_a if offs is None else offs).shape[:1]
    return mat_a.new_empty(*groups, mat_a.shape[-2], mat_b.shape[-1])


def _gru_cell(input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    return _decompositions.gru_cell_data(input, hx, w_ih, b_ih, w_hh, b_hh)


def _lstm_cell(
    input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> Any:
    gates = torch.nn.functional.linear(input, w_ih, b_ih)
    return _decompositions.lstm_cell(gates, hx[0], hx[1], w_hh, b_hh, None, chunk_dim=1)


CELLS: dict[object, Callable[..., Any]] = {torch.gru_cell: _gru_cell, torch.lstm_cell: _lstm_cell}
"""Plain forms of the recurrent cells, which on a GPU are fused kernels."""
