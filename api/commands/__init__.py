"""One module for each command, named after it, and with its summary as its docstring.

Each has `configure(parser)` and `run(options)`, and imports what it needs only when it runs.
"""

from __future__ import annotations

import importlib.util

from pullback.ir.errors import UnsupportedError


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise UnsupportedError(
            f"this needs {', '.join(missing)}, from the extra pullback[{extra}]; "
            f'in a checkout of pullback, run: pip install ".[{extra}]"'
        )
