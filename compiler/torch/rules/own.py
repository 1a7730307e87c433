"""pullback's own operators and layers, which are IR already."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.compiler.torch.autograd import routine_named
from pullback.compiler.torch.rules.table import RULES
from pullback.ir import Tensor, TensorType


def _inline(outs: Sequence[TensorType], name: str, inputs: list[Tensor], _: object) -> list[Tensor]:
    return routine_named(name).inline(inputs)


RULES["pullback::call"] = _inline
