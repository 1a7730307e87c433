"""A hypothesis strategy for sizes over the names m and n."""

import operator

from hypothesis import strategies as st

from pullback.ir import named, sizes


def _quotient(a, b):
    return sizes.floor_divide(a, sizes.maximum(b, 1))


_OPERATORS = [operator.add, operator.sub, operator.mul, _quotient, sizes.minimum, sizes.maximum]
expressions = st.recursive(
    st.integers(-9, 9) | st.sampled_from([named("m"), named("n")]),
    lambda parts: st.builds(lambda f, a, b: f(a, b), st.sampled_from(_OPERATORS), parts, parts),
    max_leaves=8,
)
