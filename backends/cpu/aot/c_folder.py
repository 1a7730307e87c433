"""The three files of a library for C, which replace only what pullback left there.

The weights have no room for a stamp: every library for these tensors must be able to read them.
So the other two files vouch for them, by their SHA-256.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from pullback.backends.cpu.aot.c_interface import CFiles, require_c_name
from pullback.backends.runtime import stamps
from pullback.backends.runtime.files import (
    AnyPath,
    all_or_nothing,
    drafting,
    require_writable,
    writing,
)

_VOUCHER = b"\n// SHA-256 of the first weights: %b\n"


class CFolder:
    def __init__(self, folder: AnyPath, name: str) -> None:
        require_c_name(name)
        self._folder = Path(folder)
        self.paths = [
            self._folder / x for x in (f"lib{name}.so", f"{name}.h", f"{name}.safetensors")
        ]

    def require_writable(self) -> None:
        if not os.path.lexists(self._folder):
            require_writable(self._folder)
            return
        for path in self.paths:
            require_writable(path)
        with writing(self._folder):
            self._require_own()

    def write(self, files: CFiles) -> None:
        is_new = not self._folder.exists()
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
        try:
            self._replace(files)
        except BaseException:
            if is_new:
                with contextlib.suppress(OSError):
                    self._folder.rmdir()
            raise

    def _replace(self, files: CFiles) -> None:
        library, header, weights = self.paths
        voucher = _VOUCHER % hashlib.sha256(files.weights).hexdigest().encode()
        with all_or_nothing():
            for path, content in (library, files.library), (header, files.header):
                with drafting(path) as draft:
                    draft.write_bytes(content + voucher)
                    stamps.add_stamp(draft)
            with drafting(weights) as draft:
                draft.write_bytes(files.weights)
                # A program may have saved its training while this one compiled.
                self._require_own()

    def _require_own(self) -> None:
        *vouchers, weights = self.paths
        for path in vouchers:
            stamps.require_stamped_or_new(path)
        if not os.path.lexists(weights):
            return
        if stamps.is_plain_file(weights):
            voucher = _VOUCHER % stamps.digest_of(weights)
            if any(path.exists() and voucher in path.read_bytes() for path in vouchers):
                return
        raise stamps.not_ours(weights)
