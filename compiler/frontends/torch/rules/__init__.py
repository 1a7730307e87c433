"""What each aten operator is in `pullback.ops`, one family a file."""

import importlib
import pkgutil

from pullback.compiler.frontends.torch.rules.table import RULES, Mutation

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["RULES", "Mutation"]
