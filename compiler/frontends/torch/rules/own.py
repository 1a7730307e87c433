"""pullback's own operators and layers, which are IR already."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.compiler.frontends.torch.rules.table import RULES
from pullback.ir import Tensor, TensorType
from pullback.torch.autograd import routine_named


def _inline(outs: Sequence[TensorType], name: str, inputs: list[Tensor], _: object) -> list[Tensor]:
    return routine_named(name).inline(inputs)


RULES["pullback::call"] = _inline
