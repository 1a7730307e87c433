"""What each aten operator is in `pullback.ops`, one family a file."""

from pullback.compiler.torch.rules import indexing, layers, losses, movement, pointwise, reduction
from pullback.compiler.torch.rules.table import RULES, Mutation

__all__ = [
    "RULES",
    "Mutation",
    "indexing",
    "layers",
    "losses",
    "movement",
    "pointwise",
    "reduction",
]
