"""Tensor-train bags in plain torch, through the whole table."""

import torch
import torch.nn.functional as F


def full_tables(cores, bag):
    """[T, ∏p, D]."""
    table = torch.ones(bag.num_tables, 1, 1, 1, dtype=cores[0].dtype)
    for core, rank, q in zip(cores, bag.tt_ranks, bag.tt_q_shapes, strict=False):
        joined = torch.einsum("tija,tpaqb->tipjqb", table, core.unflatten(2, (rank, q, -1)))
        table = joined.flatten(3, 4).flatten(1, 2)
    return table[..., 0]


def pooled(tables, indices, offsets, mode="sum", weights=None):
    """[T, B, D]."""
    count, rows = len(tables), tables.shape[1]
    lengths = offsets.diff()
    bags = torch.arange(len(lengths)).repeat_interleave(lengths)
    picked = F.embedding(
        indices + bags // max(len(lengths) // count, 1) * rows, tables.flatten(0, 1)
    )
    picked = picked if weights is None else picked * weights[:, None]
    sums = picked.new_zeros(len(lengths), tables.shape[2]).index_add(0, bags, picked)
    sums = sums / lengths.clamp(min=1)[:, None] if mode == "mean" else sums
    return sums.view(count, len(lengths) // count, tables.shape[2])


def look_ups(bags, rows, longest=6):
    """Indices and offsets, with empty bags and repeated rows."""
    lengths = torch.randint(longest + 1, (bags,)) * (torch.arange(bags) != 1)
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    indices = torch.randint(rows, (int(offsets[-1]),))
    indices[::3] = rows - 1
    return indices, offsets
