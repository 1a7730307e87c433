"""A fused observer makes room for its channels at its first call. A step resizes nothing."""

from __future__ import annotations

import math

import torch

from pullback.compiler.frontends.torch.capture import Capture


def make_room_in_observers(captured: Capture) -> bool:
    """Give the live buffers their sizes, still without any observation. Whether any needed it."""
    live = {node: x for node, (_, x) in zip(captured.placeholders, captured.state, strict=False)}
    fused = torch.ops.aten.fused_moving_avg_obs_fake_quant.default
    has_changed = False
    for node in captured.program.graph.find_nodes(op="call_function", target=fused):
        x, _, _, *buffers = node.args[:7]
        axis, is_per_channel = [*node.args, False][10:12]
        if is_per_channel and live.keys() >= {*buffers} and not live[buffers[0]].numel():
            count, has_changed = int(x.meta["val"].shape[axis]), True
            for buffer, blank in zip(buffers, (math.inf, -math.inf, 1, 0), strict=True):
                live[buffer].resize_(count).fill_(blank)
    return has_changed
