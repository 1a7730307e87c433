"""Mamba's selective scan, at any length. Its backward pass is derived, and keeps few states."""

import pullback as pb


@pb.op(dynamic_axes={name: {0: "time"} for name in ("u", "delta", "b", "c")})
def selective_scan(u, delta, a, b, c):
    """u, delta: `[time, batch, width]`; a: `[width, states]`; b, c: `[time, batch, states]`."""

    def step(h, x):
        u, delta, b, c = x
        h = pb.ops.exp(delta[..., None] * a) * h + (delta * u)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    start = pb.ops.zeros((u.shape[1], *a.shape), u.dtype)
    return pb.ops.scan(step, start, (u, delta, b, c))[1]
