"""What each ONNX operator is in `pullback.ops`, one family a file."""

import importlib
import pkgutil

from pullback.compiler.frontends.onnx.rules.table import RULES, Rule, rule_for

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["RULES", "Rule", "rule_for"]
