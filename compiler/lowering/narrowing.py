"""Store in 16 bits a temporary that every reader rounds to them.

t[i] = a[i] * b[i]                   t[i] = bfloat16(a[i] * b[i])
y[j] = bfloat16(t[j + 1])       ->   y[j] = t[j + 1]
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

from pullback.ir import DType
from pullback.ir.kernels import Buffer, Kernel, Load, Plan, Scalar, Step, Store, Walk, scalars
from pullback.ir.kernels.strips import Strips
from pullback.ir.types import FLOAT32, is_half

S = TypeVar("S", bound=Step)


def narrow_stores(plan: Plan) -> Plan:
    return plan.with_steps(narrowed(plan.steps, plan.external))


def narrowed(steps: Sequence[S], external: Collection[Buffer]) -> list[S]:
    needs: dict[Buffer, set[DType]] = defaultdict(set)
    for buffer, dtype in _needs(steps):
        needs[buffer].add(dtype)
    narrow = {
        buffer: dataclasses.replace(buffer, dtype=dtype)
        for buffer, (dtype, *others) in needs.items()
        if buffer.dtype == FLOAT32 and is_half(dtype) and not others and buffer not in external
    }
    return [_with_buffers(step, narrow) for step in steps] if narrow else list(steps)


def _needs(steps: Iterable[Step]) -> Iterator[tuple[Buffer, DType]]:
    """For each use of a buffer, the dtype in which it would do."""
    for step in steps:
        if isinstance(step, Strips):
            yield from _needs(step.steps)
        elif isinstance(step, Kernel | Walk):
            yield from ((x.buffer, x.buffer.dtype) for x in step.stores if x.combine)
            yield from ((x.buffer, x.dtype) for x in step.roots if isinstance(x, Load))
            for user in scalars.subexpressions(step.roots):
                for x in (x for x in user.children if isinstance(x, Load)):
                    # Only a cast makes 16 bits of 32.
                    yield x.buffer, user.dtype if is_half(user.dtype) else x.dtype
        else:
            yield from ((buffer, buffer.dtype) for buffer in step.buffers)


def _with_buffers(step: S, narrow: Mapping[Buffer, Buffer]) -> S:
    def reading(x: Scalar) -> Scalar:
        if isinstance(x, Load) and x.buffer in narrow:
            return scalars.widened(Load(narrow[x.buffer], x.index, x.when))
        return x

    def writing(store: Store) -> Store:
        if (buffer := narrow.get(store.buffer)) is None:
            return store
        value = scalars.apply("cast", store.value, dtype=buffer.dtype)
        return dataclasses.replace(store, buffer=buffer, value=value)

    if isinstance(step, Strips):
        steps = tuple(_with_buffers(inner, narrow) for inner in step.steps)
        private = frozenset(narrow.get(x, x) for x in step.private)
        return dataclasses.replace(step, steps=steps, private=private)
    if isinstance(step, Kernel | Walk) and not narrow.keys().isdisjoint(step.buffers):
        kernel = step.rewritten(scalars.Rewriter(on_scalar=reading))
        return cast(S, dataclasses.replace(kernel, stores=tuple(map(writing, kernel.stores))))
    return step
