"""pullback's own operators and layers, which are IR already."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.compiler.frontends.torch.rules.table import RULES
from pullback.compiler.jit.names import dispatcher_named
from pullback.ir import Tensor, TensorType


def _inline(outs: Sequence[TensorType], name: str, inputs: list[Tensor], _: object) -> list[Tensor]:
    return dispatcher_named(name).inline(inputs)


RULES["pullback::call"] = _inline
