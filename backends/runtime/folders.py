"""Files that are written into a folder together, and replace only what pullback left there.

Some have no room for a stamp, such as weights, which every reader of their format must accept.
So the stamped files vouch for them, by their SHA-256.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from pullback.backends.runtime import stamps
from pullback.backends.runtime.files import (
    AnyPath,
    all_or_nothing,
    drafting,
    require_writable,
    writing,
)


class Folder:
    def __init__(
        self, folder: AnyPath, names: Sequence[str], unstamped: Collection[str], sharer: str
    ) -> None:
        """`sharer` is a stamped file of other output, which may have written the same weights."""
        self._folder = Path(folder)
        self.paths = [self._folder / name for name in names]
        self._stamped = [path for path in self.paths if path.name not in unstamped]
        self._vouchers = [*self._stamped, self._folder / sharer]

    def require_writable(self) -> None:
        if not os.path.lexists(self._folder):
            require_writable(self._folder)
            return
        for path in self.paths:
            require_writable(path)
        with writing(self._folder):
            self._require_own()

    def fill(self, contents: Sequence[bytes]) -> None:
        """In the order of `paths`."""
        is_new = not self._folder.exists()
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
        try:
            self._replace(dict(zip(self.paths, contents, strict=True)))
        except BaseException:
            if is_new:
                with contextlib.suppress(OSError):
                    self._folder.rmdir()
            raise

    def _replace(self, contents: dict[Path, bytes]) -> None:
        vouchers = "\n" + "".join(
            f"// SHA-256 of the first {path.name}: {hashlib.sha256(content).hexdigest()}\n"
            for path, content in contents.items()
            if path not in self._stamped
        )
        with all_or_nothing():
            for path, content in contents.items():
                with drafting(path) as draft:
                    if path in self._stamped:
                        draft.write_bytes(content + vouchers.encode())
                        stamps.add_stamp(draft)
                    else:
                        draft.write_bytes(content)
            # A program may have saved its training while this one compiled.
            self._require_own()

    def _require_own(self) -> None:
        for path in self._stamped:
            stamps.require_stamped_or_new(path)
        for path in self.paths:
            if path not in self._stamped and os.path.lexists(path) and not self._is_vouched(path):
                raise stamps.not_ours(path)

    def _is_vouched(self, path: Path) -> bool:
        if not stamps.is_plain_file(path):
            return False
        digest = stamps.digest_of(path)
        return any(x.is_file() and digest in x.read_bytes() for x in self._vouchers)
