"""Every error pullback raises derives from `PullbackError` and from the built-in that fits."""

from collections.abc import Sequence


class PullbackError(Exception):
    """The base of all of pullback's errors."""


class ArgumentError(PullbackError, ValueError):
    """An option has a value that makes no sense."""


class ShapeError(PullbackError, ValueError):
    """A tensor has the wrong rank or size."""


class DTypeError(PullbackError, TypeError):
    """A value has the wrong element type, or is not a tensor at all."""


class OutOfRangeError(PullbackError, IndexError):
    """An index or an axis lies outside its range."""


class TracingError(PullbackError, TypeError):
    """Python asked for a value that exists only at run time."""


class UnsupportedError(PullbackError, NotImplementedError):
    """The program is valid, but pullback cannot compile it."""


class BranchError(UnsupportedError):
    """A batch takes another way through the model's Python code than the one that was traced."""

    assumption = ""
    """The message of the check that failed, and the value that it found."""
    value = 0


class LimitError(UnsupportedError):
    """The program is beyond one of the limits in `pullback.ir.limits`."""


class OutOfMemoryError(PullbackError, MemoryError):
    """A call needs more working memory than the machine has."""


class VerificationError(PullbackError, RuntimeError):
    """A graph breaks a rule of the IR, or a result failed its self-check."""


class LibraryError(PullbackError, RuntimeError):
    """A vendor's library has reported a failure."""


class FileError(PullbackError, OSError):
    """A file cannot be read or written."""


def listed(names: Sequence[str], most: int = 8) -> str:
    """For a message: the first few, and the number of the others."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
