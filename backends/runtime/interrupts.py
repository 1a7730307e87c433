"""Holding Ctrl-C back while state changes, so that it finds all of the change or none."""

from __future__ import annotations

# `signal` wraps these in conversions to enums, which would cost every step ten times as much.
import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self

# Those whose handlers stop a program, or save a checkpoint. Windows has only the first two.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


class Uninterrupted:
    """Within the block, Python's signal handlers wait. They run as it ends.

    Masking the signals would not do: the system then hands them to another thread, and Python
    still runs the handlers in the main one.
    """

    def __init__(self, yields_to_a_second: bool = False) -> None:
        """A block that runs users' code may never end, so it should yield to a second Ctrl-C."""
        self._yields = yields_to_a_second
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._waiting: dict[int, FrameType | None] = {}
        self._is_over = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Handlers run in no other.
            try:
                for number in _SIGNALS:
                    if callable(handler := _signal.getsignal(number)):
                        self._handlers[number] = handler
                        _signal.signal(number, self._receive)
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
        finally:
            self._is_over = True
            self.deliver()

    def deliver(self) -> None:
        """Run the handlers of the signals so far, at a moment when they may raise."""
        while self._waiting:
            number, frame = self._waiting.popitem()
            self._handlers[number](number, frame)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        is_second = number in self._waiting
        self._waiting[number] = frame
        # This outlives the block if one handler raises while the others are being put back.
        if self._is_over or (is_second and self._yields):
            self.deliver()
