"""`cached_property` without a lock, as it is from Python 3.12 on.

In 3.11, all instances of a class share one. Sizes and scalars contain each other, so two threads
that generate code could each hold the lock that the other waits for.
"""

import functools
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))
