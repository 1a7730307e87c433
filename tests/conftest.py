"""Settings that every test shares."""

import os
import tempfile

if "PULLBACK_CACHE_DIR" not in os.environ:
    # A run neither reads nor fills the user's kernel cache. The directory goes at exit.
    _cache = tempfile.TemporaryDirectory(prefix="pullback-cache-")
    os.environ["PULLBACK_CACHE_DIR"] = _cache.name
