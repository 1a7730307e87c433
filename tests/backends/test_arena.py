import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pullback.backends.common.arena import plan_arena
from pullback.ir import named, sizes
from pullback.ir.kernels import Buffer, Estimator

N, M = named("n"), named("m")
COUNTS = [1, 7, 1000, N, 3 * N, 64 * N, N * M, 5 * N + 1, sizes.ceil_divide(N, 4) * 32]
lives = st.tuples(
    st.sampled_from(COUNTS), st.sampled_from(["bool", "f4", "f8"]), *[st.integers(0, 9)] * 2
)


@given(
    st.lists(lives, min_size=1, max_size=12),
    st.integers(0, 9),
    st.integers(0, 9),
    st.integers(1, 9),
)
def test_buffers_that_live_together_never_overlap(listed, n, m, typical):
    steps = {Buffer("b", np.dtype(dtype), count): sorted(ends) for count, dtype, *ends in listed}
    uses = [[b for b, ends in steps.items() if step in ends] for step in range(10)]
    arena = plan_arena(uses, Estimator({"n": typical, "m": 3}))

    def span(buffer):
        offset, count = (
            sizes.evaluate(s, {"n": n, "m": m}) for s in (arena.offsets[buffer], buffer.count)
        )
        assert offset % buffer.dtype.itemsize == 0
        return offset, offset + count * buffer.dtype.itemsize

    assert max(span(b)[1] for b in steps) <= sizes.evaluate(arena.size, {"n": n, "m": m})
    for a, b in itertools.combinations(steps, 2):
        if steps[a][0] <= steps[b][1] and steps[b][0] <= steps[a][1]:
            assert max(span(a)[0], span(b)[0]) >= min(span(a)[1], span(b)[1])


def test_buffers_of_unrelated_sizes_share_bytes_if_they_never_meet():
    uses = [[Buffer("b", np.dtype("f4"), 64 * size)] for size in (N, M)]
    assert plan_arena(uses).size == sizes.maximum(256 * N, 256 * M)


def test_a_chain_needs_room_for_two():
    chain = [Buffer("b", np.dtype("f4"), 64 * N) for _ in range(10)]
    assert plan_arena(list(itertools.pairwise(chain))).size == 2 * 256 * N
