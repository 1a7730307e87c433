"""What each aten operator is in `pullback.ops`, one family a file."""

import importlib

from pullback.compiler.torch.rules.table import DRAWING, RULES, Mutation

for _family in (
    "indexing",
    "layers",
    "losses",
    "movement",
    "own",
    "pointwise",
    "random",
    "reduction",
):
    importlib.import_module(f"{__name__}.{_family}")

__all__ = ["DRAWING", "RULES", "Mutation"]
