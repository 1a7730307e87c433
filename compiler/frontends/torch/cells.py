"""Recurrent cells, spelled out for the trace.

On a GPU torch's are fused kernels that fake tensors cannot pass: the GRU's has no rule for its
shape, and the LSTM's rule fails without biases.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


def _gru_cell(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    x_reset, x_update, x_new = linear(input, w_ih, b_ih).chunk(3, 1)
    h_reset, h_update, h_new = linear(hx, w_hh, b_hh).chunk(3, 1)
    new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
    return new + torch.sigmoid(x_update + h_update) * (hx - new)


def _lstm_cell(
    input: Tensor,
    hx: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    hidden, cell = hx
    gates = linear(input, w_ih, b_ih) + linear(hidden, w_hh, b_hh)
    admit, forget, new, emit = gates.chunk(4, 1)
    cell = torch.sigmoid(forget) * cell + torch.sigmoid(admit) * torch.tanh(new)
    return torch.sigmoid(emit) * torch.tanh(cell), cell


CELLS: dict[object, Callable[..., Any]] = {torch.gru_cell: _gru_cell, torch.lstm_cell: _lstm_cell}
